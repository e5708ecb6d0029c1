"""`nms` and `batched_nms`."""

import functools

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st

from roiops import batched_nms, nms, reference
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
    normal,
    on,
    random_boxes,
    seeded,
    whole_numbers,
)

SQUARE = [0, 0, 10, 10]


def kept(device, boxes, threshold, scores=None, classes=None, dtype=torch.float32):
    """The result for literal boxes, best first unless there are scores. Both ops must give it."""
    boxes = torch.tensor(boxes, dtype=dtype, device=device)
    scores = torch.tensor(scores or range(len(boxes), 0, -1), dtype=torch.float32, device=device)
    ids = torch.tensor(classes or [7] * len(boxes), device=device)
    keep = batched_nms(boxes, scores, ids, threshold)
    assert keep.dtype == torch.int64
    if classes is None:
        assert_same(nms(boxes, scores, threshold), keep)
    return keep.tolist()


def greedy_at_each(boxes, scores, thresholds, classes=None):
    """The reference's results from one IoU matrix, which is far quicker for some hundred boxes."""
    overlaps = reference.box_iou(boxes, boxes)
    if classes is not None:
        overlaps *= classes[:, None] == classes
    results = []
    for threshold in thresholds:
        too_close, dropped, keep = (overlaps > threshold).numpy(), np.zeros(len(boxes), bool), []
        for index in np.argsort(-scores.numpy(), kind="stable").tolist():
            if not dropped[index]:
                keep.append(index)
                dropped |= too_close[index]
        results.append(torch.tensor(keep))
    return results


def greedy(boxes, scores, threshold, classes=None):
    return greedy_at_each(boxes, scores, [threshold], classes)[0]


@each_dtype(FLOATS + INTEGERS)
def test_a_dropped_box_drops_nothing(each_device, dtype):
    boxes = [[40, 0, 120, 100], [0, 0, 80, 100], [20, 0, 100, 100]]
    assert kept(each_device, boxes, 0.5, [1, 3, 2], dtype=dtype) == [1, 0]
    assert kept(each_device, boxes, 0.5, [1, 2, 3], dtype=dtype) == [2]


@each_dtype(WORKING)
def test_an_overlap_equal_to_the_threshold_is_kept(device, dtype):
    assert kept(device, [SQUARE, [0, 0, 10, 3]], 0.3, dtype=dtype) == [0, 1]
    assert kept(device, [SQUARE, [0, 0, 10, 3]], 0.2999999, dtype=dtype) == [0]
    assert kept(device, [SQUARE, SQUARE], 1, dtype=dtype) == [0, 1]
    assert kept(device, [SQUARE, SQUARE], 0.9999999, dtype=dtype) == [0]


def test_float64_boxes_are_compared_in_float64(device):
    boxes = [SQUARE, [0, 0, 10, 3 + 1e-12]]
    assert kept(device, boxes, 0.3, dtype=torch.float64) == [0]
    assert kept(device, boxes, 0.3) == [0, 1]


def test_threshold_zero_drops_any_overlap_but_not_a_touch(device):
    assert kept(device, [SQUARE, [20, 20, 30, 30], [10, 0, 20, 10], [9.99, 9.99, 12, 12]], 0) == [0, 1, 2]


def test_nan_scores_come_last(device):
    assert kept(device, [SQUARE] * 2, 0.5, [NAN, 0.9]) == [1]
    scores = [NAN, -INF, -0.0, 0.0, -NAN, INF, -1, 1e-45, -0.0, NAN]
    assert kept(device, in_a_row(10, 20).tolist(), 0.5, scores) == [5, 7, 2, 3, 8, 6, 1, 0, 4, 9]


@each_dtype(FLOATS + INTEGERS)
@pytest.mark.parametrize("count", [20, 90])
def test_scores_have_their_own_dtype_and_ties_go_to_the_lower_index(each_device, count, dtype):
    values = whole_numbers(count, reach=9) + (0 if dtype.is_signed else 9)
    keep = nms(in_a_row(count, 20).to(each_device), values.to(each_device, dtype), 0.5)
    assert keep.tolist() == sorted(range(count), key=lambda index: -values[index])


