"""`match_boxes`."""

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torchvision.models.detection._utils import Matcher

from roiops import box_iou, match_boxes, reference
from roiops._ops.boxes.match_boxes import match_with_overlaps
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
    in_a_row,
    moved,
    natively,
    on,
    random_boxes,
    spoiled,
)

SQUARE, FAR = [0, 0, 10, 10], [90, 90, 99, 99]
either_rule = pytest.mark.parametrize("keep_best", [False, True])


def matched(device, boxes, truth, *settings, dtype=torch.float32):
    labels = match_boxes(*(torch.tensor(x, dtype=dtype, device=device) for x in (boxes, truth)), *settings)
    assert labels.dtype == torch.int64
    return labels.tolist()


def strips(*heights):
    """Boxes whose IoU with `SQUARE` is a tenth of their height."""
    return [[0, 0, 10, height] for height in heights]


@each_dtype(WORKING)
def test_an_iou_at_a_threshold_reaches_it(device, dtype):
    boxes = strips(0, 2, 3, 6, 7, 10)
    assert matched(device, boxes, [FAR, SQUARE], 0.3, 0.7, dtype=dtype) == [-1, -1, -2, -2, 1, 1]
    assert matched(device, boxes, [FAR, SQUARE], 0.6, 0.6, dtype=dtype) == [-1, -1, -1, 1, 1, 1]


@pytest.mark.parametrize(("low", "high", "label"), [(0, 0, 0), (0, 0.5, -2), (-INF, INF, -2), (2, 2, -1)])
def test_a_box_that_overlaps_nothing(each_device, low, high, label):
    assert matched(each_device, [FAR], [SQUARE, SQUARE], low, high, True) == [label]


def test_the_first_of_equal_truths_wins(device):
    truth = [FAR] * 127 + [SQUARE] * 3 + [FAR] * 130 + [SQUARE]
    assert matched(device, [SQUARE, FAR], truth, 0.3, 0.7, True) == [127, 0]


def test_keep_best_matches_every_box_that_ties(device):
    boxes = strips(2, 1) + [FAR] * 300 + [[0, 8, 10, 10]]
    assert matched(device, boxes, [SQUARE], 0.3, 0.7, True) == [0] + [-1] * 301 + [0]
    assert matched(device, boxes, [SQUARE], 0.3, 0.7) == [-1] * 303


def test_a_truths_best_box_goes_to_the_truth_that_it_overlaps_most(each_device):
    truth = [[0, 0, 2, 2], SQUARE]
    assert matched(each_device, strips(10, 5), truth, 0.3, 0.7, True) == [1, 1]
    assert matched(each_device, strips(10, 5), truth[1:], 0.3, 0.7, True) == [0, -2]


@pytest.mark.parametrize(
    "lonely", [FAR, [5, 5, 5, 5], [10, 10, 0, 0], [0, 0, NAN, 9], [0, 0, INF, 9]], ids=str
)
def test_a_truth_that_overlaps_nothing_matches_nothing(each_device, lonely):
    assert matched(each_device, strips(2, 1, 0), [lonely, SQUARE], 0.3, 0.7, True) == [1, -1, -1]


@either_rule
@pytest.mark.parametrize(("boxes", "truths"), [(3, 0), (0, 3), (0, 0)])
def test_empty_input(each_device, boxes, truths, keep_best):
    inputs = moved([random_boxes(boxes), random_boxes(truths)], each_device)
    assert_same(match_boxes(*inputs, 0, 0, keep_best), torch.full((boxes,), -1))


@given(
    seed=st.integers(0, 999),
    counts=st.tuples(st.integers(1, 140), st.integers(1, 20)),
    thresholds=st.sampled_from([(0, 0), (0, 0.25), (0.25, 0.5), (0.5, 0.5), (1, 1)]),
    keep_best=st.booleans(),
    dtype=st.sampled_from(WORKING),
)
def test_odd_values_match_the_reference(device, seed, counts, thresholds, keep_best, dtype):
    # On so coarse a grid, IoUs often tie.
    inputs = [spoiled(random_boxes(n, 5, (1, 4), seed + n, dtype).round(), seed) for n in counts]
    found = match_boxes(*moved(inputs, device), *thresholds, keep_best)
    assert_same(found, reference.match_boxes(*inputs, *thresholds, keep_best))


