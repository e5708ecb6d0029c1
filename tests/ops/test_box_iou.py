"""`box_iou`."""

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from roiops import box_iou, reference
from tests.ops.helpers import (
    FLOATS,
    INF,
    INTEGERS,
    NAN,
    WORKING,
    allocations,
    assert_refuses,
    assert_same,
    each_dtype,
    each_refusal,
    natively,
    on,
    random_boxes,
)


@each_dtype(FLOATS + INTEGERS)
def test_a_worked_example(device, dtype):
    first = torch.tensor([[0, 0, 100, 100], [110, 110, 120, 120]], dtype=dtype, device=device)
    second = torch.tensor(
        [[0, 0, 100, 100], [50, 50, 100, 100], [100, 0, 120, 100]], dtype=dtype, device=device
    )
    expected = torch.tensor(
        [[1, 0.25, 0], [0, 0, 0]], dtype=dtype if dtype == torch.float64 else torch.float32
    )
    assert_same(box_iou(first, second), expected)


@each_dtype(FLOATS)
def test_a_box_overlaps_itself_exactly(device, dtype):
    boxes = random_boxes(50, field=500, sides=(20, 900), dtype=dtype).to(device)
    assert box_iou(boxes, boxes).diagonal().tolist() == [1] * 50


@each_dtype(WORKING)
def test_an_improper_box_overlaps_nothing(device, dtype):
    improper = [
        [5, 5, 5, 5],
        [0, 5, 9, 5],
        [9, 0, 0, 9],
        [9, 9, 0, 0],
        [NAN, 0, 9, 9],
        [0, 0, 9, INF],
        [-INF, -INF, INF, INF],
    ]
    boxes = torch.tensor([[-9, -9, 9, 9], *improper], dtype=dtype, device=device)
    expected = torch.zeros(8, 8, dtype=dtype)
    expected[0, 0] = 1
    assert_same(box_iou(boxes, boxes), expected)


def test_either_float64_argument_makes_the_work_float64(each_device):
    fine = torch.tensor([[0, 0, 1, 1 / 3]], dtype=torch.float64, device=each_device)
    coarse = torch.tensor([[0, 0, 1, 1]], dtype=torch.uint8, device=each_device)
    assert [box_iou(fine, coarse).item(), box_iou(coarse, fine).item()] == pytest.approx(
        [1 / 3] * 2, abs=1e-15
    )


@each_dtype(WORKING)
@pytest.mark.parametrize(
    ("rows", "columns"),
    [(0, 3), (3, 0), (0, 0), (1, 1), (600, 1), (300, 7), (40, 129), (17, 256), (18, 257), (3, 2051)],
)
def test_shapes_around_vector_and_tile_sizes(device, rows, columns, dtype):
    first, second = random_boxes(rows, dtype=dtype), random_boxes(columns, seed=1, dtype=dtype)
    assert_same(box_iou(first.to(device), second.to(device)), reference.box_iou(first, second))


@given(
    st.lists(st.tuples(*[st.integers(0, 9).map(float) | st.floats(width=32)] * 4), min_size=1, max_size=20)
)
def test_any_boxes_match_the_reference(each_device, rows):
    boxes = torch.tensor(rows)
    boxes = torch.cat([boxes, boxes.reshape(-1, 2, 2).sort(dim=1).values.reshape(-1, 4)])
    assert_same(box_iou(boxes.to(each_device), boxes.to(each_device)), reference.box_iou(boxes, boxes))


def test_matches_torchvision(device):
    first, second = random_boxes(70), random_boxes(90, seed=1)
    assert_same(box_iou(first.to(device), second.to(device)), torchvision.ops.box_iou(first, second))


@natively
def test_matches_torchvision_on_real_proposals(each_device, proposals):
    first, second = proposals["boxes"][:3000], proposals["rois_test"][:, 1:]
    assert_same(
        box_iou(first.to(each_device), second.to(each_device)), torchvision.ops.box_iou(first, second)
    )


def test_boxes_get_no_gradient(each_device):
    boxes = random_boxes(3).to(each_device).requires_grad_()
    assert not box_iou(boxes, boxes).requires_grad


@on("cpu", "emulated", fixture="device_backend")
def test_only_the_output_is_allocated(device_backend):
    boxes = random_boxes(100)
    with allocations() as sizes:
        box_iou(boxes, boxes)
    assert sizes == [4 * 100 * 100]


ARGUMENTS = {"boxes1": torch.ones(2, 4), "boxes2": torch.ones(3, 4)}
BAD_VALUES = [
    ({"boxes1": torch.ones(4)}, ValueError, r"boxes1 must be \[N, 4\].*got \[4\]"),
    ({"boxes2": torch.ones(3, 5)}, ValueError, r"boxes2.*got \[3, 5\]"),
    ({"boxes1": torch.ones(2, 4).bool()}, TypeError, "boxes1.*got torch.bool"),
    ({"boxes2": torch.ones(3, 4).to_sparse()}, TypeError, "boxes2.*dense"),
    ({"boxes2": torch.ones(3, 4, device="meta")}, ValueError, "boxes2.*device.*got meta"),
]


@natively
@each_refusal(
    [
        *BAD_VALUES,
        ({"boxes1": None}, TypeError, "boxes1.*NoneType"),
        ({"boxes2": []}, TypeError, "boxes2.*list"),
    ]
)
def test_bad_input(each_device, changes, error, message):
    assert_refuses(box_iou, ARGUMENTS, changes, error, message, each_device)


@natively
@each_refusal(BAD_VALUES)
def test_bad_input_to_the_registered_op(each_device, changes, error, message):
    assert_refuses(torch.ops.roiops.box_iou, ARGUMENTS, changes, error, message, each_device)
