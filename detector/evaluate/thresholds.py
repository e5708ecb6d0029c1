"""Precision, recall and F1 of the detections that reach a score."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import torch

from detector.evaluate.voc import Tally, ranked
from detector.model.config import MIN_SHOWN_SCORE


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

    @staticmethod
    def of(tallies: Collection[Tally]) -> "Counts":
        """The figures of all that was tallied."""
        objects = sum(tally.positives for tally in tallies)
        right, wrong = (sum(tally.marks.count(mark) for tally in tallies) for mark in (1, 0))
        kept = right + wrong
        recall, error = (right / objects, kept / objects - 1) if objects else (None, None)
        return Counts(objects, kept, right / max(kept, 1), recall, error, 2 * right / max(kept + objects, 1))


class Sweep:
    """One class, or several counted together, at every threshold."""

    def __init__(self, tallies: Collection[Tally]) -> None:
        self.scores, self.right = ranked(tallies)
        self.objects = sum(tally.positives for tally in tallies)

    def counts(self, threshold: float) -> tuple[int, int]:
        """How many detections are right, and how many there are."""
        kept = int((self.scores >= threshold).sum())
        return int(self.right[kept - 1]) if kept else 0, kept

    def at(self, threshold: float) -> Point:
        """The figures at one threshold. There must be objects."""
        right, kept = self.counts(threshold)
        return Point(threshold, right / max(kept, 1), right / self.objects, 2 * right / (kept + self.objects))

    def best(self) -> Point:
        """The highest threshold with the highest F1, or `detect`'s default if no detection is right."""
        if not self.right.any():
            return self.at(MIN_SHOWN_SCORE)
        below = torch.cat([self.scores[1:], torch.tensor([-math.inf])])
        f1 = self.right.double() / (torch.arange(1, len(below) + 1) + self.objects)
        last = f1.masked_fill(below == self.scores, 0).argmax()  # no threshold parts equal scores
        # A short decimal, so that the printed threshold keeps exactly these detections.
        score = float(self.scores[last])
        rounded = (math.floor(score * 10**digits) / 10**digits for digits in range(3, 10))
        return self.at(next((value for value in rounded if value > below[last]), score))
