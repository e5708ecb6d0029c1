import pytest
import torch

from detector.metrics import class_ap

A, B, C, FAR = [0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10], [90, 90, 99, 99]


def image(truth, found, ignored=()):
    """`found` holds (box, score) pairs of class 1."""
    detections = {
        "boxes": torch.tensor([box for box, _ in found]).float().reshape(-1, 4),
        "scores": torch.tensor([score for _, score in found]),
        "labels": torch.ones(len(found), dtype=torch.int64),
    }
    target = {
        "boxes": torch.tensor(truth).float().reshape(-1, 4),
        "labels": torch.ones(len(truth), dtype=torch.int64),
        "ignored": torch.tensor([box in ignored for box in truth], dtype=torch.bool),
    }
    return detections, target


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
    "only difficult": ([image([A], [(A, 0.7)], ignored=[A])], None),
}


@pytest.mark.parametrize("name", CASES)
def test_worked_examples(name):
    images, expected = CASES[name]
    assert class_ap(*zip(*images, strict=True), label=1) == pytest.approx(expected)


def test_the_right_box_with_the_wrong_class_finds_nothing():
    found, target = image([A], [(A, 0.9)])
    assert class_ap([found | {"labels": torch.tensor([2])}], [target], label=1) == 0
