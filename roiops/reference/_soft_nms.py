"""Soft-NMS."""

import math

import torch
from torch import Tensor

from roiops.reference._boxes import box_iou
from roiops.reference._shared import work


def soft_nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float = 0.3,
    method: str = "linear",
    sigma: float = 0.5,
    score_threshold: float = 0.001,
    idxs: Tensor | None = None,
    max_output: int | None = None,
) -> tuple[Tensor, Tensor]:
    dtype = work(boxes, scores)
    boxes, values = boxes.detach().to(dtype), scores.detach().to(dtype, copy=True)
    classes = torch.zeros_like(values) if idxs is None else idxs
    waiting, keep = torch.ones_like(values, dtype=torch.bool), list[int]()
    while len(keep) != max_output and (able := waiting & (values > score_threshold)).any():
        best = int(values.where(able, -math.inf).argmax())
        keep.append(best)
        waiting[best] = False
        iou = box_iou(boxes[best, None], boxes)[0]
        factor = (-(iou * iou) / sigma).exp() if method == "gaussian" else 1 - iou * (iou > iou_threshold)
        same_class = (classes == classes[best]) | (classes.isnan() & classes[best].isnan())
        values = torch.where(waiting & same_class, values * factor, values)
    taken = torch.tensor(keep, dtype=torch.int64, device=scores.device)
    return taken, values[taken].to(scores.dtype if scores.is_floating_point() else dtype)
