"""NMS, Soft-NMS, and the IoU and NMS of rotated boxes."""

import torch
from torch import Tensor

from roiops._adapters.mmcv.conventions import continuous, lacking, rotated_boxes, soften
from roiops._ops.boxes import box_iou_rotated as _box_iou_rotated
from roiops._ops.nms import nms as _nms
from roiops._ops.nms import nms_rotated as _nms_rotated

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


def box_iou_rotated(boxes1: Tensor, boxes2: Tensor, ious: Tensor, mode_flag: int, aligned: bool) -> None:
    """As mmcv's on the CPU, it reads five columns. MMRotate's scoring passes scores in a sixth."""
    if mode_flag not in (0, 1):
        raise lacking(f"box_iou_rotated with mode_flag {mode_flag}")
    if ious.numel():
        over = "first" if mode_flag else "union"
        first, second = (rotated_boxes(each.detach()[:, :5]) for each in (boxes1, boxes2))
        ious.copy_(_box_iou_rotated.box_iou_rotated(first, second, bool(aligned), over).view_as(ious))
