"""`patch_mmcv` in each state that mmcv can be in."""

import multiprocessing
import shutil
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import ModuleType
from unittest import mock

import mmcv
import pytest
import torch
from mmcv.ops import batched_nms, nms

import roiops
from tests.mmdetection.helpers import python

BOXES, SCORES = torch.tensor([[0.0, 0, 9, 9], [0, 0, 9, 8], [20, 20, 29, 29]]), torch.tensor([1.0, 3, 2])


@pytest.fixture
def unlinked(tmp_path):
    leave_out = shutil.ignore_patterns("_ext.*", "csrc")
    return Path(shutil.copytree(Path(mmcv.__file__).parent, tmp_path / "mmcv", ignore=leave_out))


def test_it_works_without_the_link_and_reaches_later_imports(unlinked):
    script = """
import importlib.util, sys, roiops, torch
try:
    import mmdet.models
except ModuleNotFoundError as error:
    assert error.name == "mmcv._ext"
else:
    raise AssertionError("it is linked")
patch = roiops.patch()
assert "mmrotate" not in sys.modules and importlib.util.find_spec("mmcv._ext").loader
from mmdet.models import SingleRoIExtractor
layer = SingleRoIExtractor({"type": "RoIAlign", "output_size": 1}, 1, [4, 8])

def ops_run():
    with torch.profiler.profile() as profile:
        assert layer([torch.ones(1, 1, 8, 8)] * 2, torch.tensor([[0.0, 4, 4, 20, 20]])) == 1
    return {event.name for event in profile.events() if event.name.startswith("roiops")}

assert ops_run() == {"roiops::pyramid_roi_align"}
patch.undo()
assert ops_run() == {"roiops::roi_align"} and "mmcv._ext" not in sys.modules
"""
    python("-c", script, first_on_path=unlinked.parent)


def test_it_works_with_compiled_ops_that_do_not_load_and_without_mmdet(unlinked):
    (unlinked / f"_ext{EXTENSION_SUFFIXES[0]}").write_text("built for another torch")
    script = """
import sys, roiops, torch
sys.modules["mmdet"] = sys.modules["mmrotate"] = None
roiops.patch_mmcv()
from mmcv.ops import batched_nms, nms
boxes, scores = torch.tensor([[0.0, 0, 9, 9]] * 2), torch.tensor([1.0, 2])
print(nms(boxes, scores, 0.5)[1].tolist(), end=" ")
print(batched_nms(boxes, scores, scores, {"iou_threshold": 0.5})[1].tolist())
"""
    assert python("-c", script, first_on_path=unlinked.parent).splitlines()[-1] == "[1] [1, 0]"


def test_compiled_ops_keep_all_that_we_have_no_kernel_for():
    compiled = ModuleType("mmcv._ext")
    theirs = dict.fromkeys(
        ("nms", "roi_align_forward", "masked_im2col_forward"), "theirs".format
    )  # it is compiled
    vars(compiled).update(theirs)
    with mock.patch.dict(sys.modules, {"mmcv._ext": compiled}), roiops.patch_mmcv():
        assert compiled.nms(BOXES, SCORES, iou_threshold=0.5, offset=0).tolist() == [1, 2]
        assert compiled.nms(BOXES.to("meta"), SCORES.to("meta"), 0.5, 0) == "theirs"
        assert compiled.roi_align_forward(*[BOXES] * 5, 2, 2, 1.0, 0, pool_mode=0, aligned=True) == "theirs"
        assert compiled.masked_im2col_forward is theirs["masked_im2col_forward"]
    assert all(getattr(compiled, name) is function for name, function in theirs.items())


def test_undo_restores_everything_and_a_second_call_is_harmless():
    from mmdet.models import SingleRoIExtractor
    from mmdet.models.task_modules import MaxIoUAssigner

    def state():
        return [each.__code__ for each in (batched_nms, MaxIoUAssigner.assign, SingleRoIExtractor.forward)]

    before, patch = state(), roiops.patch_mmcv()
    during = state()
    roiops.patch_mmcv().undo()
    with roiops.patch_torchvision(), roiops.patch_mmcv():
        pass
    assert state() == during and all(old != new for old, new in zip(before, during, strict=True))
    patch.undo()
    assert state() == before


def test_the_link_reaches_a_spawned_process():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(nms, (BOXES.numpy(), SCORES.numpy(), 0.5))[1].tolist() == [1, 2]
