import math

import pytest
import torch

import roiops
from roiops import reference
from tests import backends
from tests.ops.helpers import (
    FLOATS,
    INF,
    NAN,
    WORKING,
    assert_near,
    assert_refuses,
    assert_same,
    each_dtype,
    each_refusal,
    in_a_row,
    moved,
    natively,
    random_boxes,
    seeded,
    special_scores,
    spoiled,
)

each_method = pytest.mark.parametrize("method", ["linear", "gaussian"])
# Against the first box, the IoUs are 1/2, 1/4 and 0. The second and third have an IoU of 1/2.
NESTED = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 2], [0, 0, 4, 1], [9, 9, 10, 10]])
SCORES = torch.tensor([1, 0.75, 0.5, 0.25])


def run(device, boxes, scores, **options):
    options = {name: moved(value, device) for name, value in options.items()}
    return tuple(part.cpu() for part in roiops.soft_nms(boxes.to(device), scores.to(device), **options))


def assert_as_reference(device, boxes, scores, **options):
    """Only `exp` may differ from torch's, in the last bits."""
    found, expected = run(device, boxes, scores, **options), reference.soft_nms(boxes, scores, **options)
    assert_same(found[0], expected[0])
    if options.get("method") == "gaussian":
        assert_near(found[1], expected[1], rtol=60 * torch.finfo(found[1].dtype).eps, atol=0)
    else:
        assert_same(found[1], expected[1])


def uniform(count, seed=1, dtype=torch.float32):
    return torch.rand(count, generator=seeded(seed), dtype=torch.float64).to(dtype)


@pytest.mark.parametrize(
    ("options", "keep", "scores"),
    [
        ({}, [0, 2, 3, 1], [1, 0.5, 0.25, 0.1875]),
        ({"iou_threshold": 0.5}, [0, 1, 2, 3], [1, 0.75, 0.5, 0.25]),
        ({"iou_threshold": 0.2}, [0, 1, 3, 2], [1, 0.375, 0.25, 0.1875]),
        ({"score_threshold": 0.25}, [0, 2], [1, 0.5]),
        ({"score_threshold": 1.0}, [], []),
        ({"max_output": 3}, [0, 2, 3], [1, 0.5, 0.25]),
        ({"max_output": 0}, [], []),
        ({"idxs": torch.tensor([7, -1, -1, 7])}, [0, 1, 2, 3], [1, 0.75, 0.25, 0.25]),
        (
            {"method": "gaussian", "iou_threshold": 0.9},
            [0, 1, 2, 3],
            [1, 0.75 * math.exp(-0.5), 0.5 * math.exp(-0.625), 0.25],
        ),
    ],
    ids=str,
)
def test_worked_examples(device, options, keep, scores):
    found = run(device, NESTED, SCORES, **options)
    assert_same(found[0], torch.tensor(keep, dtype=torch.int64))
    assert_near(found[1], torch.tensor(scores), rtol=3e-7, atol=0)


@each_method
@pytest.mark.parametrize(
    ("count", "field", "classes", "most", "dtype"),
    [
        (1, 10, 0, None, torch.float32),
        (37, 40, 0, None, torch.float64),
        (150, 100, 60, None, torch.float32),
        (450, 300, 0, None, torch.float32),
        (600, 30, 0, 70, torch.float32),
        (900, 500, 2, 40, torch.float32),
        (450, 400, 2, 100, torch.float64),
    ],
)
def test_random_scenes_match_the_reference(device, method, count, field, classes, most, dtype):
    boxes, scores = random_boxes(count, field, seed=count, dtype=dtype), uniform(count, dtype=dtype)
    idxs = torch.randint(classes, (count,), generator=seeded(2)) << 40 if classes else None
    assert_as_reference(device, boxes, scores, method=method, idxs=idxs, max_output=most, score_threshold=0.3)


@pytest.mark.parametrize("least", [-INF, -1.0, 0.0, 1.0])
def test_ties_and_special_values_match_the_reference(each_device, least):
    boxes = spoiled(random_boxes(130, 30, (4, 12)).round())
    idxs = special_scores(130, seed=3).clamp(0, 1)
    assert_as_reference(each_device, boxes, special_scores(130), idxs=idxs, score_threshold=least)


