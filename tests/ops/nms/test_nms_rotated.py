from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from roiops import batched_nms_rotated, box_iou_rotated, nms, nms_rotated, reference
from tests.ops.helpers import (
    FLOATS,
    WORKING,
    assert_refuses,
    assert_same,
    each_dtype,
    each_refusal,
    natively,
    normal,
    on,
    special_scores,
    spoiled,
    threads,
    whole_numbers,
)
from tests.ops.rotated_boxes import jittered, random_rotated, shifted, uniform


def greedy(boxes, scores, threshold):
    """By the whole matrix of IoUs, which other tests hold to shapely's."""
    order = scores.argsort(descending=True, stable=True)
    too_close = (box_iou_rotated(boxes[order], boxes[order]) > threshold).numpy()
    kept, dropped = [], too_close[0] & False
    for rank, row in enumerate(too_close):
        if not dropped[rank]:
            kept.append(rank)
            dropped |= row
    return order[kept]


def clustered(objects, copies=6):
    return jittered(objects.repeat(copies, 1))


def _scaled(boxes, *factors):
    return boxes * torch.stack(torch.broadcast_tensors(*(torch.as_tensor(f).double() for f in factors)), -1)


def _at_the_threshold(count):
    """Pairs whose IoU is 0.5 but for rounding, and whose cores therefore just touch."""
    boxes = _scaled(random_rotated(count // 2, 3000, (5, 9)), 1, 1, 10 ** (1 + uniform(count // 2)), 1, 1)
    return torch.cat([boxes, shifted(boxes[::2], 1 / 3, 0), shifted(boxes[1::2], 0, 1 / 3)])


SCENES = {
    "clusters": lambda: clustered(random_rotated(120, 300)),
    "one heap": lambda: random_rotated(720, 5),
    "on a grid": lambda: _scaled(
        _scaled(random_rotated(720, 20, (1, 6)), 1, 1, 1, 1, 1 / 45).round(), 1, 1, 1, 1, 45
    ),
    "thin": lambda: clustered(_scaled(random_rotated(120, 900, (1, 2)), 1, 1, 1000, 1, 1)),
    "thin, parallel": lambda: clustered(
        _scaled(random_rotated(120, 200, (1, 2)), 1, 1, 1, 500, 0) + torch.tensor([0, 0, 0, 0, 45])
    ),
    "thin, about 0 degrees": lambda: clustered(_scaled(random_rotated(120, 200, (1, 2)), 1, 1, 40, 1, 0.01)),
    "every shape": lambda: clustered(
        _scaled(random_rotated(120, 500, (3, 9)), 1, 1, *(30 ** uniform(2, 120, seed=1)), 1)
    ),
    "at the limit of thinness": lambda: clustered(_scaled(random_rotated(120, 99, (2, 3)), 1, 1, 12, 1, 1)),
    "every scale": lambda: _scaled(clustered(random_rotated(120)), *[1e33 ** uniform(120).repeat(6)] * 4, 1),
    "far away": lambda: clustered(random_rotated(120, 300)) + torch.tensor([1e7, -1e7, 0, 0, 1e6]),
    "spoiled": lambda: spoiled(clustered(random_rotated(120, 300))),
    "at the threshold": lambda: _at_the_threshold(720),
}
THRESHOLDS = [0, 0.01, 0.3, 0.5, 0.8]
# Few enough to test every pair, and enough to search for neighbours.
CHOICES = [torch.arange(720).view(6, 120)[:, :8].flatten(), torch.arange(720)]


@cache
def problems(name, dtype):
    boxes, scores = SCENES[name]().to(dtype), normal(720)
    return [(boxes[some], scores[some], threshold) for some in CHOICES for threshold in THRESHOLDS]


@pytest.fixture(scope="module")
def expected():
    """Worked out before any back end is chosen, so that all must give the same indices."""
    return {
        (name, dtype): [greedy(*each) for each in problems(name, dtype)]
        for name in SCENES
        for dtype in WORKING
    }


@each_dtype(WORKING)
@pytest.mark.parametrize("name", SCENES)
def test_every_back_end_keeps_what_the_matrix_of_ious_says(expected, backend, name, dtype):
    cases = list(zip(problems(name, dtype), expected[name, dtype], strict=True))
    for (boxes, scores, threshold), kept in cases[3::5] if backend.kind == "emulated" else cases:
        assert_same(nms_rotated(boxes.to(backend.device), scores.to(backend.device), threshold), kept)
    assert 1 < len(cases[8][1]) < 720


@each_dtype(WORKING)
def test_a_box_is_dropped_only_above_the_threshold(device, dtype):
    def kept(boxes, threshold):
        boxes = torch.tensor(boxes, dtype=dtype, device=device)
        return nms_rotated(boxes, boxes.new_tensor([2, 1]), threshold).tolist()

    for angle in (0, 17, 90):
        assert kept([[0, 0, 4, 4, angle], [0, 0, 4, 2, angle]], 0.5) == [0, 1]
        assert kept([[0, 0, 4, 4, angle], [0, 0, 4, 2, angle]], 0.49999) == [0]
    assert kept([[0, 0, 100, 100, 17], [0, 0, 10, 10, 17]], 0.5) == [0, 1]
    assert kept([[0, 0, 100, 100, 17], [0, 0, 10, 10, 17]], 0) == [0]
    assert kept([[0, 0, 4, 2, 90], [2, 0, 4, 2, 90]], 0) == [0, 1]
    assert kept([[9, 9, 4, 2, 17], [9, 9, 2, 4, 107]], 0.99999) == [0]
    assert kept([[9, 9, 4, 2, 17], [9, 9, 4, 2, 17]], 1) == [0, 1]


@given(st.integers(0, 24), st.floats(0, 1), st.none() | st.integers(0, 12), st.integers(0, 999))
def test_ties_classes_and_limits_are_the_references(each_device, count, threshold, max_output, seed):
    boxes, scores = spoiled(random_rotated(count, 30, seed=seed), seed), special_scores(count, seed=seed)
    idxs = whole_numbers(count, reach=1, seed=seed, dtype=torch.int64) << 40
    found = batched_nms_rotated(*(x.to(each_device) for x in (boxes, scores, idxs)), threshold, max_output)
    assert_same(found, reference.batched_nms_rotated(boxes, scores, idxs, threshold, max_output))


@each_dtype([*FLOATS, torch.int32])
def test_narrow_and_whole_numbers_are_read_exactly(each_device, dtype):
    boxes, scores = random_rotated(60, 500, (200, 400)).to(dtype), (99 * normal(60)).to(dtype)
    found = nms_rotated(boxes.to(each_device), scores.to(each_device), 0.3)
    assert_same(found, greedy(boxes.double(), scores.double(), 0.3))


@natively
@pytest.mark.parametrize("max_output", [None, 50])
def test_classes_are_separate_problems_on_any_number_of_threads(each_device, max_output):
    boxes, scores = clustered(random_rotated(500, 400)).float(), normal(3000)
    idxs = (2 * normal(3000, seed=1)).abs().long()  # classes of very different sizes
    members = [(idxs == each).nonzero()[:, 0] for each in idxs.unique()]
    kept = torch.cat([some[greedy(boxes[some], scores[some], 0.3)] for some in members])
    for count in (1, 3):
        with threads(count):
            found = batched_nms_rotated(*(x.to(each_device) for x in (boxes, scores, idxs)), 0.3, max_output)
        assert_same(found, kept[scores[kept].argsort(descending=True)][:max_output])


@natively
@pytest.mark.parametrize("name", ["clusters", "thin"])
def test_a_large_scene_is_the_sum_of_its_tiles(each_device, name):
    boxes, scores, tiles = (
        (SCENES[name]() * 64).round() / 64,
        normal(720).argsort().double(),
        torch.arange(60),
    )
    shifts = 4096 * torch.stack([tiles % 8, tiles // 8, *[0 * tiles] * 3], dim=1)
    scene = (boxes + shifts[:, None]).flatten(0, 1).float(), (scores - tiles[:, None] / 64).flatten()
    kept = greedy(boxes.float(), scores, 0.4)
    assert_same(
        nms_rotated(*(x.to(each_device) for x in scene), 0.4), (kept[:, None] + 720 * tiles).flatten()
    )


@on("cpu", "cuda")
def test_at_right_angles_it_is_upright_nms(device):
    halves = whole_numbers(2000, 2, reach=4).abs() + 1
    centres, quarters = whole_numbers(2000, 2, reach=40, seed=1), whole_numbers(2000, 1, reach=9, seed=2)
    boxes = torch.cat([centres, 2 * torch.where(quarters % 2 == 0, halves, halves.flip(1)), 90 * quarters], 1)
    upright, scores = torch.cat([centres - halves, centres + halves], 1).to(device), normal(2000).to(device)
    for threshold in (0, 0.25, 0.5):
        assert_same(nms_rotated(boxes.to(device), scores, threshold), nms(upright, scores, threshold))


def test_no_boxes(each_device):
    for boxes in (torch.empty(0, 5, device=each_device), torch.tensor([], device=each_device)):
        assert_same(nms_rotated(boxes, boxes.new_empty(0), 0.5), torch.empty(0, dtype=torch.int64))


@each_refusal(
    [
        (
            {"boxes": torch.ones(2, 4)},
            ValueError,
            r"boxes must be \[N, 5\] as \(cx, cy, w, h, angle\), got \[2, 4\]",
        ),
        ({"scores": torch.ones(3)}, ValueError, r"scores must be \[2\]"),
        ({"idxs": torch.ones(2, 1)}, ValueError, r"idxs must be \[2\]"),
        ({"iou_threshold": -0.1}, ValueError, "iou_threshold must be 0 or more"),
        ({"max_output": -1}, ValueError, "max_output must be 0 or more"),
    ]
)
def test_bad_arguments_are_named(changes, error, message):
    arguments = {"boxes": torch.ones(2, 5), "scores": torch.ones(2), "idxs": torch.ones(2)}
    arguments |= {"iou_threshold": 0.5, "max_output": None}
    assert_refuses(batched_nms_rotated, arguments, changes, error, message)