@pytest.mark.parametrize(
    ("scores", "dtype"),
    [
        ([1, 1 + 1e-15], torch.float64),
        ([2**30, 2**30 + 1], torch.int32),
        ([2**60, 2**60 + 1], torch.int64),
        ([5, 2**63 + 5], torch.uint64),
    ],
    ids=str,
)
def test_close_scores_do_not_tie(each_device, scores, dtype):
    boxes = torch.tensor([SQUARE] * 2, device=each_device)
    assert nms(boxes, torch.tensor(scores, dtype=dtype).to(each_device), 0.5).tolist() == [1]


IMPROPER = [
    [5, 5, 5, 5],
    [0, 5, 10, 5],
    [10, 0, 0, 10],
    [10, 10, 0, 0],
    [0, 0, NAN, 10],
    [NAN] * 4,
    [0, 0, INF, 10],
    [-INF, -INF, INF, INF],
]


@pytest.mark.parametrize("odd", IMPROPER, ids=str)
def test_an_improper_box_overlaps_nothing(device, odd):
    assert kept(device, [odd, odd, SQUARE, SQUARE, odd], 0) == [0, 1, 2, 4]


def test_classes_are_compared_not_shifted_apart(device):
    assert kept(device, [[-60, -60, 20, 20]] * 2, 0.3, classes=[0, 1]) == [0, 1]
    assert kept(device, [[900, 900, 1000, 1000]] * 2, 0.5, classes=[70, 70], dtype=torch.float16) == [0]
    ids = [0, 2**32, -1, 2**63 - 1, 2**63 - 2, -(2**63)]
    assert kept(device, [SQUARE] * 12, 0.5, classes=ids * 2) == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("far", [1e9, NAN, INF])
def test_one_wild_box_leaves_the_others_alone(device, far):
    boxes = [[far, far, far + 1024, far + 1024], *[SQUARE] * 4]
    assert kept(device, boxes, 0.5, classes=[0, 1, 1, 2, 2]) == [0, 1, 3]


@natively
@each_dtype(FLOATS + INTEGERS)
def test_class_ids_have_their_own_dtype(each_device, dtype):
    boxes, scores = torch.tensor([SQUARE] * 5, device=each_device), torch.ones(5, device=each_device)
    ids = torch.tensor([0.0, 3, -0.0, 1.5, 1]).to(dtype).to(each_device)
    assert batched_nms(boxes, scores, ids, 0.5).tolist() == (
        [0, 1, 3, 4] if dtype.is_floating_point else [0, 1, 3]
    )


def test_nan_class_ids_match_the_reference(each_device):
    arguments = (torch.tensor([SQUARE] * 4), torch.ones(4), torch.tensor([NAN, NAN, -NAN, 0]), 0.5)
    assert_same(batched_nms(*moved(arguments, each_device)), reference.batched_nms(*arguments))


def test_equal_scores_keep_their_order_across_classes(each_device):
    boxes, ids = in_a_row(1001, 20).to(each_device), (torch.arange(1001) * 7 % 5).to(each_device)
    assert_same(batched_nms(boxes, torch.ones(1001, device=each_device), ids, 0.5), torch.arange(1001))


def test_empty_input_gives_empty_output(each_device):
    boxes, scores = torch.zeros(0, 4, device=each_device), torch.zeros(0, device=each_device)
    nothing = torch.zeros(0, dtype=torch.int64)
    assert_same([nms(boxes, scores, 0.5), batched_nms(boxes, scores, scores.long(), 0.5, 5)], [nothing] * 2)


@each_dtype(WORKING)
def test_boxes_need_no_alignment_beyond_their_elements(each_device, dtype):
    boxes, scores = random_boxes(70, field=50, dtype=dtype), normal(70)
    shifted = torch.cat([boxes.new_zeros(1), boxes.flatten()]).to(each_device)[1:].view(70, 4)
    assert_same(nms(shifted, scores.to(each_device), 0.3), greedy(boxes, scores, 0.3))


def test_inputs_that_ask_for_gradients(each_device):
    boxes, scores = in_a_row(3, 1).half().to(each_device), torch.tensor([1.0, 3, 2], device=each_device)
    assert nms(boxes.requires_grad_(), scores.requires_grad_(), 0.5).tolist() == [1]


