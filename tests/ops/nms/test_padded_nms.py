"""`padded_nms`."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from roiops import batched_nms, nms, padded_nms, reference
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
    special_scores,
    spoiled,
    whole_numbers,
)


def unfused(boxes, scores, threshold, most, idxs=None, least=None):
    keep = torch.full((len(boxes), most), -1, device=boxes.device)
    for image, values in enumerate(scores):
        rows = (torch.ones_like(values) if least is None else values > least).nonzero()[:, 0]
        if idxs is None:
            kept = nms(boxes[image, rows], values[rows], threshold, most)
        else:
            kept = batched_nms(boxes[image, rows], values[rows], idxs[image, rows], threshold, most)
        keep[image, : len(kept)] = rows[kept]
    return keep, (keep >= 0).sum(dim=1)


def assert_matches(oracle, device, *arguments):
    arguments = moved(arguments, device)
    found = padded_nms(*arguments)
    assert_same(found, oracle(*arguments))
    return found


def batch(images, count, field=60, seed=0):
    boxes = random_boxes(images * count, field, seed=seed).view(images, count, 4)
    return boxes, normal(images, count, seed=seed), whole_numbers(images, count, reach=1, seed=seed).long()


@pytest.mark.parametrize(
    ("most", "idxs", "least", "expected"),
    [
        (5, None, None, [[0, 2, 3, -1, -1], [3, 1, -1, -1, -1]]),
        (2, None, None, [[0, 2], [3, 1]]),
        (0, None, None, [[], []]),
        (4, [[0, 1, 0, 0], [7, 7, 7, 7]], None, [[0, 1, 2, 3], [3, 1, -1, -1]]),
        (3, None, 2.0, [[0, -1, -1], [3, -1, -1]]),
        (2, None, 4.0, [[-1, -1], [-1, -1]]),
    ],
    ids=["padded", "cut", "none_wanted", "classes", "threshold", "none_above"],
)
def test_literal_cases(each_device, most, idxs, least, expected):
    boxes = torch.tensor([[0.0, 1, 20, 40], [0, 1, 20, 21]])[..., None] * torch.tensor([1, 0, 1, 0])
    boxes, scores = boxes + torch.tensor([0, 0, 10, 10]), torch.tensor([[4.0, 3, 2, 1], [1, 2, 3, 4]])
    keep, counts = padded_nms(
        *moved([boxes, scores, 0.5, most, idxs and torch.tensor(idxs), least], each_device)
    )
    assert keep.dtype == counts.dtype == torch.int64
    assert keep.tolist() == expected
    assert counts.tolist() == [most - row.count(-1) for row in expected]


@each_dtype(WORKING)
@pytest.mark.parametrize(
    ("least", "expected"),
    [
        (None, [5, 4, 2, 3, 6, 1, 0]),
        (-INF, [5, 4, 2, 3, 6]),
        (-0.0, [5, 4]),
        (0.0, [5, 4]),
        (0.1, [5]),  # float32's 0.1 is the larger, so this shows that both sides are rounded
        (INF, []),
    ],
)
def test_only_scores_above_the_threshold_take_part(each_device, dtype, least, expected):
    scores = torch.tensor([[NAN, -INF, -0.0, 0, 0.1, INF, -1]], dtype=dtype)
    keep, counts = padded_nms(*moved([in_a_row(7, 20)[None], scores], each_device), 0.5, 7, None, least)
    assert keep[0].tolist() == expected + [-1] * (7 - len(expected))
    assert counts.tolist() == [len(expected)]


def test_large_integer_scores_do_not_tie(each_device):
    scores = torch.tensor([[2**60, 2**60 + 1, 5, 6]])
    keep, _ = padded_nms(*moved([in_a_row(4, 20)[None], scores], each_device), 0.5, 4, None, 5)
    assert keep.tolist() == [[1, 0, 3, -1]]


@pytest.mark.parametrize("shape", [(0, 5), (2, 0), (0, 0)], ids=str)
def test_empty_input(each_device, shape):
    keep, counts = padded_nms(*moved(batch(*shape)[:2], each_device), 0.5, 3)
    assert_same((keep, counts), (torch.full((shape[0], 3), -1), torch.zeros(shape[0], dtype=torch.int64)))


@settings(max_examples=15)
@given(
    seed=st.integers(0, 999),
    images=st.integers(1, 3),
    count=st.integers(1, 70),
    threshold=st.sampled_from([0, 0.3, 0.7, 1]),
    most=st.sampled_from([1, 7, 33, 80]),
    classes=st.booleans(),
    least=st.sampled_from([None, -INF, 0, 1]),
)
def test_odd_values_match_the_reference(each_device, seed, images, count, threshold, most, classes, least):
    boxes, _, idxs = batch(images, count, 30, seed)
    boxes, scores = spoiled(boxes.round(), seed), special_scores(images, count, seed=seed)
    arguments = (boxes, scores, threshold, most, idxs if classes else None, least)
    assert_matches(reference.padded_nms, each_device, *arguments)


@each_dtype(WORKING)
def test_equals_the_unfused_ops(device, dtype):
    boxes, scores, idxs = batch(3, 150)
    assert_matches(unfused, device, boxes.to(dtype), scores.to(dtype), 0.4, 160)
    assert_matches(unfused, device, boxes.to(dtype), scores, 0.2, 40, idxs, -0.3)


@each_dtype(FLOATS + INTEGERS)
def test_every_dtype(each_device, dtype):
    boxes, scores, idxs = batch(2, 20, 30)
    boxes, scores, idxs = (x.to(dtype) for x in (boxes, scores.abs() * 9, idxs + 1))
    found = padded_nms(*moved([boxes, scores, 0.2, 15, idxs, 3], each_device))
    assert_same(found, reference.padded_nms(boxes.double(), scores.double(), 0.2, 15, idxs.long(), 3))


def test_images_may_share_their_boxes_and_be_the_last_dimension(each_device):
    boxes, scores, idxs = moved(batch(3, 40), each_device)
    views = (boxes[0].expand(3, -1, -1), scores.T.contiguous().T, idxs[0].expand(3, -1))
    boxes, scores, idxs = (view.contiguous() for view in views)
    assert_same(padded_nms(*views[:2], 0.3, 30, views[2], 0), padded_nms(boxes, scores, 0.3, 30, idxs, 0))


def test_images_finish_in_different_chunks(each_device):
    # In chunks of 1024: one image is full in the first, one has no score above the threshold, one has a
    # single such score in the second, and one goes on to the third.
    boxes = torch.stack([in_a_row(2060, step) for step in (20, 20, 1, 0.25)])
    scores = (torch.tensor([2060, 0, 1025, 2060])[:, None] - torch.arange(2060)).float()
    keep, counts = padded_nms(*moved([boxes, scores, 0.5, 260, None, 0], each_device))
    assert counts.tolist() == [260, 0, 257, 148]
    places = torch.arange(260)
    expected = places * torch.tensor([1, 1, 4, 14])[:, None]
    assert_same(keep, torch.where(places < counts.cpu()[:, None], expected, -1))


def test_several_chunks_equal_the_unfused_ops(each_device):
    boxes, _, idxs = batch(2, 1200, field=200)
    scores = whole_numbers(2, 1200, reach=40)
    _, counts = assert_matches(unfused, each_device, boxes, scores, 0.3, 1300, idxs, -40)
    assert 600 < counts.min() <= counts.max() < 1100


@each_dtype(WORKING)
def test_images_need_different_numbers_of_merges(each_device, dtype):
    # CUDA sorts tiles of 256 and merges 16 runs at a time.
    passing = torch.tensor([0, 1, 256, 257, 4096, 4097])
    ranks = torch.arange(4500) * 1237 % 4500
    scores = ((passing[:, None] - ranks + 2) // 3).to(dtype)  # tied in threes
    boxes = in_a_row(4500, 20).expand(6, -1, -1)
    keep, counts = padded_nms(*moved([boxes, scores, 0.5, 300, None, 0], each_device))
    assert_same(counts, passing.clamp(max=300))
    order = scores.argsort(descending=True, stable=True)[:, :300]
    assert_same(keep, torch.where(torch.arange(300) < passing[:, None], order, -1))


def test_a_batch_that_leaves_each_image_few_blocks(each_device):
    boxes, scores, idxs = batch(20, 1100, field=60)
    keep, _ = padded_nms(*moved([boxes, scores, 0.3, 1100, idxs], each_device))
    for image in (0, 19):
        expected = reference.batched_nms(boxes[image], scores[image], idxs[image], 0.3)
        assert keep[image].tolist() == expected.tolist() + [-1] * (1100 - len(expected))


@natively
def test_more_images_than_a_chunk_has_tasks(each_device):
    boxes, scores, _ = batch(260, 3, field=10)
    assert_matches(reference.padded_nms, each_device, boxes, scores, 0.2, 2)


@on("emulated", fixture="device_backend")
def test_cuda_memory_is_linear_in_the_boxes(device_backend):
    boxes, scores = in_a_row(2048, 20)[None], torch.zeros(1, 2048)
    with allocations() as sizes:
        padded_nms(boxes, scores, 0.5, 1)
    assert 0 < sum(sizes) < 64 * 2048 + 2**18  # a bit for each pair would be 2**19 bytes


ARGUMENTS = {
    "boxes": torch.zeros(2, 5, 4),
    "scores": torch.ones(2, 5),
    "threshold": 0.5,
    "max_output": 3,
    "idxs": torch.ones(2, 5),
    "score_threshold": 0.0,
}
BAD_VALUES = [
    ({"boxes": torch.zeros(5, 4)}, ValueError, r"boxes must be \[B, N, 4\], got \[5, 4\]"),
    ({"boxes": torch.zeros(2, 5, 5)}, ValueError, r"boxes.*got \[2, 5, 5\]"),
    ({"boxes": torch.zeros(2, 5, 4).bool()}, TypeError, "boxes.*got torch.bool"),
    ({"scores": torch.zeros(1, 5)}, ValueError, r"scores must be \[2, 5\].*got \[1, 5\]"),
    ({"scores": torch.zeros(2, 5).to_sparse()}, TypeError, "scores.*dense"),
    ({"scores": torch.zeros(2, 5, device="meta")}, ValueError, "scores.*device.*got meta"),
    ({"idxs": torch.zeros(5)}, ValueError, r"idxs must be \[2, 5\].*got \[5\]"),
    ({"idxs": torch.zeros(2, 5, device="meta")}, ValueError, "idxs.*device.*got meta"),
    ({"threshold": NAN}, ValueError, "iou_threshold.*got nan"),
    ({"max_output": -1}, ValueError, "max_output.*0 or more, got -1"),
    ({"max_output": 2**40}, ValueError, "max_output must be at most"),
    ({"score_threshold": NAN}, ValueError, "score_threshold.*got nan"),
]
BAD_TYPES = [
    ({"boxes": None}, TypeError, "boxes must be a tensor"),
    ({"scores": [1.0]}, TypeError, "scores must be a tensor, got list"),
    ({"idxs": 1}, TypeError, "idxs must be a tensor, got int"),
    ({"max_output": None}, TypeError, "max_output.*integer, got None"),
    ({"score_threshold": "0"}, TypeError, "score_threshold.*number, got '0'"),
]


@each_refusal(BAD_VALUES + BAD_TYPES)
def test_bad_input(changes, error, message):
    assert_refuses(padded_nms, ARGUMENTS, changes, error, message)


@each_refusal(BAD_VALUES)
def test_bad_input_to_the_registered_op(changes, error, message):
    assert_refuses(torch.ops.roiops.padded_nms, ARGUMENTS, changes, error, message)


def test_too_many_boxes():
    with pytest.raises(ValueError, match=r"number of boxes.*at most"):
        padded_nms(torch.zeros(()).expand(1, 2**31, 4), torch.zeros(()).expand(1, 2**31), 0.5, 1)
