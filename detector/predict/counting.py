"""Which of a model's detections count as objects."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from detector.model.rcnn import Detections
from roiops import nms


def reaching(found: Detections, min_scores: Sequence[float]) -> Tensor:
    """A mask of the detections that reach their class's score in `min_scores`."""
    return found["scores"] >= found["scores"].new_tensor(min_scores)[found["labels"] - 1]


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