@pytest.mark.parametrize("count", [1, 31, 32, 33, 63, 64, 96, 97, 128, 129, 256, 257])
def test_counts_around_word_block_and_bucket_sizes(device, count):
    boxes, scores = random_boxes(count, field=50), whole_numbers(count, reach=20)
    assert_same(nms(boxes.to(device), scores.to(device), 0.3), greedy(boxes, scores, 0.3))


@pytest.mark.parametrize("lead", [0, 1])
def test_a_chain_of_suppression_across_chunks(device, lead):
    # Each box overlaps only its neighbours too much, so each decision depends on all before it.
    boxes = in_a_row(1090, 3)
    boxes[:lead] -= 100
    keep = nms(boxes.to(device), torch.zeros(1090, device=device), 0.5)
    assert keep.tolist() == [*range(lead), *range(lead, 1090, 2)]


@functools.cache
def crowd(count, classes, dtype=torch.float32):
    boxes = random_boxes(count, field=150, sides=(20, 60), dtype=dtype)
    scores, ids = whole_numbers(count, reach=300, seed=1), torch.arange(count) % classes
    return boxes, scores, ids, greedy(boxes, scores, 0.4, ids)


@pytest.mark.parametrize(
    ("count", "classes", "dtype"),
    [(1024, 1, torch.float32), (1025, 2, torch.float64), (2150, 3, torch.float32)],
    ids=str,
)
def test_several_chunks(each_device, count, classes, dtype):
    *inputs, expected = (tensor.to(each_device) for tensor in crowd(count, classes, dtype))
    assert_same(batched_nms(*inputs, 0.4), expected)


def test_a_box_drops_others_two_chunks_later(each_device):
    boxes = in_a_row(40, 20).repeat(53, 1)
    boxes[[1023, 1024, 2047, 2048, 2119]] += torch.tensor([[50.0], [50], [90], [90], [130]])
    keep = nms(boxes.to(each_device), torch.zeros(2120, device=each_device), 0.5)
    assert keep.tolist() == [*range(40), 1023, 1024, 2047, 2048, 2119]


@pytest.mark.parametrize(("count", "limit"), [(2049, None), (4097, None), (70_000, 2000)])
def test_boxes_find_their_places_in_a_long_order(each_device, count, limit):
    scores = whole_numbers(count, reach=500)
    keep = nms(in_a_row(count, 20).to(each_device), scores.to(each_device), 0.5, limit)
    assert_same(keep, scores.argsort(descending=True, stable=True)[:limit])


def test_max_output_cuts_the_full_result(each_device):
    *inputs, expected = (tensor.to(each_device) for tensor in crowd(1100, 2))
    for limit in (0, 1, 33, len(expected) - 1, 2**40):
        assert_same(batched_nms(*inputs, 0.4, limit), expected[:limit])
    assert_same(nms(*inputs[:2], 0.4, np.int64(5)), crowd(1100, 1)[3][:5])


@on("cpu", "cuda")
@pytest.mark.parametrize("copies", [100, 262, 1000, 5000])
def test_max_output_is_filled_after_a_long_run_of_copies(device, copies):
    boxes = torch.cat([in_a_row(copies, 0), in_a_row(12000, 20)[1:]]).to(device)
    scores = torch.zeros(len(boxes), device=device)
    assert nms(boxes, scores, 0.5, 3).tolist() == [0, copies, copies + 1]
    assert batched_nms(boxes, scores, torch.arange(len(boxes), device=device) % 2, 0.5, 4).tolist() == [
        0,
        1,
        copies,
        copies + 1,
    ]
    assert nms(boxes[:copies], scores[:copies], 0.5, 3).tolist() == [0]


def uniform(*shape, seed):
    return torch.rand(shape, generator=seeded(seed), dtype=torch.float64)


def with_neighbours(corners, sides, seed=5):
    """Three boxes about each given one, moved and stretched by a thousandth to all of its size."""
    corners, sides = corners.repeat(3, 1), sides.repeat(3, 1)
    change = (uniform(len(sides), 4, seed=seed) * 2 - 1) * 10 ** (-3 * uniform(len(sides), 1, seed=seed + 1))
    corners = corners + change[:, :2] * sides
    return torch.cat([corners, corners + sides * 4 ** change[:, 2:]], dim=1)


