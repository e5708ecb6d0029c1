"""What each stage is asked to predict: its boxes are matched with the truth, then sampled."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from detector.model.config import ModelConfig
from roiops import decode_boxes, match_boxes

BACKGROUND, IGNORED = -1, -2  # as match_boxes gives them
JITTER = 0.2  # the largest standard deviation of a displaced box's deltas

Target = dict[str, Tensor]  # boxes [M, 4], labels [M] and, optionally, ignored [M] and mirrored []


class Examples(NamedTuple):
    """The anchors or RoIs of one image that enter a loss."""

    chosen: Tensor  # the anchors' indices [N], or the RoIs [N, 4]
    labels: Tensor  # [N], 0 for background
    truth: Tensor  # [P, 4], the true box of each foreground example, in order


def anchor_examples(anchors: Tensor, target: Target, size: tuple[int, int], config: ModelConfig) -> Examples:
    """Sample the anchors of an image of `size`, at most half of them objects.

    Those that cross the image's edge give no loss, unless `config.edge_anchors`. Every true box gets the best
    of the rest.
    """
    height, width = size
    first, last = anchors.split(2, dim=1)[:: -1 if config.edge_anchors else 1]
    inside = torch.nonzero((first >= 0).all(dim=1) & (last[:, 0] <= width) & (last[:, 1] <= height))[:, 0]
    matches = match_boxes(anchors[inside], target["boxes"], *config.rpn_iou, keep_best=True)
    return _sample(inside, matches, target, config.rpn_samples, 0.5, config.balance_classes)


def roi_examples(proposals: Tensor, target: Target, config: ModelConfig) -> Examples:
    """Sample RoIs from an image's proposals, its true boxes and displaced copies of those."""
    truth = target["boxes"]
    rois = torch.cat([proposals, truth, jittered(truth, config.jittered_boxes)])
    matches = match_boxes(rois, truth, *config.head_iou)
    # The band between the thresholds is the background here, and what lies below it is left out.
    below, between = matches == BACKGROUND, matches == IGNORED
    matches = matches.masked_fill(between, BACKGROUND).masked_fill(below & (config.head_iou[0] > 0), IGNORED)
    return _sample(rois, matches, target, config.head_samples, config.head_foreground, config.balance_classes)


def concatenated(examples: Sequence[Examples]) -> tuple[Tensor, ...]:
    """The image of each example of a batch, then the fields of `Examples`."""
    image = torch.cat([torch.full_like(each.labels, i) for i, each in enumerate(examples)])
    return image, *map(torch.cat, zip(*examples, strict=True))


def jittered(boxes: Tensor, copies: int) -> Tensor:
    """Copies of `[M, 4]` boxes, from barely to badly displaced: the RoIs of the head's every pass."""
    boxes = boxes.repeat(copies, 1)
    return decode_boxes(torch.randn_like(boxes) * torch.rand_like(boxes[:, :1]) * JITTER, boxes)


def label_matches(matches: Tensor, target: Target) -> Tensor:
    """The class to learn for each match: 0 for background, and -1 where there is nothing to learn."""
    labels = target["labels"]
    if "ignored" in target:
        labels = labels.masked_fill(target["ignored"].bool(), -1)
    # IGNORED and BACKGROUND index the two appended entries from the end.
    return torch.cat([labels, labels.new_tensor([-1, 0])])[matches]


def sample_labels(labels: Tensor, count: int, foreground_share: float, balance: bool = True) -> Tensor:
    """Draw up to `count` indices into `labels` `[N]`: foreground (> 0) first, the rest background (0).

    When there is more foreground than its share, `balance` makes each class as likely as any other,
    so that a rare class is not crowded out by a common one in the same image.
    """
    foreground = torch.nonzero(labels > 0)[:, 0]
    background = torch.nonzero(labels == 0)[:, 0]
    quota = int(count * foreground_share)
    if len(foreground) > quota:
        classes = labels[foreground]
        chances = 1 / torch.bincount(classes)[classes] if balance else torch.ones_like(classes).float()
        foreground = foreground[torch.multinomial(chances, quota)]
    order = torch.randperm(len(background), device=labels.device)
    return torch.cat([foreground, background[order[: count - len(foreground)]]])


def _sample(
    candidates: Tensor, matches: Tensor, target: Target, count: int, foreground_share: float, balance: bool
) -> Examples:
    labels = label_matches(matches, target)
    index = sample_labels(labels, count, foreground_share, balance)
    labels = labels[index]
    return Examples(candidates[index], labels, target["boxes"][matches[index][labels > 0]])
