"""Labelling anchors or RoIs by the true boxes."""

from contextlib import nullcontext

import torch
from torch import Tensor

from roiops import reference
from roiops._runtime import checks, native, onnx
from roiops._runtime.native import dense, work_dtype
from roiops._runtime.registry import register


def match_boxes(boxes: Tensor, truth: Tensor, low: float, high: float, keep_best: bool = False) -> Tensor:
    """Match each box with the true box that it overlaps most, without building the IoU matrix.

    Args:
        boxes: `[N, 4]`.
        truth: `[M, 4]`. The lower index wins a tie.
        keep_best: also match the boxes that overlap a true box most, unless it overlaps none.

    Returns:
        int64 `[N]`: the true box's index at an IoU of `high` or more, -1 (background) below `low`, and
        -2 (ignored) between. With no true boxes, all are background.
    """
    if torch.jit.is_scripting():
        return torch.ops.roiops.match_boxes(boxes, truth, low, high, keep_best)
    return _op(boxes, truth, low, high, keep_best)


def _output(boxes: Tensor, truth: Tensor, *_: object) -> Tensor:
    checks.check_boxes("boxes", boxes)
    checks.check_boxes("truth", truth)
    checks.check_beside("truth", truth, "boxes", boxes)
    return boxes.new_empty(boxes.shape[0], dtype=torch.int64)


def _check_thresholds(low: float, high: float) -> None:
    if not low <= high:
        raise ValueError(f"low must be a number that is at most high, got {low} and {high}")


def _match_boxes(
    boxes: Tensor, truth: Tensor, low: float, high: float, keep_best: bool, overlaps: Tensor | None = None
) -> Tensor:
    out = _output(boxes, truth)
    _check_thresholds(low, high)
    counts = (boxes.shape[0], truth.shape[0])
    checks.check_at_most("the number of boxes", max(counts), checks.MAX_BOXES)
    if 0 in counts:
        return out.fill_(-1)
    dtype = work_dtype(boxes, truth)
    boxes, truth = dense(boxes, dtype), dense(truth, dtype)
    best = truth.new_zeros(counts[1]) if keep_best else None
    native.core.match_boxes(
        boxes=boxes, truth=truth, low=low, high=high, truth_best=best, out=out, overlaps=overlaps
    )
    return out


def match_with_overlaps(
    boxes: Tensor, truth: Tensor, low: float, high: float, keep_best: bool
) -> tuple[Tensor, Tensor]:
    """`match_boxes`, and each box's best IoU. It is no registered op, so it is for eager code alone."""
    checks.check_storage(boxes)
    checks.check_storage(truth)
    overlaps = boxes.new_zeros(len(boxes), dtype=work_dtype(boxes, truth))
    with native.device_guard(boxes) if native.uses_cuda(boxes) else nullcontext():
        return _match_boxes(boxes, truth, low, high, keep_best, overlaps), overlaps


def _onnx(boxes: Tensor, truth: Tensor, low: float, high: float, keep_best: bool) -> Tensor:
    """Each side gains a point, which overlaps nothing, so that no maximum is over an empty axis."""
    _check_thresholds(low, high)
    dtype = work_dtype(boxes, truth)
    rows, columns = (torch.cat([x.to(dtype), x.new_zeros((1, 4), dtype=dtype)]) for x in (truth, boxes))
    iou = reference.box_iou(rows, columns)
    overlap, index = iou.amax(dim=0), iou.argmax(dim=0)
    matched = overlap >= onnx.constant(high, iou)
    if keep_best:
        matched = matched | ((iou == iou.amax(dim=1, keepdim=True)) & (iou > 0)).any(dim=0)
    labels = torch.where(matched, index, (overlap < onnx.constant(low, iou)).long() - 2)
    return torch.where(index < truth.shape[0], labels, -1)[:-1]


_op = register(
    "match_boxes(Tensor boxes, Tensor truth, float low, float high, bool keep_best) -> Tensor",
    kernel=_match_boxes,
    outputs=_output,
    onnx=_onnx,
)