def scenes(dtype):
    """Sets of over 1,024 boxes, which the CPU buckets by size and place."""
    places, draws = uniform(350, 2, seed=0) - 0.5, uniform(350, 2, seed=1)
    ordinary = with_neighbours(places * 600, 10 + 60 * draws)
    least, most = torch.finfo(dtype).tiny ** 0.5, torch.finfo(dtype).max ** 0.5
    far = torch.finfo(dtype).max / 4
    speck = least * torch.finfo(dtype).eps ** 0.5  # its square is the smallest subnormal number
    return {
        "ordinary": ordinary,
        "mixed_sizes": with_neighbours(places * 2000, 10 ** (6 * draws[:, :1] - 2) * (1 + draws)),
        "slivers": with_neighbours(places * 300, 10 ** (3 * (2 * draws[:, :1] - 1) * torch.tensor([1, -1]))),
        "outliers": torch.cat(
            [ordinary[:750], ordinary[:150] + 1e7, ordinary[:150] - 3e8, ordinary[:9] * 1e12]
        ),
        "one_line": with_neighbours(places * torch.tensor([9000, 0]), 10 + 60 * draws),
        "one_spot": with_neighbours(places * 0, 30 + draws),
        "one_corner": torch.cat([ordinary[:, :2] * 0, with_neighbours(places, 30 + draws)[:, 2:]], dim=1),
        "a_crowd_with_specks": torch.cat(
            [with_neighbours(places / 50, 31.5 + draws), ordinary[:30].abs().cumsum(1) * least * 1e-4]
        ),
        # Their areas all round to the same number, so their IoUs are 1 although their sides differ.
        "a_crowd_with_subnormal_areas": torch.cat(
            [
                with_neighbours(places / 50, 31.5 + draws),
                torch.cat([0 * draws[:30], speck * (1 + draws[:30] / 5)], dim=1),
            ]
        ),
        "whole_pixels": with_neighbours(places * 40, 3 + 4 * draws).round(),
        "normalised": ordinary / 1000,
        "areas_near_underflow": ordinary * least * 1e-4,
        "areas_near_overflow": ordinary * most / 70,
        "across_the_whole_range": with_neighbours(
            places * places.new_tensor([far, 0]), (1 + draws) * places.new_tensor([far / 99, 1e-9])
        ),
        "with_improper_boxes": torch.cat([ordinary, torch.tensor(IMPROPER * 5)]),
    }


THRESHOLDS = [0, 1e-4, 1e-3, 0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.975, 0.99, 0.9995, 0.999999, 1, 1.001, 2, INF]


@functools.cache
def scene(name, dtype):
    boxes = scenes(dtype)[name].to(dtype)
    scores = normal(len(boxes))
    return boxes, scores, greedy_at_each(boxes, scores, THRESHOLDS)


@on("cpu", "cuda")
@each_dtype(WORKING)
@pytest.mark.parametrize("name", scenes(torch.float32))
def test_hard_scenes_at_every_threshold(device, name, dtype):
    boxes, scores, expected = scene(name, dtype)
    for threshold, keep in zip(THRESHOLDS, expected, strict=True):
        assert nms(boxes.to(device), scores.to(device), threshold).tolist() == keep.tolist(), threshold


@on("emulated", fixture="device_backend")
@each_dtype(WORKING)
@pytest.mark.parametrize("name", scenes(torch.float32))
def test_hard_scenes_when_emulated(device_backend, name, dtype):
    boxes, scores, _ = scene(name, dtype)
    some = torch.arange(len(boxes)) % 350 < 30  # each box keeps its neighbours
    boxes, scores, thresholds = boxes[some], scores[some], [0, 0.3, 0.9, INF]
    assert_same(
        [nms(boxes, scores, threshold) for threshold in thresholds], greedy_at_each(boxes, scores, thresholds)
    )


@functools.cache
def pairs_at(threshold, dtype):
    """One box fills the far end of another, so corners and areas are as far apart as the overlap allows."""
    sides = 10 + 90 * uniform(576, 2, seed=0)
    corners = torch.cartesian_prod(*[torch.arange(24) * 111.0] * 2).double()
    outer = torch.cat([corners, corners + sides], dim=1)
    share = threshold * (1 + whole_numbers(576, reach=3).double() * 10 ** (-3 - 5 * uniform(576, seed=1)))
    inner, rows = outer.clone(), torch.arange(576)
    inner[rows, rows % 2] += sides[rows, rows % 2] * (1 - share)
    boxes, scores = torch.cat([outer, inner]).to(dtype), normal(1152)
    return boxes, scores, greedy(boxes, scores, threshold)


