"""Which of a model's detections are kept, and which count as objects."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from detector.model.config import MIN_SHOWN_SCORE, ModelConfig
from detector.model.rcnn import Detections
from detector.notes import say
from roiops import batched_nms, nms

AP_SCORE = 0.01  # a score as low as this asks for every detection, as AP needs, and not for counts


def chosen(found: Detections, rows: Tensor) -> Detections:
    """The detections that a mask or a list of indices selects."""
    return {key: value[rows] for key, value in found.items()}


def concatenated(parts: Sequence[Detections]) -> Detections:
    """The detections of all parts, in order."""
    return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}


def merged(parts: Sequence[Detections], iou_threshold: float) -> Detections:
    """The detections of all parts after non-maximum suppression, best first."""
    found = concatenated(parts)
    return chosen(found, batched_nms(found["boxes"], found["scores"], found["labels"], iou_threshold))


def with_min_score(config: ModelConfig, min_score: float | None) -> tuple[ModelConfig, Sequence[float]]:
    """The settings, and the score from which each class counts, under the option `--min-score`.

    The model's own thresholds stay in the settings, so that it chooses scales and searches crowds as before.
    """
    if min_score is None:
        return config, config.min_scores
    if min_score <= AP_SCORE and config.cross_class_nms is not None:
        say(f"--min-score {min_score:g} keeps all classes on one box, as AP needs: not for counting")
        config = replace(config, cross_class_nms=None)
    config = replace(config, score_threshold=min(config.score_threshold, min_score))
    return config, [min_score] * len(config.classes)


def confident_scores(config: ModelConfig) -> list[float]:
    """The score from which a detection of each class is confident: its threshold, or 0.5 if that is less."""
    return [min(score, MIN_SHOWN_SCORE) for score in config.min_scores]


def reaching(found: Detections, min_scores: Sequence[float]) -> Tensor:
    """A mask of the detections that reach their class's score in `min_scores`."""
    return found["scores"] >= found["scores"].new_tensor(min_scores)[found["labels"] - 1]


def within_limit(found: Detections, config: ModelConfig, min_scores: Sequence[float]) -> Detections:
    """Apply `max_detections` to detections that are neither confident nor reach `min_scores`."""
    confident = reaching(found, confident_scores(config))
    limit = torch.where(confident.sum() < config.max_detections, config.max_detections, 2 * confident.sum())
    return chosen(found, (torch.arange(confident.shape[0]) < limit) | confident | reaching(found, min_scores))


def reported(found: Detections, min_scores: Sequence[float], cross_class_nms: float | None) -> Tensor:
    """A mask of the detections that count: they reach their class's score, and no better one has their box.

    Two detections have one box if their IoU is `cross_class_nms` or more. The model has already suppressed
    such pairs within a class, so this is NMS without regard to class. None leaves that step out.
    """
    mask = reaching(found, min_scores)
    if cross_class_nms is None:
        return mask
    rows = mask.nonzero()[:, 0]
    just_below = float(np.nextafter(np.float32(cross_class_nms), np.float32(0)))
    kept = rows[nms(found["boxes"][rows], found["scores"][rows], just_below)]
    return torch.zeros_like(found["labels"]).scatter(0, kept, torch.ones_like(kept)) > 0
