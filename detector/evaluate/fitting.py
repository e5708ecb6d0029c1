"""Fitting what a model reports: a score threshold for each class, and when two classes have one box.

F1 is flat around its peak, and a weak model's peak may lie where it reports far too few or too many objects.
So a threshold maximises F1 less a penalty on the count's error. Thresholds are handled as logits, and F1
is smoothed over them, so that one falls in the middle of a gap and hangs on no single detection.
"""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from detector.data import Sample
from detector.evaluate.matching import matched, object_counts
from detector.model.config import MIN_SHOWN_SCORE, ModelConfig
from detector.model.rcnn import Detections
from detector.predict.counting import concatenated, reported
from roiops import match_boxes

LOGITS = np.linspace(-7, 9, 321)  # the thresholds that are tried
SHIFTS = np.linspace(-1.5, 1.5, 61)  # and then the shifts of all classes together
BLUR = 0.25  # the width over which F1 is smoothed
COUNT_WEIGHT = 1.5  # a count that is a tenth off costs as much as 0.015 of F1
# What a threshold must gain, in F1 times examples, to move one logit. The cost grows with the move's square.
COMMON_PULL = 0.02  # for the common threshold, from 0.5; only a handful of examples feel this
CLASS_PULL = 4.0  # for a class, from the common threshold; up to 25 times as much if the classes are alike
SHIFT_PULL = 0.1  # for the last shift

CROSS_CLASS_IOUS = (0.5, 0.6, 0.7, 0.8, 0.9)
BOX_ERROR = 0.1  # two detections may overlap by this much more than their objects do
OUTLIER_SHARE = 0.05  # of a class's boxes, and one more, that may be double labels made by mistake

Array = NDArray[np.float64]


def fit_cross_class_nms(samples: Sequence[Sample]) -> float | None:
    """The lowest IoU that labels of two classes do not reach, outliers apart. None if they share boxes."""
    objects: Counter[str] = Counter()
    overlapping: Counter[tuple[float, str]] = Counter()
    for sample in samples:
        boxes = torch.from_numpy(sample.boxes[~sample.ignored])
        names = np.array(sample.names)[~sample.ignored]
        objects.update(names.tolist())
        for name in set(names.tolist()) if len(set(names)) > 1 else ():
            ours, others = boxes[names == name], boxes[names != name]
            for iou in CROSS_CLASS_IOUS:
                matches = match_boxes(ours, others, iou - BOX_ERROR, iou - BOX_ERROR)
                if not (count := int((matches >= 0).sum())):
                    break
                overlapping[iou, name] += count
    reached = {iou for (iou, name), count in overlapping.items() if count > 1 + OUTLIER_SHARE * objects[name]}
    return next((iou for iou in CROSS_CLASS_IOUS if iou not in reached), None)


def fit_thresholds(
    detections: Sequence[Detections], samples: Sequence[Sample], config: ModelConfig
) -> tuple[float, ...]:
    """A threshold for each of the model's classes, from its `detections` in each of the `samples`."""
    classes, floor = config.classes, config.score_threshold
    detections = [matched(*each, classes) for each in zip(detections, samples, strict=True)]
    every = concatenated(detections)
    scores, labels, right, wrong = (every[key].numpy() for key in ("scores", "labels", "right", "wrong"))
    if not right.any():
        return (MIN_SHOWN_SCORE,) * len(classes)
    labelled = np.array([[counts[name] for name in classes] for counts in map(object_counts, samples)])
    objects = labelled.sum(axis=0)
    # The objects of one image tend to succeed or fail together, so they count for less than their number.
    examples = np.sqrt(objects * (labelled > 0).sum(axis=0))

    def as_scores(logits: Array) -> list[float]:
        return [max(round(1 / (1 + math.exp(-logit)), 4), floor) for logit in logits]

    def counted(logits: Array, label: int | None = None) -> NDArray[np.bool_]:
        """Which of all the detections are reported, or which of one class."""
        least, iou = as_scores(logits), config.cross_class_nms
        masks = [
            reported(found, least, iou if label is None or label in found["labels"] else None)
            for found in detections
        ]
        return torch.cat(masks).numpy() & (right | wrong) & (True if label is None else labels == label)

    def best(rows: NDArray[np.bool_], objects: int, weight: float, centre: float) -> float:
        """One threshold for these detections."""
        curves = [
            len(part) - np.sort(part).searchsorted(as_scores(LOGITS))
            for part in (scores[rows & right], scores[rows])
        ]
        return _best(LOGITS, np.array(curves), objects, weight, centre)

    # With one threshold for all, NMS across classes keeps the same boxes wherever it lies.
    lowest, total = np.full(len(classes), LOGITS[0]), objects.sum()
    common = np.full(len(classes), best(counted(lowest), total, examples.sum() / COMMON_PULL, centre=0))

    images = np.repeat(np.arange(len(samples)), [len(found["labels"]) for found in detections])
    errors = -labelled
    np.add.at(errors, (images, labels - 1), counted(common))
    weights, own = examples * _heterogeneity(errors) / CLASS_PULL, common.copy()
    for i in np.flatnonzero(objects).tolist():
        candidates = counted(np.where(np.arange(len(classes)) == i, lowest, common), i + 1)
        own[i] = best(candidates, objects[i], weights[i], centre=common[i])

    # A box that one class gives up may go to another, so all move together until the total is right again.
    curves = np.array([((rows & right).sum(), rows.sum()) for rows in map(counted, own + SHIFTS[:, None])]).T
    return tuple(as_scores(own + _best(SHIFTS, curves, total, examples.sum() / SHIFT_PULL, centre=0)))


def _heterogeneity(errors: Array) -> float:
    """How much the classes' count errors, `[images, classes]`, differ beyond chance: from 0.04 to 1.

    By chance alone, the square of a class's summed error is about the sum of its images' squares.
    """
    squares = (errors**2).sum(axis=0)
    ratios = errors.sum(axis=0)[squares > 0] ** 2 / squares[squares > 0]
    return float(np.clip(ratios.sum() / max(len(ratios), 1) - 1, 0.2, 1)) ** 2


def _best(logits: Array, curves: Array, objects: int, weight: float, centre: float) -> float:
    """The best of `logits`, given how many detections are right and how many are kept at each.

    The less `weight` the examples have, the nearer it stays to `centre`.
    """
    blur = np.exp(-(((logits[:, None] - logits) / BLUR) ** 2) / 2)
    right, kept = curves @ (blur / blur.sum(axis=0))
    error = 2 * (curves[1] - objects) / (curves[1] + objects)  # not smoothed, which would bias it
    quality = 2 * right / (kept + objects) - COUNT_WEIGHT * error**2
    return float(logits[np.argmax(weight * quality - (logits - centre) ** 2)])