@each_method
def test_a_negative_score_can_decay_to_above_a_negative_threshold(device, method):
    assert run(device, NESTED[:2], torch.tensor([1, -1.5]), method=method, score_threshold=-1)[
        0
    ].tolist() == [0, 1]
    scores = -uniform(500)
    assert_as_reference(device, random_boxes(500), scores, method=method, score_threshold=-0.3, max_output=70)


def test_decay_passes_down_a_chain(each_device):
    assert_as_reference(each_device, in_a_row(140, 3), torch.linspace(0.5, 1, 140))


@each_dtype(WORKING)
@pytest.mark.parametrize("sigma", [1e-30, 1.3e-3, 9e-3, 0.5, 1e30])
def test_gaussian_decay_is_accurate_down_to_zero(device, dtype, sigma):
    widths = torch.arange(1, 65, dtype=dtype) / 64
    boxes = torch.tensor([0, 0, 1, 1], dtype=dtype).repeat(128, 1)
    boxes[64:, 2] = widths
    scores, idxs = torch.tensor([2, 1], dtype=dtype).repeat_interleave(64), torch.arange(128) % 64
    keep, found = run(device, boxes, scores, method="gaussian", sigma=sigma, score_threshold=-1, idxs=idxs)
    exact, limits = (-(widths * widths) / sigma).double().exp(), torch.finfo(dtype)
    assert_near(
        found[keep.argsort()][64:].double(), exact, rtol=2 * limits.eps, atol=limits.tiny * limits.eps
    )


@each_method
def test_every_back_end_gives_the_same_bits(device, method):
    boxes, scores = random_boxes(200, 150), (uniform(200) * 8).ceil() / 8
    with backends.natively():
        expected = roiops.soft_nms(boxes, scores, method=method)
    assert_same(run(device, boxes, scores, method=method), expected)


@natively
@each_method
def test_boxes_of_very_different_sizes_match_the_reference(each_device, method):
    boxes = torch.cat([random_boxes(600, 900, (s, 4 * s), seed=s) for s in (2, 20, 300)])
    assert_as_reference(
        each_device, boxes, uniform(1800), method=method, iou_threshold=0.0, score_threshold=0.2
    )


@natively
def test_real_proposals_match_the_reference(each_device, proposals):
    assert_as_reference(each_device, proposals["boxes"], proposals["scores"].sigmoid(), max_output=600)


@natively
@each_dtype([*FLOATS, torch.int32])
def test_scores_keep_a_float_dtype_and_are_left_alone(each_device, dtype):
    scores = (SCORES * 16).to(each_device, dtype)
    keep, found = roiops.soft_nms(NESTED.to(each_device, torch.int16), scores)
    assert keep.tolist() == [0, 2, 3, 1]
    assert_same(found, torch.tensor([16, 8, 4, 3], dtype=dtype if dtype in FLOATS else torch.float32))
    assert scores.tolist() == [16, 12, 8, 4]


def test_no_boxes_give_none(each_device):
    assert_same(run(each_device, torch.empty(0, 4), torch.empty(0)), (torch.empty(0).long(), torch.empty(0)))


@each_refusal(
    [
        ({"boxes": torch.ones(4, 5)}, ValueError, "boxes must be"),
        ({"scores": torch.ones(3)}, ValueError, "scores must be"),
        ({"iou_threshold": NAN}, ValueError, "iou_threshold must be 0 or more"),
        ({"method": "naive"}, ValueError, "method must be 'linear' or 'gaussian', got 'naive'"),
        ({"method": 1}, TypeError, "method must be a string"),
        ({"sigma": 0.0}, ValueError, "sigma must be positive"),
        ({"sigma": "wide"}, TypeError, "sigma must be a number"),
        ({"score_threshold": NAN}, ValueError, "score_threshold must be a number"),
        ({"idxs": torch.ones(5)}, ValueError, "idxs must be"),
        ({"max_output": -1}, ValueError, "max_output must be 0 or more"),
    ]
)
def test_bad_input_is_refused(changes, error, message):
    arguments = {"boxes": NESTED, "scores": SCORES, "iou_threshold": 0.3, "method": "gaussian", "sigma": 0.5}
    arguments |= {"score_threshold": 0.0, "idxs": None, "max_output": None}
    assert_refuses(roiops.soft_nms, arguments, changes, error, message)
