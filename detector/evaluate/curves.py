"""Precision against recall, and what is read from it: VOC's AP, and the figures at a score threshold."""

import math
from dataclasses import dataclass

import torch

from detector.model.config import MIN_SHOWN_SCORE
from detector.model.rcnn import Detections


@dataclass(frozen=True)
class Point:
    """The figures of the detections that score `threshold` or more. With none, all three are 0."""

    threshold: float
    precision: float
    recall: float
    f1: float


@dataclass(frozen=True)
class Counts:
    """The figures of the detections that are reported. `count_error` is -0.1 if they are a tenth too few."""

    labelled: int
    reported: int
    precision: float
    recall: float | None  # these two are None if no object is labelled
    count_error: float | None
    f1: float


class Curve:
    """The `precision` and `recall` after each matched detection, by falling score, on so many `objects`."""

    def __init__(self, found: Detections, objects: int) -> None:
        scored = found["right"] | found["wrong"]
        self.scores, order = found["scores"][scored].sort(descending=True, stable=True)
        self.right, self.objects = found["right"][scored][order].double().cumsum(0), objects
        self.precision, self.recall = self.right / torch.arange(1, len(order) + 1), self.right / objects

    def all_point(self) -> float:
        """The area under the curve, each precision being raised to the best at any higher recall."""
        envelope = self.precision.flip(0).cummax(0).values.flip(0)
        return float((envelope * self.recall.diff(prepend=self.recall.new_zeros(1))).sum())

    def eleven_point(self) -> float:
        """VOC 2007's AP: the mean of the best precision at recalls of at least 0, 0.1, ..., 1."""
        reached = [self.precision[self.recall >= tenths / 10] for tenths in range(11)]
        return sum(float(precision.max()) for precision in reached if len(precision)) / 11

    def counts(self, threshold: float = -math.inf) -> Counts:
        """The figures of the detections that reach `threshold`."""
        kept, objects = int((self.scores >= threshold).sum()), self.objects
        right = int(self.right[kept - 1]) if kept else 0
        recall, error = (right / objects, kept / objects - 1) if objects else (None, None)
        return Counts(objects, kept, right / max(kept, 1), recall, error, 2 * right / max(kept + objects, 1))

    def at(self, threshold: float) -> Point:
        """The same, as a point of the curve."""
        counts = self.counts(threshold)
        return Point(threshold, counts.precision, counts.recall or 0.0, counts.f1)

    def best(self) -> Point:
        """The highest threshold with the highest F1, or `detect`'s default if no detection is right."""
        if not self.right.any():
            return self.at(MIN_SHOWN_SCORE)
        below = torch.cat([self.scores[1:], torch.tensor([-math.inf])])
        f1 = self.right / (torch.arange(1, len(below) + 1) + self.objects)
        last = f1.masked_fill(below == self.scores, 0).argmax()  # no threshold separates equal scores
        # A short decimal, so that the printed threshold keeps exactly these detections.
        score = float(self.scores[last])
        rounded = (math.floor(score * 10**digits) / 10**digits for digits in range(3, 10))
        return self.at(next((value for value in rounded if value > below[last]), score))
