"""`box_iou`."""

from functools import partial

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from roiops import box_iou, reference
from roiops._samples import results
from tests.ops.helpers import (
    FLOATS,
    INF,
    INTEGERS,
    NAN,
    WORKING,
    allocations,
    assert_near,
    assert_refuses,
    assert_same,
    each_dtype,
    each_refusal,
    natively,
    on,
    random_boxes,
)


@each_dtype(FLOATS + INTEGERS)
def test_a_worked_example(each_device, dtype):
    first = torch.tensor([[0, 0, 100, 100], [110, 110, 120, 120]], dtype=dtype, device=each_device)
    second = torch.tensor(
        [[0, 0, 100, 100], [50, 50, 100, 100], [100, 0, 120, 100]], dtype=dtype, device=each_device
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


def iou_and_gradients(function, first, second, **options):
    return results(partial(function, **options), (first, second))


@pytest.mark.parametrize("fmt", ["xyxy", "xywh", "cxcywh"])
@pytest.mark.parametrize(
    "batches", [((), ()), ((3,), (3,)), ((2, 1), (3,)), ((), (2,)), ((0,), (1,))], ids=str
)
def test_formats_batches_and_gradients_are_torchvisions(each_device, fmt, batches):
    # Whole numbers on a small field: many edges coincide. None only touch, where versions of torch differ.
    generator = torch.Generator().manual_seed(0)
    first, second = (
        torch.cat([2 * corner, 2 * (corner + corner.roll(1) % 3) + 1], dim=-1).double()
        for batch, count in zip(batches, (7, 40), strict=True)
        for corner in [torch.randint(5, (*batch, count, 2), generator=generator)]
    )
    first, second = (torchvision.ops.box_convert(boxes, "xyxy", fmt) for boxes in (first, second))
    found = iou_and_gradients(box_iou, first.to(each_device), second.to(each_device), fmt=fmt)
    assert_near(found, iou_and_gradients(torchvision.ops.box_iou, first, second, fmt=fmt))


def test_an_improper_box_leaves_every_gradient_finite(each_device):
    improper = torch.tensor([[0, 0, NAN, 9], [-INF, 0, 9, 9], [9, 9, 0, 0], [3, 3, 3, 3], [0, 0, 3e38, 3e38]])
    boxes = torch.cat([improper, random_boxes(5, field=5)]).to(each_device)
    _, *gradients = iou_and_gradients(box_iou, boxes, boxes + 1)
    for gradient in gradients:
        assert gradient.isfinite().all() and gradient[5:].any() and not gradient[:5].any()


def test_boxes_that_only_touch_get_no_gradient(each_device):
    boxes = torch.tensor([[0.0, 0, 2, 2], [2, 0, 4, 3]], device=each_device)
    assert not any(result.any() for result in iou_and_gradients(box_iou, boxes[:1], boxes[1:]))


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (3, 129), (2, 1100)])
def test_the_gradient_kernel_matches_the_reference(device, rows, columns):
    both = random_boxes(rows, field=30), random_boxes(columns, field=30, seed=1)
    found = iou_and_gradients(box_iou, *(boxes.to(device) for boxes in both))
    assert_near(found, iou_and_gradients(reference.box_iou, *both))


def test_gradcheck(each_device):
    both = [random_boxes(4, field=9, seed=seed).double().to(each_device).requires_grad_() for seed in (0, 1)]
    assert torch.autograd.gradcheck(box_iou, both) and torch.autograd.gradgradcheck(box_iou, both)


def test_an_unknown_format_and_batches_that_differ_are_refused():
    with pytest.raises(ValueError, match=r"fmt must be.*'yxyx'"):
        box_iou(torch.ones(1, 4), torch.ones(1, 4), "yxyx")
    with pytest.raises(ValueError, match=r"broadcast, got \[2, 1, 4\] and \[3, 1, 4\]"):
        box_iou(torch.ones(2, 1, 4), torch.ones(3, 1, 4))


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


@each_refusal(
    [
        *BAD_VALUES,
        ({"boxes1": None}, TypeError, "boxes1.*NoneType"),
        ({"boxes2": []}, TypeError, "boxes2.*list"),
    ]
)
def test_bad_input(changes, error, message):
    assert_refuses(box_iou, ARGUMENTS, changes, error, message)


@each_refusal(BAD_VALUES)
def test_bad_input_to_the_registered_op(changes, error, message):
    assert_refuses(torch.ops.roiops.box_iou, ARGUMENTS, changes, error, message)
