"""One pass of a model over one view, in which no limit cuts a confident detection."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from PIL import Image
from torch import Tensor

from detector.model.config import MIN_SHOWN_SCORE
from detector.model.rcnn import RCNN, Detections, FasterRCNN
from detector.model.transforms import batch_boxes, resize_boxes, size_of
from detector.proposals import searched
from roiops import batched_nms, box_iou

CHUNK = 1000  # further proposals that the head takes at once
MIN_OBJECTNESS = 0.0  # the logit from which an anchor is proposed even beyond the limits
CROWD = 40  # confident objects from which all are: where objects touch, the RPN doubts real ones

Model = TypeVar("Model", bound=RCNN)


def detect_all(model: RCNN, pixels: Tensor, source: Image.Image) -> Detections:
    """The detections in `pixels` `[3, H, W]`, which is `source` at the model's scale.

    The model's usual proposals come first. The head then goes on through those that the limits cut, for as
    long as they hold confident objects that are new.
    """
    config = model.config
    if model.training:
        raise RuntimeError("detection needs a model in eval mode; call .eval() first")
    batch, sizes = model.batch([pixels.to(next(model.parameters()).device)], resize=False)
    features = model.features(batch, sizes)

    def classify(proposals: Tensor) -> Detections:
        unlimited = with_settings(
            model, max_detections=max(len(proposals), 1) * min(len(config.classes), 100)
        )
        return unlimited.detect(features, sizes, *batch_boxes([proposals])).unpadded()[0]

    if isinstance(model, FasterRCNN):
        anchors, logits, deltas = model.rpn(features)
        boxes, count = model.propose(anchors, logits, deltas, sizes)
        found = classify(boxes[0, : int(count)])
        likely = logits.numel() if is_crowd(found) else max(int((logits > MIN_OBJECTNESS).sum()), 1)
        boxes, total = with_settings(model, test_proposals=(likely, likely)).propose(
            anchors, logits, deltas, sizes
        )
        further = boxes[0, int(count) : int(total)]
    else:
        boxes = resize_boxes(searched(source), source.size[::-1], size_of(pixels)).to(batch.device)
        found, further = classify(boxes[: config.test_proposals[1]]), boxes[config.test_proposals[1] :]
        further = further if is_crowd(found) else further[:0]
    for start in range(0, len(further), CHUNK):
        new = unknown(confident(classify(further[start : start + CHUNK])), found, config.detection_nms)
        if not len(new["scores"]):
            break
        found = merged([found, new], config.detection_nms)
    return {key: value.cpu() for key, value in found.items()}


def is_crowd(found: Detections) -> Tensor:
    """Whether so much was found that any proposal beyond the limits may hold more."""
    return (found["scores"] >= MIN_SHOWN_SCORE).sum() >= CROWD


def chosen(found: Detections, rows: Tensor | slice) -> Detections:
    """Some of the detections."""
    return {key: value[rows] for key, value in found.items()}


def confident(found: Detections, min_score: float = MIN_SHOWN_SCORE) -> Detections:
    """The detections that score `min_score` or more."""
    return chosen(found, found["scores"] >= min_score)


def unknown(more: Detections, found: Detections, iou_threshold: float) -> Detections:
    """Those of `more` that repeat no confident detection of `found`."""
    known = confident(found)
    same = box_iou(more["boxes"], known["boxes"]) > iou_threshold
    return chosen(more, (same & (more["labels"][:, None] == known["labels"])).sum(dim=1) == 0)


def merged(parts: Sequence[Detections], iou_threshold: float) -> Detections:
    """The detections of all parts after non-maximum suppression, best first."""
    found = {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
    return chosen(found, batched_nms(found["boxes"], found["scores"], found["labels"], iou_threshold))


def with_settings(model: Model, **settings: Any) -> Model:
    """The same weights under other settings. The model itself may be in use by other threads."""
    twin = copy.copy(model)
    twin.config = replace(model.config, **settings)
    return twin
