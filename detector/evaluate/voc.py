"""Average precision by the PASCAL VOC protocol."""

import math
from array import array
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from detector.data import Sample
from roiops import match_boxes

IOU = 0.5


def judge(boxes: Tensor, truth: Tensor, ignored: Tensor, crowd: Tensor) -> tuple[Tensor, dict[int, int]]:
    """Mark one image's detections of one class, given best first: 1 right, 0 wrong, -1 not counted.

    A detection claims the true box that it overlaps most. A second claim on a box is wrong, and a claim
    on an ignored box is not counted. Nor is a wrong detection that lies half or more within a crowd.
    Returns the marks, and the right detection of each true box that has one.
    """
    marks = torch.zeros(len(boxes), dtype=torch.int64)
    objects, difficult = (~crowd).nonzero()[:, 0].tolist(), ignored.tolist()
    finders: dict[int, int] = {}
    for i, match in enumerate(match_boxes(boxes, truth[~crowd], IOU, IOU).tolist()):
        if match >= 0 and (index := objects[match]) not in finders:
            marks[i] = -1 if difficult[index] else 1
            if not difficult[index]:
                finders[index] = i
    if crowd.any():
        starts = torch.maximum(boxes[:, None, :2], truth[crowd, :2])
        ends = torch.minimum(boxes[:, None, 2:], truth[crowd, 2:])
        shares = (ends - starts).clamp(min=0).prod(2) / (boxes[:, None, 2:] - boxes[:, None, :2]).prod(2)
        marks[(marks == 0) & (shares >= IOU).any(dim=1)] = -1
    return marks, finders


@dataclass(frozen=True)
class Curve:
    """Precision and recall after each counted detection, by falling score."""

    precision: Tensor
    recall: Tensor

    def all_point(self) -> float:
        """The area under the curve, each precision being raised to the best at any higher recall."""
        envelope = self.precision.flip(0).cummax(0).values.flip(0)
        return float((envelope * self.recall.diff(prepend=self.recall.new_zeros(1))).sum())

    def eleven_point(self) -> float:
        """VOC 2007's AP: the mean of the best precision at recalls of at least 0, 0.1, ..., 1."""
        reached = [self.precision[self.recall >= tenths / 10] for tenths in range(11)]
        return sum(float(precision.max()) for precision in reached if len(precision)) / 11


class Tally:
    """One class's detections, judged image by image and kept as five bytes each."""

    def __init__(self) -> None:
        self.scores, self.marks, self.positives = array("f"), array("b"), 0

    def add(
        self, boxes: Tensor, scores: Tensor, truth: Tensor, ignored: Tensor, crowd: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Count one image. Returns the marks of `judge`, and the score that finds each true box."""
        scores, order = scores.sort(descending=True, stable=True)
        marks, finders = judge(boxes[order], truth, ignored, crowd)
        self.scores.extend(scores.tolist())
        self.marks.extend(marks.tolist())
        self.positives += int((~ignored).sum())
        found_at = scores.new_full((len(truth),), -math.inf)
        found_at[list(finders)] = scores[list(finders.values())]
        return marks[order.argsort()], found_at

    def curve(self) -> Curve | None:
        """The curve over all images, or None if they hold no such object."""
        if self.positives == 0:
            return None
        right = ranked([self])[1].double()
        return Curve(right / torch.arange(1, len(right) + 1), right / self.positives)


def add_image(
    tallies: Mapping[str, Tally], found: Mapping[str, Tensor], sample: Sample, classes: Sequence[str]
) -> tuple[Tensor, Tensor]:
    """`Tally.add` for every class of an image, by name. Label `i` is `classes[i - 1]`."""
    names = [classes[label - 1] for label in found["labels"].tolist()]
    truth, ignored = torch.from_numpy(sample.boxes), torch.from_numpy(sample.ignored)
    crowd = torch.zeros_like(ignored) if sample.crowd is None else torch.from_numpy(sample.crowd)
    marks, found_at = torch.zeros(len(names), dtype=torch.int64), torch.zeros(len(truth))
    for name in {*names, *sample.names}:
        ours, true = _places(names, name), _places(sample.names, name)
        marks[ours], found_at[true] = tallies[name].add(
            found["boxes"][ours], found["scores"][ours], truth[true], ignored[true], crowd[true]
        )
    return marks, found_at


def _places(names: Sequence[str], name: str) -> Tensor:
    return torch.tensor([i for i, other in enumerate(names) if other == name], dtype=torch.int64)


def ranked(tallies: Collection[Tally]) -> tuple[Tensor, Tensor]:
    """The falling scores of the counted detections, and how many are right down to each."""
    scores = torch.from_numpy(np.concatenate([tally.scores for tally in tallies]))
    marks = torch.from_numpy(np.concatenate([tally.marks for tally in tallies]))
    scores, order = scores[marks >= 0].sort(descending=True, stable=True)
    return scores, marks[marks >= 0][order].cumsum(0)
