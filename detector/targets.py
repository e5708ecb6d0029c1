"""What each stage is asked to predict: its boxes are matched with the truth, then sampled."""

from typing import NamedTuple

from torch import Tensor

from detector.matching import label_matches, match_boxes
from detector.sampling import sample_labels

Target = dict[str, Tensor]  # boxes [M, 4], labels [M] and, optionally, ignored [M]


class Examples(NamedTuple):
    """The anchors or RoIs of one image that enter a loss."""

    chosen: Tensor  # [N], indices into the candidates
    labels: Tensor  # [N], 0 for background
    truth: Tensor  # [P, 4], the true box of each foreground example, in order


def anchor_examples(anchors: Tensor, target: Target, low: float, high: float, count: int) -> Examples:
    """Sample anchors, at most half of them objects. Every true box gets its best anchor."""
    return _sample(match_boxes(anchors, target["boxes"], low, high, keep_best=True), target, count, 0.5)


def roi_examples(rois: Tensor, target: Target, iou: float, count: int) -> Examples:
    """Sample RoIs, at most a quarter of them objects."""
    return _sample(match_boxes(rois, target["boxes"], iou, iou), target, count, 0.25)


def _sample(matches: Tensor, target: Target, count: int, foreground_share: float) -> Examples:
    labels = label_matches(matches, target)
    index = sample_labels(labels, count, foreground_share)
    labels = labels[index]
    return Examples(index, labels, target["boxes"][matches[index][labels > 0]])
