"""Code that a user has changed in mmcv, MMDetection or MMRotate gives its own results under the patch."""

import functools
import os
import sys
import warnings
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from mmcv import _ext, ops
from mmdet.models.roi_heads import SingleRoIExtractor
from mmdet.models.task_modules import MaxIoUAssigner
from torch.testing import assert_close

import roiops
from roiops._adapters import MMCV
from tests.mmdetection.helpers import boxes_on_a_grid, rotated_boxes
from tests.mmdetection.test_layers import assigned, compare, detections, extractor, pooled
from tests.patch import replacing
from tests.patch.attention import SHAPES, attention_inputs

ROTATED = os.environ["ROIOPS_MMCV"] == "onedl"
PACKAGES = ("mmcv.ops", "mmdet.models.task_modules.assigners", "mmdet.structures.bbox")
PACKAGES += ("mmdet.models.roi_heads.roi_extractors", "mmrotate.models.roi_heads.roi_extractors")


def call_every_layer():
    torch.manual_seed(0)
    for kind in ("nms", "soft_nms", "nms_rotated"):
        ops.batched_nms(*detections(kind == "nms_rotated"), {"type": kind, "iou_threshold": 0.5})
    assigned(MaxIoUAssigner(0.5, 0.4), boxes_on_a_grid(9), boxes_on_a_grid(2))()
    for rotated in [False, True][: 1 + ROTATED]:
        pooled(extractor(rotated), rotated, count=8, roi_scale_factor=1.2)()
    ops.diff_iou_rotated_2d(*rotated_boxes(4).view(2, 1, 2, 5))
    ops.diff_iou_rotated_3d(*torch.rand(2, 1, 2, 7))
    attention = sys.modules["mmcv.ops.multi_scale_deform_attn"].multi_scale_deformable_attn_pytorch
    value, locations, weights = attention_inputs()
    attention(value, torch.tensor(SHAPES), locations, weights)


@functools.cache
def places():
    """The link replaces mmcv's Python ops too, so it has to pass those on while this watches."""
    with ExitStack() as stack:
        for row in replacing.rows(MMCV[1:2]):
            stack.enter_context(mock.patch.object(row, "ours", lambda *_: None))
        return replacing.places_run_by(call_every_layer, PACKAGES)


def test_every_function_that_a_user_wraps_is_called():
    """The functions come from watching the libraries run, so one that the tables lack is caught."""
    assert replacing.ignored_wrappers(places(), call_every_layer) == []
    iou = sys.modules["mmcv.ops.diff_iou_rotated"]
    steps = [each for each in places() if each[0] is iou and not each[1].startswith("diff_iou")]
    assert len(steps) > 5 and all(replacing.wrapper_calls(*each, call_every_layer) for each in steps)


def test_that_covers_the_tables():
    others = replacing.names_in_tables(MMCV) - {replacing.name_at(*place) for place in places()}
    assert {name.partition(":")[2] for name in others} <= {
        *("nms", "soft_nms"),  # mmengine's wrappers of them
        *("SortVertices.backward", "cast_tensor_type"),
    }


def test_these_versions_are_known_and_every_layer_serves():
    with warnings.catch_warnings(), roiops.patch_mmcv(), replacing.outcomes(MMCV[1:]) as found:
        warnings.filterwarnings("error", "roiops")
        call_every_layer()
    assert len(found.served) == 6 + ROTATED and not found.passed


@pytest.mark.parametrize("name", ["nms", "softnms", "nms_rotated", "roi_align_forward", "roi_align_backward"])
@pytest.mark.parametrize("patched_first", [False, True])
def test_a_compiled_op_that_a_user_replaces_is_called(name, patched_first):
    mine = mock.Mock(wraps=getattr(_ext, name))
    first, second = (lambda: mock.patch.dict(vars(_ext), {name: mine}), roiops.patch_mmcv)[
        :: -1 if patched_first else 1
    ]
    with first(), second():
        call_every_layer()
    assert mine.called


def test_an_assigner_that_is_edited_in_place(tmp_path):
    torch.manual_seed(0)
    call = assigned(MaxIoUAssigner(0.5, 0.4), boxes_on_a_grid(300, 16, 9), boxes_on_a_grid(5, 16, 9))
    usual = compare(call, fused=True)
    edit = "self.assign_wrt_overlaps(overlaps,", "self.assign_wrt_overlaps(overlaps.sqrt(),"
    with replacing.edited(MaxIoUAssigner.assign, *edit, tmp_path), pytest.warns(UserWarning, match="assign"):
        assert (compare(call, fused=False)[1] > 0).sum() > (usual[1] > 0).sum()


def test_an_extractor_that_is_edited_in_place(tmp_path):
    call = pooled(extractor())
    usual = call()
    with replacing.edited(SingleRoIExtractor.map_roi_levels, "torch.floor(", "torch.ceil(", tmp_path):
        assert not torch.equal(compare(call, fused=True)[0], usual[0])
    edit = "roi_feats[inds] = roi_feats_t", "roi_feats[inds] = -roi_feats_t"
    with (
        replacing.edited(SingleRoIExtractor.forward, *edit, tmp_path),
        pytest.warns(UserWarning, match="forward"),
    ):
        assert_close(compare(call, fused=False)[0], -usual[0])