@each_dtype(WORKING)
@pytest.mark.parametrize("threshold", [0.002, 0.05, 0.25, 0.5, 0.7, 0.95, 0.9999])
def test_pairs_right_at_the_threshold(device, threshold, dtype):
    boxes, scores, expected = pairs_at(threshold, dtype)
    assert 720 < len(expected) < 1010
    assert_same(nms(boxes.to(device), scores.to(device), threshold), expected)


@on("cpu", "cuda")
@each_dtype(WORKING)
@pytest.mark.parametrize("threshold", [0.975, 0.999, 0.99999])
def test_sizes_right_at_the_threshold_in_a_crowd(device, threshold, dtype):
    # All boxes share a corner. Each has a partner that is just narrower or lower.
    sides, rows = 24 + 16 * uniform(600, 2, seed=0), torch.arange(600)
    smaller = sides.clone()
    smaller[rows, rows % 2] *= threshold + (1 - threshold) * whole_numbers(600, reach=3).double() / 100
    boxes = torch.cat([torch.zeros(1200, 2), torch.cat([sides, smaller])], dim=1).to(dtype)
    scores = normal(1200)
    expected = greedy(boxes, scores, threshold)
    assert 100 < len(expected) < 1100
    assert_same(nms(boxes.to(device), scores.to(device), threshold), expected)


ODD_BOXES = [
    [0, 200, 600, 200.01],
    [300, 0, 300.01, 600],
    [-1e30, 100, 1e30, 101],
    [0, 0, 300, 300],
    [10, 10, 300, 300],
    [-1e9, -1e9, 1e9, 1e9],
    [-1e9, -1e9, 1e9, 0.9e9],
    [1e7, -1e7, 1e7 + 20, 20 - 1e7],
    [0, 0, 1e-18, 1e-18],
]


@functools.cache
def scene_with_odd_boxes(lift):
    boxes = torch.cat([random_boxes(1100, field=600, sides=(8, 30)), torch.tensor(ODD_BOXES)])
    scores = normal(len(boxes))
    scores[1100:] += lift
    return boxes, scores, greedy_at_each(boxes, scores, THRESHOLDS[:9])


@on("cpu", "cuda")
@pytest.mark.parametrize("lift", [10, 0, -10], ids=["first", "anywhere", "last"])
def test_a_few_boxes_far_longer_or_larger_than_the_rest(device, lift):
    boxes, scores, expected = scene_with_odd_boxes(lift)
    for threshold, keep in zip(THRESHOLDS, expected, strict=False):
        for limit in (None, 400):
            assert_same(nms(boxes.to(device), scores.to(device), threshold, limit), keep[:limit])


@on("cpu")
@pytest.mark.parametrize("pairs", [2000, 20_000])
@pytest.mark.parametrize("one_is_alone", [False, True])
def test_a_long_box_whose_neighbours_are_all_dropped_by_others(device, pairs, one_is_alone):
    # The line crosses only the lower box of each pair, which the upper one drops.
    upper, lower = in_a_row(pairs, 20), in_a_row(pairs, 20) + torch.tensor([0, 5, 0, 5])
    lower[-1, 1] += 6 * one_is_alone
    boxes = torch.cat([upper, lower, torch.tensor([[0, 12, 20 * pairs, 12.5]])])
    last = 2 * pairs - 1 if one_is_alone else 2 * pairs
    assert nms(boxes, torch.zeros(len(boxes)), 0).tolist() == [*range(pairs), last]


@on("cpu", fixture="device_backend")
def test_100_000_equal_boxes(device_backend):
    boxes, scores = in_a_row(100_000, 0), whole_numbers(100_000, reach=500)
    order = scores.argsort(descending=True, stable=True)
    assert_same(nms(boxes, scores, 1), order)
    assert_same(batched_nms(boxes, scores, torch.arange(100_000) % 3, 1.5, 70), order[:70])
    assert_same(nms(boxes, scores, 0.9999999), order[:1])


