"""Fitting what a model reports: a score threshold for each class, and when two classes have one box.

F1 is flat around its peak, and a weak model's peak may lie where it reports far too few or too many objects.
So a threshold maximises F1 less a penalty on the count's error. Scores are handled as logits, and each is
blurred a little, so that a threshold falls in the middle of a gap and hangs on no single detection.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import compress

import numpy as np
import torch
from numpy.typing import NDArray

from detector.data import Sample
from detector.evaluate.voc import Tally, add_image
from detector.model.config import MIN_SHOWN_SCORE, ModelConfig
from detector.model.rcnn import Detections
from detector.predict.counting import reported
from roiops import match_boxes

LOGITS = np.linspace(-7, 7, 281)  # the thresholds that are tried
BLUR = 0.15  # of a score, in logits
COUNT_WEIGHT = 1.5  # a count that is a tenth off costs as much as 0.015 of F1
CLASS_PULL = 3.0  # to move one logit from the common threshold, a class must gain this much F1 times examples
COMMON_PULL = 0.02  # likewise from 0.5 for the common threshold, which only a handful of examples feel

CROSS_CLASS_IOUS = (0.5, 0.6, 0.7, 0.8, 0.9)
BOX_ERROR = 0.1  # two detections may overlap by this much more than their objects do
STRAY_SHARE = 0.05  # of a class's boxes, and one more, that may be double labels made by mistake

Array = NDArray[np.float64]


def fit_cross_class_nms(samples: Sequence[Sample]) -> float | None:
    """The lowest IoU that labels of two classes do not reach, strays apart. None if they share boxes."""
    objects: Counter[str] = Counter()
    overlapping: Counter[tuple[float, str]] = Counter()
    for sample in samples:
        boxes, names = (
            torch.from_numpy(sample.boxes[~sample.ignored]),
            np.array(sample.names)[~sample.ignored],
        )
        objects.update(names.tolist())
        for name in set(names.tolist()) if len(set(names)) > 1 else ():
            ours, others = boxes[names == name], boxes[names != name]
            for iou in CROSS_CLASS_IOUS:
                matches = match_boxes(ours, others, iou - BOX_ERROR, iou - BOX_ERROR)
                if not (count := int((matches >= 0).sum())):
                    break
                overlapping[iou, name] += count
    reached = {iou for (iou, name), count in overlapping.items() if count > 1 + STRAY_SHARE * objects[name]}
    return next((iou for iou in CROSS_CLASS_IOUS if iou not in reached), None)


def fit_thresholds(
    detections: Sequence[Detections], samples: Sequence[Sample], config: ModelConfig
) -> tuple[float, ...]:
    """A threshold for each of the model's classes, from its `detections` in each of the `samples`."""
    classes, iou = config.classes, config.cross_class_nms
    images = Counter(name for sample in samples for name in set(compress(sample.names, ~sample.ignored)))
    thresholds = floor = (config.score_threshold,) * len(classes)
    # A box whose best class misses its threshold may go to its second class. The second round counts those.
    for _ in range(1 if iou is None else 2):
        tallies: dict[str, Tally] = defaultdict(Tally)
        for found, sample in zip(detections, samples, strict=True):
            rows = reported(found, floor, iou) | reported(found, thresholds, iou)
            add_image(tallies, {key: value[rows] for key, value in found.items()}, classes, sample)
        logits = best_logits([tallies[name] for name in classes], [images[name] for name in classes])
        thresholds = tuple(max(round(float(1 / (1 + np.exp(-x))), 3), config.score_threshold) for x in logits)
    return thresholds


def best_logits(tallies: Sequence[Tally], images: Sequence[int]) -> Array:
    """The logit of each class's threshold, from its judged detections and the images that hold the class."""
    right, kept = (np.stack([_reaching(tally, least) for tally in tallies]) for least in (1, 0))
    objects = np.array([tally.positives for tally in tallies])
    if not right.any():
        return np.full(len(tallies), np.log(MIN_SHOWN_SCORE / (1 - MIN_SHOWN_SCORE)))
    examples = np.sqrt(objects * images)  # the objects of one image tend to succeed or fail together

    def best_for_all(right: Array, kept: Array) -> int:
        quality = _quality(right.sum(0), kept.sum(0), objects.sum())
        return int(np.argmax(examples.sum() * quality - COMMON_PULL * LOGITS**2))

    common = best_for_all(right, kept)
    gains = examples[:, None] * _quality(right, kept, objects[:, None])
    offsets = np.argmax(gains - CLASS_PULL * (LOGITS - LOGITS[common]) ** 2, axis=1) - common
    # The classes' moves need not cancel, so all are shifted together until the total is right again.
    shifted = (np.arange(len(LOGITS)) + offsets[:, None]).clip(0, len(LOGITS) - 1)
    shift = best_for_all(np.take_along_axis(right, shifted, 1), np.take_along_axis(kept, shifted, 1))
    return LOGITS[shifted[:, shift]]


def _reaching(tally: Tally, least_mark: int) -> Array:
    """How many of the detections with this mark or a better one reach each of `LOGITS`, once blurred."""
    scores = np.array(tally.scores, float)[np.array(tally.marks) >= least_mark].clip(1e-6, 1 - 1e-6)
    logits, counts = np.unique(np.log(scores / (1 - scores)).round(2), return_counts=True)
    return np.asarray(1 / (1 + np.exp((LOGITS[:, None] - logits) / BLUR)) @ counts)


def _quality(right: Array, kept: Array, objects: Array) -> Array:
    """F1, less the penalty on the count's error. Both are relative to the mean of the two counts."""
    mean = np.maximum((kept + objects) / 2, 1e-9)
    return np.asarray(right / mean - COUNT_WEIGHT * ((kept - objects) / mean) ** 2)
