"""Putting the patch on and taking it off."""

import inspect
import subprocess
import sys

import pytest
import torch
import torchvision
from torchvision.ops import batched_nms, nms, poolers, roi_align

from roiops import _patch, patch_torchvision
from tests.patch.helpers import libraries, profiled, random_boxes


def is_patched():
    boxes, scores = random_boxes(5), torch.rand(5)
    with profiled() as ran:
        batched_nms(boxes, scores, torch.arange(5), 0.5)
        torch.ops.torchvision.nms(boxes, scores, 0.5)
    (library,) = libraries(ran)  # never half of each
    return library == "roiops"


def test_a_block_undoes_itself_even_on_an_exception():
    code, attributes = nms.__code__, dict(vars(nms))
    with pytest.raises(KeyError), patch_torchvision():
        assert is_patched()
        raise KeyError
    assert not is_patched()
    assert nms.__code__ is code and vars(nms) == attributes


def test_a_block_restores_the_state_before_it():
    handle = patch_torchvision()
    with patch_torchvision(), patch_torchvision():
        assert is_patched()
    patch_torchvision().undo()
    assert is_patched()
    handle.undo()
    assert not is_patched()
    with patch_torchvision():
        patch_torchvision()
        handle.undo()
        assert is_patched()
    assert not is_patched()
    with handle:
        assert is_patched()
    assert not is_patched()


def test_functions_keep_their_signature_and_source():
    before = inspect.signature(roi_align), inspect.getsource(roi_align), roi_align.__doc__
    with patch_torchvision():
        assert (inspect.signature(roi_align), inspect.getsource(roi_align), roi_align.__doc__) == before


def test_a_fresh_process_imports_torchvision_late_and_says_nothing():
    script = """
import gc, sys, warnings, torch, roiops
assert "torchvision" not in sys.modules
import torchvision
warnings.simplefilter("error")
roiops.patch_torchvision()
gc.collect()
assert torch.ops.torchvision.nms(torch.ones(2, 4), torch.tensor([torch.nan, 1]), 0.5).tolist() == [1, 0]
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("owner", "name", "value", "cause"),
    [
        (torchvision, "__version__", "0.9.1+cu111", "too old"),
        (poolers, "_multiscale_roi_align", lambda x, boxes: x, "_multiscale_roi_align is not"),
        (poolers, "LevelMapper", None, "lacks"),
        (poolers.MultiScaleRoIAlign, "forward", lambda self: None, "does not call"),
        (
            torch.ops.torchvision,
            "roi_pool",
            torch.ops.torchvision.ps_roi_align,
            "no op torchvision::roi_pool",
        ),
    ],
)
def test_an_unknown_torchvision_is_refused_whole(owner, name, value, cause, monkeypatch):
    monkeypatch.setattr(owner, name, value)
    with pytest.raises(RuntimeError, match=f"cannot patch torchvision 0.*{cause}"):
        patch_torchvision()
    assert not is_patched()


def test_a_failure_on_the_way_is_rolled_back(monkeypatch):
    monkeypatch.setitem(_patch._FUNCTIONS, ("poolers", "_filter_input"), lambda x, featmap_names: monkeypatch)
    with pytest.raises(ValueError, match="free vars"):
        patch_torchvision()
    assert not is_patched()
