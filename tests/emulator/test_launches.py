"""How many kernels IoU, NMS and the fixed-shape stages launch, torch's own fills and copies included."""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from roiops._adapters.mmcv.ext import focal_loss
from roiops._ops.boxes import box_iou as _box_iou
from roiops._ops.boxes import box_iou_rotated as _box_iou_rotated
from roiops._ops.nms import nms as _nms
from roiops._ops.nms import nms_rotated as _nms_rotated
from roiops._ops.nms import propose as _propose
from roiops._ops.nms import select_detections as _select_detections
from tests import emulator
from tests.ops.helpers import assert_near, assert_same, in_a_row, normal, random_boxes
from tests.ops.rotated_boxes import random_rotated

ALLOCATIONS = {"empty", "new_empty", "empty_like", "resize_"}


class TorchCalls(TorchDispatchMode):
    """Records the operators that would launch a kernel or copy on a GPU."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view and func.overloadpacket.__name__ not in ALLOCATIONS:
            self.names.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


def launches(kernel, *arguments, compare=assert_same):
    """Our launches and torch's, once the result is checked against the CPU's.

    `kernel` is the function behind a registered op, since a dispatch mode does not see inside the op.
    """
    expected, record = kernel(*arguments), mock.Mock()
    with emulator.emulated("random"), emulator.on_stream(None), TorchCalls() as calls:
        ours = emulator.launches_in(lambda: record(kernel(*arguments)))
    compare(record.call_args.args[0], expected)
    return ours, calls.names


@pytest.mark.parametrize(("count", "expected"), [(20, 2), (2000, 3), (12_000, 4)])
def test_nms(count, expected):
    boxes = random_boxes(count, field=30, sides=(30, 60))
    assert launches(_nms.greedy_nms, boxes, normal(count), None, 0.5) == (expected, ["_local_scalar_dense"])


@pytest.mark.parametrize(
    "fill", [focal_loss.sigmoid_focal_loss_forward, focal_loss.sigmoid_focal_loss_backward]
)
def test_focal_loss(fill):
    def filled(logits, labels, weights):
        fill(logits, labels, weights, out := torch.empty_like(logits), 2.0, 0.25)
        return out

    assert launches(filled, normal(70, 80).half(), torch.arange(70), normal(80)) == (1, [])


def test_nms_rotated():
    boxes = random_rotated(300, field=30).float()
    assert launches(_nms_rotated._kernel, boxes, normal(300), None, 0.5) == (3, ["_local_scalar_dense"])


@pytest.mark.parametrize(("rows", "columns", "paired"), [(4, 8, False), (20, 300, False), (300, 300, True)])
def test_box_iou_rotated(rows, columns, paired):
    both = random_rotated(rows), random_rotated(columns, seed=1)
    assert launches(_box_iou_rotated._box_iou_rotated, *both, paired, "union") == (1, [])


@pytest.mark.parametrize(
    ("rows", "columns", "expected"), [(4, 8, 1), (3, 1024, 1), (3, 1025, 2), (512, 1025, 1)]
)
@pytest.mark.parametrize(
    ("kernel", "draw", "options"),
    [(_box_iou._backward, random_boxes, []), (_box_iou_rotated._backward, random_rotated, [False, "union"])],
    ids=["upright", "rotated"],
)
def test_an_iou_gradient_adds_up_parts_only_for_few_long_rows(kernel, draw, options, rows, columns, expected):
    both = draw(rows, field=300).double(), draw(columns, field=300, seed=1).double()
    assert launches(kernel, normal(rows, columns).double(), *both, *options, compare=assert_near) == (
        expected,
        [],
    )


@pytest.mark.parametrize(("images", "count", "expected"), [(1, 672_000, 7), (8, 8400, 6)])
def test_padded_nms_with_a_score_threshold(images, count, expected):
    boxes = random_boxes(images * count, field=100).view(images, count, 4)
    scores, classes = normal(images, count), (torch.arange(count) % 80).repeat(images, 1)
    assert 2000 < (scores > 2.6).sum() * 672_000 / scores.numel() < 5000
    assert launches(_nms._padded, boxes, scores, 0.5, 3000, classes, 2.6) == (expected, ["fill_"])


@pytest.mark.parametrize(
    ("shape", "dtype", "expected"),
    [((1, 8400, 80), torch.float16, 8), ((4, 300, 90), torch.float32, 7), ((2, 50, 3), torch.float64, 5)],
)
def test_select_detections(shape, dtype, expected):
    images, rows, columns = shape
    boxes = random_boxes(images * rows, dtype=dtype).view(images, rows, 4)
    scores = normal(images, 4 + columns, rows, dtype=dtype)[:, 4:].mT
    assert launches(_select_detections._select, boxes, scores, 0.5, 2.6, 300) == (expected, [])


@pytest.mark.parametrize(
    ("level_sizes", "pre_nms", "expected"),
    [
        ([200], 100, 4),
        ([17_100], 12_000, 6),
        ([17_100], 6000, 10),
        ([201_600, 50_400, 12_600, 3150, 819], 1000, 11),
    ],
    ids=["small", "most_of_one_level", "part_of_one_level", "pyramid"],
)
def test_propose(level_sizes, pre_nms, expected):
    count = sum(level_sizes)
    inputs = [in_a_row(count, 4), normal(1, count), torch.zeros(1, count, 4), torch.tensor([[10.0, 2**21]])]
    assert launches(_propose._propose, *inputs, pre_nms, 300, 0.3, 0.0, level_sizes) == (expected, [])
