"""NMS, and the stages that end in it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from roiops.reference._boxes import box_iou, decode_boxes
from roiops.reference._shared import by_falling_score, greedy, work


def batched_nms(
    boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float, max_output: int | None = None
) -> Tensor:
    return greedy(box_iou, boxes, scores, idxs, iou_threshold, max_output)


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, max_output: int | None = None) -> Tensor:
    return batched_nms(boxes, scores, torch.zeros_like(scores), iou_threshold, max_output)


def padded_nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    max_output: int,
    idxs: Tensor | None = None,
    score_threshold: float | None = None,
) -> tuple[Tensor, Tensor]:
    keep = boxes.new_full((len(boxes), max_output), -1, dtype=torch.int64)
    classes = torch.zeros_like(scores) if idxs is None else idxs
    for image, values in enumerate(scores):
        rows = torch.arange(len(values), device=values.device)
        if score_threshold is not None:
            rows = rows[
                values.to(work(values) if values.is_floating_point() else torch.float64) > score_threshold
            ]
        kept = batched_nms(boxes[image, rows], values[rows], classes[image, rows], iou_threshold, max_output)
        keep[image, : len(kept)] = rows[kept]
    return keep, (keep >= 0).sum(dim=1)


def propose(
    anchors: Tensor,
    scores: Tensor,
    deltas: Tensor,
    image_sizes: Tensor,
    pre_nms: int,
    post_nms: int,
    iou_threshold: float = 0.7,
    min_size: float = 0.0,
    level_sizes: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    out = anchors.new_zeros((len(scores), post_nms, 4), dtype=work(anchors, deltas))
    out_scores, counts = scores.new_zeros(out.shape[:2]), scores.new_zeros(len(scores), dtype=torch.int64)
    levels = torch.arange(len(anchors), device=anchors.device).split(list(level_sizes or [len(anchors)]))
    for image, values in enumerate(scores.detach()):
        best = [level[by_falling_score(values[level])[:pre_nms]] for level in levels]
        rows, classes = torch.cat(best), torch.cat([torch.full_like(part, i) for i, part in enumerate(best)])
        boxes = decode_boxes(deltas[image, rows].detach(), anchors[rows]).clamp(min=0)
        boxes = boxes.minimum(image_sizes[image].to(boxes).flip(0).repeat(2))
        large = (boxes[:, 2:] - boxes[:, :2] >= min_size).all(dim=1)
        boxes, values = boxes[large], values[rows][large]
        keep = batched_nms(boxes, values, classes[large], iou_threshold, post_nms)
        counts[image] = len(keep)
        out[image, : len(keep)], out_scores[image, : len(keep)] = boxes[keep], values[keep]
    return out, out_scores, counts
