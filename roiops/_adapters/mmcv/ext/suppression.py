"""NMS, Soft-NMS and rotated NMS."""

import torch
from torch import Tensor

from roiops._adapters.mmcv.conventions import continuous, just_below, lacking, rotated_boxes, working
from roiops._ops.nms import nms as _nms
from roiops._ops.nms import nms_rotated as _nms_rotated
from roiops._ops.nms import soft_nms as _soft_nms
from roiops._runtime.native import work_dtype

SOFT_METHODS = ("naive", "linear", "gaussian")


def _one_each(scores: Tensor) -> Tensor:
    """mmcv also takes `[N, 1]`."""
    return scores if scores.dim() == 1 else scores.flatten()


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    if not boxes.numel():
        return boxes.new_empty(0, dtype=torch.int64)
    return _nms.nms(continuous(boxes, offset), _one_each(scores), iou_threshold)


def softnms(
    boxes: Tensor,
    scores: Tensor,
    dets: Tensor,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
) -> Tensor:
    """Fills as many rows of `dets` as it returns indices."""
    if not boxes.numel():
        return boxes.new_empty(0, dtype=torch.int64)
    if method not in range(len(SOFT_METHODS)):
        raise lacking(f"softnms with method {method}")
    keep, new_scores = soften(
        boxes, _one_each(scores), None, iou_threshold, sigma, min_score, SOFT_METHODS[method], offset
    )
    dets[: len(keep), :4], dets[: len(keep), 4] = boxes.detach()[keep], new_scores
    return keep


def soften(
    boxes: Tensor,
    scores: Tensor,
    classes: Tensor | None,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: str,
    offset: int,
) -> tuple[Tensor, Tensor]:
    """mmcv's Soft-NMS decays at an IoU equal to the threshold, and keeps a score equal to `min_score`."""
    boxes, scores, dtype = continuous(boxes, offset), working(scores), work_dtype(boxes, scores)
    above, least = max(just_below(iou_threshold, dtype), 0.0), just_below(min_score, dtype)
    if method != "naive":
        keep, new_scores = _soft_nms.soft_nms(boxes, scores, above, method, sigma, least, classes)
    elif min_score > 0 and iou_threshold > 0:
        keep = (
            _nms.nms(boxes, scores, above)
            if classes is None
            else _nms.batched_nms(boxes, scores, classes, above)
        )
        keep = keep[scores[keep].to(dtype) > least]
        new_scores = scores[keep]
    else:
        raise lacking('softnms with method="naive" and a min_score or iou_threshold of 0 or less')
    if not len(keep):  # it takes the best box whatever its score
        new_scores, keep = scores.max(dim=0, keepdim=True)
    return keep, new_scores


def nms_rotated(
    dets: Tensor,
    scores: Tensor,
    order: Tensor,
    dets_sorted: Tensor,
    labels: Tensor,
    iou_threshold: float,
    multi_label: int,
) -> Tensor:
    """As mmcv's on CUDA, it ignores the labels, and keeps both boxes at an IoU equal to the threshold."""
    if not dets.numel():
        return dets.new_empty(0, dtype=torch.int64)
    return _nms_rotated.nms_rotated(rotated_boxes(dets.detach()[:, :5]), scores, iou_threshold)