COORDINATES = st.integers(0, 6).map(float) | st.floats(width=32)
BOXES = st.tuples(*[st.integers(0, 3)] * 2, *[st.integers(3, 7)] * 2) | st.tuples(*[COORDINATES] * 4)


@settings(max_examples=40)
@given(
    rows=st.lists(st.tuples(BOXES, COORDINATES, st.integers(-1, 1)), min_size=1, max_size=24),
    threshold=st.sampled_from([0, 0.25, 1 / 3, 0.5]) | st.floats(0, 1),
    limit=st.none() | st.integers(0, 12),
    dtype=st.sampled_from(FLOATS),
)
def test_any_boxes_match_the_reference(each_device, rows, threshold, limit, dtype):
    boxes, scores, ids = (torch.tensor(column) for column in zip(*rows, strict=True))
    arguments = (boxes.to(dtype), scores, threshold, limit)
    assert_same(nms(*moved(arguments, each_device)), reference.nms(*arguments))
    arguments = (boxes.to(dtype), scores, ids, threshold, limit)
    assert_same(batched_nms(*moved(arguments, each_device)), reference.batched_nms(*arguments))


@natively
@given(
    count=st.integers(257, 1500),
    field=st.sampled_from([10, 300, 5000]),
    longest=st.sampled_from([3, 50, 2000]),
    classes=st.sampled_from([1, 2, 1203]),
    threshold=st.floats(0, 1),
    limit=st.none() | st.integers(1, 100),
    seed=st.integers(0, 99),
)
def test_many_random_boxes(each_device, count, field, longest, classes, threshold, limit, seed):
    boxes, scores = random_boxes(count, field, (1, longest), seed), whole_numbers(count, reach=99, seed=seed)
    ids = torch.randint(classes, (count,), generator=seeded(seed))
    keep = batched_nms(boxes.to(each_device), scores.to(each_device), ids.to(each_device), threshold, limit)
    assert_same(keep, greedy(boxes, scores, threshold, ids)[:limit])


def test_matches_torchvision(device):
    boxes, scores, ids = random_boxes(300), normal(300), torch.arange(300) % 4
    assert_same(nms(boxes.to(device), scores.to(device), 0.3), torchvision.ops.nms(boxes, scores, 0.3))
    keep = batched_nms(boxes.to(device), scores.to(device), ids.to(device), 0.3)
    assert_same(keep, torchvision.ops.batched_nms(boxes, scores, ids, 0.3))


@on("cpu", "cuda")
def test_matches_torchvision_on_real_proposals(device, proposals):
    boxes, scores, expected = (proposals[key].to(device) for key in ("boxes", "scores", "keep"))
    expected = expected.long()
    assert_same(nms(boxes, scores, 0.7), expected)
    assert_same(nms(boxes, scores, 0.7, 2000), expected[:2000])
    assert_same(nms(boxes[:6000], scores[:6000], 0.7, 300), expected[:300])
    order = torch.randperm(3000)
    boxes, scores = boxes[order], scores[order]
    assert_same(nms(boxes, scores, 0.5), torchvision.ops.nms(boxes.cpu(), scores.cpu(), 0.5))


@natively
def test_200_000_boxes(each_device):
    keep = nms(in_a_row(200_000, 3).to(each_device), torch.zeros(200_000, device=each_device), 0.5)
    assert_same(keep, torch.arange(0, 200_000, 2))


@on("emulated", fixture="device_backend")
def test_cuda_memory_is_linear_in_the_boxes(device_backend):
    boxes, scores = in_a_row(4000, 20), torch.zeros(4000)
    with allocations() as sizes:
        nms(boxes, scores, 0.5, 1)
    assert 0 < sum(sizes) < 64 * 4000 + 2**18  # a bit for each pair would be 500 bytes a box


