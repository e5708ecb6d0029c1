from pathlib import Path

import numpy as np
import pytest
import torch

from detector.data import Sample
from detector.evaluate.curves import Curve
from detector.evaluate.matching import matched
from detector.predict.counting import concatenated

A, B, C, FAR = [0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10], [90, 90, 99, 99]
WIDE = [0, 0, 60, 10]


def image(truth, found, ignored=(), crowd=()):
    """`found` holds (box, score) pairs."""
    flags = (np.array([box in group for box in truth], bool) for group in ([*ignored, *crowd], crowd))
    sample = Sample(Path("x"), (99, 99), np.float32(truth).reshape(-1, 4), ("a",) * len(truth), *flags)
    detections = {
        "boxes": torch.tensor([box for box, _ in found]).float().reshape(-1, 4),
        "labels": torch.ones(len(found), dtype=torch.int64),
        "scores": torch.tensor([score for _, score in found]),
    }
    return detections, sample


def curve(images):
    objects = sum(int((~sample.ignored).sum()) for _, sample in images)
    return Curve(concatenated([matched(*each, "a") for each in images]), objects)


CASES = {
    "perfect": ([image([A, B], [(A, 0.9), (B, 0.8)])], 1),
    "nothing found": ([image([A], [])], 0),
    "half found": ([image([A, B], [(A, 0.9)])], 1 / 2),
    # Right, wrong, wrong, right, right: precisions 1, 2/4 and 3/5, the second raised to 3/5.
    "envelope": ([image([A, B, C], [(C, 0.5), (A, 0.9), (FAR, 0.8), (FAR, 0.7), (B, 0.6)])], 11 / 15),
    "a repeat is wrong": ([image([A, B], [(A, 0.9), (A, 0.8), (B, 0.7)])], 5 / 6),
    "ranked across images": ([image([A], [(A, 0.5)]), image([], [(A, 0.9)])], 1 / 2),
    "IoU of a half counts": ([image([A], [([0, 0, 10, 5], 0.9)])], 1),
    "IoU below a half does not": ([image([A], [([0, 0, 10, 4.9], 0.9)])], 0),
    "no second choice": ([image([A, [0, 0, 10, 8]], [(A, 0.9), (A, 0.8)])], 1 / 2),
    "difficult, found twice": ([image([A, B], [(B, 0.9), (B, 0.8), (A, 0.7)], ignored=[B])], 1),
    "difficult, missed": ([image([A, B], [(A, 0.7)], ignored=[B])], 1),
    "within a crowd": ([image([A, WIDE], [(B, 0.9), (C, 0.8), (A, 0.7)], crowd=[WIDE])], 1),
    "outside a crowd": ([image([A, WIDE], [(FAR, 0.9), (A, 0.7)], crowd=[WIDE])], 1 / 2),
    "an object in a crowd": ([image([[0, 0, 40, 10], WIDE], [(WIDE, 0.9)], crowd=[WIDE])], 1),
}


@pytest.mark.parametrize("name", CASES)
def test_worked_examples(name):
    images, expected = CASES[name]
    assert curve(images).all_point() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("perfect", 1), ("nothing found", 0), ("half found", 6 / 11), ("envelope", 8.2 / 11)],
)
def test_eleven_points(name, expected):
    assert curve(CASES[name][0]).eleven_point() == pytest.approx(expected)


def test_a_recall_of_exactly_three_tenths_reaches_that_point():
    truth = [[20 * i, 0, 20 * i + 10, 10] for i in range(10)]
    assert curve([image(truth, [(box, 0.9) for box in truth[:3]])]).eleven_point() == pytest.approx(4 / 11)
