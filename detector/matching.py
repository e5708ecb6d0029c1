"""Which true box, if any, each anchor or RoI stands for."""

import torch
from torch import Tensor

from roiops import box_iou

BACKGROUND = -1
IGNORED = -2


def match_boxes(boxes: Tensor, truth: Tensor, low: float, high: float, keep_best: bool = False) -> Tensor:
    """Match each of `boxes` `[N, 4]` with the box of `truth` `[M, 4]` that it overlaps most.

    Returns:
        `[N]`: that box's index at an IoU of `high` or more, `BACKGROUND` below `low`, else `IGNORED`.
        `keep_best` also matches the best boxes of each true box, unless it overlaps none.
    """
    if len(truth) == 0 or len(boxes) == 0:
        return torch.full((len(boxes),), BACKGROUND, device=boxes.device)
    iou = box_iou(truth, boxes)
    overlap, index = iou.max(dim=0)
    matched = overlap >= high
    if keep_best:
        matched |= ((iou == iou.amax(dim=1, keepdim=True)) & (iou > 0)).any(dim=0)
    return torch.where(matched, index, torch.where(overlap < low, BACKGROUND, IGNORED))


def label_matches(matches: Tensor, target: dict[str, Tensor]) -> Tensor:
    """The class to learn for each match: 0 for background, and -1 where there is nothing to learn."""
    labels = target["labels"]
    if "ignored" in target:
        labels = labels.masked_fill(target["ignored"].bool(), -1)
    # IGNORED and BACKGROUND index the two appended entries from the end.
    return torch.cat([labels, labels.new_tensor([-1, 0])])[matches]
