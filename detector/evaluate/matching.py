"""Matching one image's detections to its labelled objects, by the PASCAL VOC protocol."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from detector.data import Sample
from detector.model.rcnn import Detections
from detector.predict.counting import chosen
from roiops import match_boxes

IOU = 0.5

# Counts by true class and found class. None is the background, which no class's name can be taken for.
Confusion = Counter[tuple[str | None, str | None]]


def matched(found: Detections, sample: Sample, classes: Sequence[str]) -> Detections:
    """The detections, best first, with the object that each `claims`, and which are `right` or `wrong`.

    A detection claims the object of its class that it overlaps most, and only the first claim is right. One
    that claims an ignored box is neither right nor wrong. Nor is one wrong that lies mostly within a crowd.
    """
    found = chosen(found, found["scores"].argsort(descending=True, stable=True))
    crowd = np.zeros_like(sample.ignored) if sample.crowd is None else sample.crowd
    claims = _nearest(found, sample, lambda label: _of_class(sample, classes[label - 1]) & ~crowd)
    first = torch.zeros(len(claims), dtype=torch.bool)
    first[np.unique(claims.numpy(), return_index=True)[1]] = True
    excused = torch.tensor([*sample.ignored.tolist(), False])[claims]
    right, boxes = first & (claims >= 0) & ~excused, found["boxes"]
    for i in np.flatnonzero(crowd):
        region = torch.from_numpy(sample.boxes[i])
        shared = (boxes[:, 2:].minimum(region[2:]) - boxes[:, :2].maximum(region[:2])).clamp(min=0).prod(1)
        same_class = torch.tensor([name == sample.names[i] for name in classes])[found["labels"] - 1]
        excused |= same_class & (shared / (boxes[:, 2:] - boxes[:, :2]).prod(1) >= IOU)
    return found | {"claims": claims, "right": right, "wrong": ~right & ~excused}


def confusion(found: Detections, sample: Sample, classes: Sequence[str], threshold: float) -> Confusion:
    """Which classes the `matched` detections that reach `threshold` take the objects for.

    An object with no right detection goes to the best wrong one on it, or else to the background.
    """
    found = chosen(found, (found["scores"] >= threshold) & (found["right"] | found["wrong"]))
    others = _nearest(found, sample, lambda label: ~_of_class(sample, classes[label - 1]) & ~sample.ignored)
    missed = set(np.flatnonzero(~sample.ignored).tolist()) - set(found["claims"][found["right"]].tolist())
    cells: Confusion = Counter()
    for label, right, other in torch.stack([found["labels"], found["right"], others], dim=1).tolist():
        true = classes[label - 1] if right else None
        if not right and other in missed:
            true = sample.names[other]
            missed.remove(other)
        cells[true, classes[label - 1]] += 1
    return cells + Counter((sample.names[i], None) for i in missed)


def _nearest(found: Detections, sample: Sample, eligible: Callable[[int], NDArray[np.bool_]]) -> Tensor:
    """The object that each detection overlaps most, of those `eligible` for its label. -1 if below `IOU`."""
    nearest = torch.empty_like(found["labels"])
    for label in found["labels"].unique().tolist():
        rows, objects = found["labels"] == label, np.flatnonzero(eligible(label))
        matches = match_boxes(found["boxes"][rows], torch.from_numpy(sample.boxes[objects]), IOU, IOU)
        nearest[rows] = torch.tensor([*objects.tolist(), -1])[matches]
    return nearest


def _of_class(sample: Sample, name: str) -> NDArray[np.bool_]:
    return np.array([other == name for other in sample.names], bool)


def object_counts(sample: Sample) -> Counter[str]:
    """How many objects of each class there are to find."""
    return Counter(name for name, ignored in zip(sample.names, sample.ignored, strict=True) if not ignored)