@either_rule
@pytest.mark.parametrize("truths", [1, 128, 129, 300])
def test_equals_torchvisions_matcher_on_either_iou_matrix(device, truths, keep_best):
    boxes, truth = moved([random_boxes(701, 150), random_boxes(truths, 150, (10, 40), seed=1)], device)
    found = match_boxes(boxes, truth, 0.2, 0.4, keep_best)
    assert {-2, -1} < set(found.tolist())
    for iou in (box_iou(truth, boxes), torchvision.ops.box_iou(truth.cpu(), boxes.cpu())):
        assert_same(found, Matcher(0.4, 0.2, keep_best)(iou))


@natively
@each_dtype(FLOATS + INTEGERS)
def test_every_dtype_on_either_side(each_device, dtype):
    boxes, truth = random_boxes(40, 30), random_boxes(5, 30, seed=1)
    for inputs in ([boxes.to(dtype), truth], [boxes, truth.to(dtype)]):
        found = match_boxes(*moved(inputs, each_device), 0.1, 0.3, True)
        assert_same(found, reference.match_boxes(*inputs, 0.1, 0.3, True))


def test_float64_tells_close_overlaps_apart(each_device):
    boxes = strips(2, 2 + 1e-12)
    assert matched(each_device, boxes, [SQUARE], 0.3, 0.7, True, dtype=torch.float64) == [-1, 0]


@on("cpu", "emulated", fixture="device_backend")
def test_no_iou_matrix_is_built(device_backend):
    boxes, truth = in_a_row(2000, 20), in_a_row(200, 20)
    with allocations() as sizes:
        match_boxes(boxes, truth, 0.3, 0.7, True)
    assert 0 < sum(sizes) <= 8 * (2000 + 200)


ARGUMENTS = {"boxes": random_boxes(5), "truth": random_boxes(2), "low": 0.3, "high": 0.7, "keep_best": True}
BAD_VALUES = [
    ({"boxes": torch.zeros(5, 5)}, ValueError, r"boxes must be \[N, 4\].*got \[5, 5\]"),
    ({"boxes": torch.zeros(5, 4).bool()}, TypeError, "boxes.*got torch.bool"),
    ({"truth": torch.zeros(4)}, ValueError, r"truth.*got \[4\]"),
    ({"truth": torch.zeros(2, 4).to_sparse()}, TypeError, "truth.*dense"),
    ({"truth": torch.zeros(2, 4, device="meta")}, ValueError, "truth.*device.*got meta"),
    ({"low": 0.8}, ValueError, "low.*at most high, got 0.8 and 0.7"),
    ({"low": NAN}, ValueError, "low.*got nan"),
    ({"high": NAN}, ValueError, "high.*nan"),
]
BAD_TYPES = [
    ({"boxes": [SQUARE]}, TypeError, "boxes must be a tensor, got list"),
    ({"truth": None}, TypeError, "truth must be a tensor, got NoneType"),
    ({"low": None}, TypeError, "low.*number, got None"),
    ({"high": "0.7"}, TypeError, "high.*number, got '0.7'"),
    ({"keep_best": "yes"}, TypeError, "keep_best.*True or False, got 'yes'"),
]


@each_refusal(BAD_VALUES + BAD_TYPES)
def test_bad_input(changes, error, message):
    assert_refuses(match_boxes, ARGUMENTS, changes, error, message)


@each_refusal(BAD_VALUES)
def test_bad_input_to_the_registered_op(changes, error, message):
    assert_refuses(torch.ops.roiops.match_boxes, ARGUMENTS, changes, error, message)


def test_too_many_boxes():
    with pytest.raises(ValueError, match=r"number of boxes.*at most"):
        match_boxes(torch.zeros(1, 4), torch.zeros(()).expand(2**31, 4), 0.3, 0.7)


@each_dtype(WORKING)
@pytest.mark.parametrize(("count", "truths"), [(1, 1), (131, 9), (1030, 2), (5, 0)])
def test_the_best_overlaps_are_those_of_box_iou(device, count, truths, dtype):
    boxes, truth = (random_boxes(each).to(device, dtype) for each in (count, truths))
    labels, overlaps = match_with_overlaps(boxes, truth, 0.3, 0.7, True)
    assert_same(labels, match_boxes(boxes, truth, 0.3, 0.7, True))
    assert_same(overlaps, torch.nn.functional.pad(box_iou(boxes, truth), (0, 1)).amax(dim=1))