ARGUMENTS = {
    "boxes": in_a_row(1001, 20),
    "scores": torch.ones(1001),
    "idxs": torch.arange(1001),
    "threshold": 0.5,
    "max_output": None,
}
BAD_VALUES = [
    ({"boxes": torch.zeros(1001, 5)}, ValueError, r"boxes must be \[N, 4\].*got \[1001, 5\]"),
    ({"boxes": torch.zeros(1, 1001, 4)}, ValueError, r"boxes.*got \[1, 1001, 4\]"),
    ({"boxes": torch.zeros(1001, 4).bool()}, TypeError, "boxes.*got torch.bool"),
    ({"boxes": torch.zeros(1001, 4).to_sparse()}, TypeError, "boxes.*dense"),
    ({"scores": torch.zeros(10)}, ValueError, r"scores must be \[1001\].*got \[10\]"),
    ({"scores": torch.zeros(1001, 1)}, ValueError, r"scores.*got \[1001, 1\]"),
    ({"scores": torch.zeros(1001).cfloat()}, TypeError, "scores.*got torch.complex64"),
    ({"scores": torch.zeros(1001, device="meta")}, ValueError, "scores.*device.*got meta"),
    ({"idxs": torch.arange(10)}, ValueError, r"idxs must be \[1001\].*got \[10\]"),
    ({"idxs": torch.tensor(0)}, ValueError, r"idxs.*got \[\]"),
    ({"idxs": torch.zeros(1001, device="meta")}, ValueError, "idxs.*device.*got meta"),
    ({"threshold": NAN}, ValueError, "iou_threshold.*got nan"),
    ({"threshold": -0.1}, ValueError, "iou_threshold.*0 or more, got -0.1"),
    ({"max_output": -1}, ValueError, "max_output.*0 or more, got -1"),
]
BAD_TYPES = [
    ({"boxes": [SQUARE]}, TypeError, "boxes must be a tensor, got list"),
    ({"scores": np.ones(1001)}, TypeError, "scores must be a tensor, got ndarray"),
    ({"idxs": None}, TypeError, "idxs must be a tensor, got NoneType"),
    ({"threshold": "0.5"}, TypeError, "iou_threshold.*number, got '0.5'"),
    ({"max_output": 2.5}, TypeError, "max_output.*integer, got 2.5"),
    ({"max_output": 2**70}, ValueError, "max_output.*64 bits"),
]


def assert_both_refuse(plain, batched, changes, *expectation):
    assert_refuses(batched, ARGUMENTS, changes, *expectation)
    if "idxs" not in changes:
        assert_refuses(
            plain, {key: ARGUMENTS[key] for key in ARGUMENTS if key != "idxs"}, changes, *expectation
        )


@each_refusal(BAD_VALUES + BAD_TYPES)
def test_bad_input(changes, error, message):
    assert_both_refuse(nms, batched_nms, changes, error, message)


@each_refusal(BAD_VALUES)
def test_bad_input_to_the_registered_ops(changes, error, message):
    assert_both_refuse(torch.ops.roiops.nms, torch.ops.roiops.batched_nms, changes, error, message)


@natively
def test_too_many_boxes(each_device):
    zero = torch.zeros((), device=each_device)
    with pytest.raises(ValueError, match=r"number of boxes.*at most"):
        nms(zero.expand(2**31, 4), zero.expand(2**31), 0.5)


@on("cpu")
@each_dtype(WORKING)
@pytest.mark.parametrize("threshold", [0.0, 0.5, 0.9])
def test_boxes_visited_by_place_give_the_greedy_result(device, dtype, threshold):
    """Above 32,768 boxes the CPU takes another order. Separate tiles must each keep what one does."""
    tile = (random_boxes(1500, field=300, sides=(8, 90)) * 4).round().to(dtype) / 4
    tile[:400] = torch.tensor([0.0, 420, 9, 429]) + torch.arange(400)[:, None] * torch.tensor([1, 0, 1, 0])
    scores = torch.cat(
        [torch.linspace(-1, 1, 400), normal(1100).round(decimals=1)]
    )  # a rising chain, and ties
    shifts = torch.cartesian_prod(torch.arange(6), torch.arange(4)).repeat(1, 2) * 512
    kept = torch.zeros(1500, dtype=torch.bool).index_fill(0, reference.nms(tile, scores, threshold), True)
    order = scores.repeat(24).argsort(descending=True, stable=True)
    found = nms((tile + shifts[:, None]).reshape(-1, 4), scores.repeat(24), threshold)
    assert_same(found, order[kept.repeat(24)[order]])
