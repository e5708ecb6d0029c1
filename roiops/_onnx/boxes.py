"""Anchors, IoU, box coding and matching in ONNX, all as elementwise arithmetic."""

from collections.abc import Sequence

import torch
from torch import Tensor

from roiops import reference
from roiops._onnx.nodes import constant, onnx_form
from roiops._ops.boxes.anchors import grid_anchors_in_torch
from roiops._ops.boxes.coding import MAX_LOG_GROWTH
from roiops._ops.boxes.match_boxes import check_thresholds
from roiops._runtime import checks
from roiops._runtime.native import work_dtype
from roiops._runtime.registry import ONNX_FORMS

ONNX_FORMS.update(box_iou=reference.box_iou, grid_anchors=grid_anchors_in_torch)


def _coding_terms(values: Tensor, anchors: Tensor, weights: Sequence[float]) -> tuple[Tensor, ...]:
    """`values` as `[N, K, 4]`, the anchors' centres and sizes as `[N, 1, 2]`, and the weights.

    The references will not do here: torch 2.11 cannot take on a constant tensor at this stage.
    """
    checks.check_positive("weights", weights)
    dtype = work_dtype(values, anchors)
    values, anchors = values.to(dtype), anchors.to(dtype)[:, None]
    size, one = anchors[..., 2:] - anchors[..., :2], values.new_ones(1)
    factors = torch.cat([one * constant(weight, one) for weight in weights])
    return values.flatten(1).unflatten(1, (-1, 4)), anchors[..., :2] + size / 2, size, factors


@onnx_form
def encode_boxes(boxes: Tensor, anchors: Tensor, weights: Sequence[float]) -> Tensor:
    corners, anchor_centre, anchor_size, factors = _coding_terms(boxes, anchors, weights)
    size = corners[..., 2:] - corners[..., :2]
    shift = (corners[..., :2] + size / 2 - anchor_centre) / anchor_size
    return (torch.cat([shift, (size / anchor_size).log()], dim=2) * factors).reshape(boxes.shape)


@onnx_form
def decode_boxes(deltas: Tensor, anchors: Tensor, weights: Sequence[float]) -> Tensor:
    steps, anchor_centre, anchor_size, factors = _coding_terms(deltas, anchors, weights)
    steps, limit = steps / factors, constant(MAX_LOG_GROWTH, steps)
    centre = steps[..., :2] * anchor_size + anchor_centre
    half_size = torch.where(steps[..., 2:] > limit, limit, steps[..., 2:]).exp() * anchor_size / 2
    return torch.cat([centre - half_size, centre + half_size], dim=2).reshape(deltas.shape)


@onnx_form
def match_boxes(boxes: Tensor, truth: Tensor, low: float, high: float, keep_best: bool) -> Tensor:
    """Each side gains a point, which overlaps nothing, so that no maximum is over an empty axis."""
    check_thresholds(low, high)
    dtype = work_dtype(boxes, truth)
    rows, columns = (torch.cat([x.to(dtype), x.new_zeros((1, 4), dtype=dtype)]) for x in (truth, boxes))
    iou = reference.box_iou(rows, columns)
    overlap, index = iou.amax(dim=0), iou.argmax(dim=0)
    matched = overlap >= constant(high, iou)
    if keep_best:
        matched = matched | ((iou == iou.amax(dim=1, keepdim=True)) & (iou > 0)).any(dim=0)
    labels = torch.where(matched, index, (overlap < constant(low, iou)).long() - 2)
    return torch.where(index < truth.shape[0], labels, -1)[:-1]
