"""From many scored boxes to a few: the proposals of the RPN and the detections of the head."""

import torch
from torch import Tensor

from roiops import batched_nms, decode_boxes, nms

MIN_SIDE = 1.0


def clip_boxes(boxes: Tensor, size: tuple[int, int]) -> Tensor:
    """Clip `[..., 4]` boxes to an image of `(height, width)`."""
    height, width = size
    return boxes.clamp(min=0).minimum(boxes.new_tensor([width, height, width, height]))


def has_area(boxes: Tensor) -> Tensor:
    """Which of `[..., 4]` boxes are at least a pixel wide and high."""
    return (boxes[..., 2:] - boxes[..., :2] >= MIN_SIDE).all(dim=-1)


def select_proposals(
    anchors: Tensor,
    logits: Tensor,
    deltas: Tensor,
    size: tuple[int, int],
    pre_nms: int,
    post_nms: int,
    iou_threshold: float,
) -> Tensor:
    """One image's proposals `[<= post_nms, 4]`, best first, from its `pre_nms` best anchors."""
    best = logits.argsort(descending=True, stable=True)[:pre_nms]
    boxes = clip_boxes(decode_boxes(deltas[best], anchors[best]), size)
    usable = has_area(boxes)
    boxes, scores = boxes[usable], logits[best][usable].float()
    return boxes[nms(boxes, scores, iou_threshold, post_nms)]


def select_detections(
    boxes: Tensor, scores: Tensor, size: tuple[int, int], min_score: float, iou_threshold: float, limit: int
) -> dict[str, Tensor]:
    """One image's detections, best first, by per-class NMS over `boxes` `[R, K, 4]` and `scores` `[R, K]`."""
    boxes = clip_boxes(boxes, size)
    roi, column = torch.nonzero((scores > min_score) & has_area(boxes), as_tuple=True)
    boxes, scores = boxes[roi, column], scores[roi, column]
    keep = batched_nms(boxes, scores, column, iou_threshold, limit)
    return {"boxes": boxes[keep], "labels": column[keep] + 1, "scores": scores[keep]}
