"""Labelling anchors or RoIs by the ground-truth boxes."""

import torch
from torch import Tensor

from roiops._runtime import checks, native
from roiops._runtime.native import dense, work_dtype
from roiops._runtime.registry import register


def match_boxes(boxes: Tensor, truth: Tensor, low: float, high: float, keep_best: bool = False) -> Tensor:
    """Match each box with the ground-truth box that it overlaps most, without an IoU matrix.

    Args:
        boxes: `[N, 4]`.
        truth: `[M, 4]`. The lower index wins a tie.
        keep_best: also match the boxes that overlap a ground-truth box most, unless it overlaps none.

    Returns:
        int64 `[N]`: the ground-truth box's index at an IoU of `high` or more, -1 (background) below `low`,
        and -2 (ignored) between. With no ground-truth boxes, all are background.
    """
    if torch.jit.is_scripting():
        return torch.ops.roiops.match_boxes(boxes, truth, low, high, keep_best)
    return _op(boxes, truth, low, high, keep_best)


def _output(boxes: Tensor, truth: Tensor, *_: object) -> Tensor:
    checks.check_boxes("boxes", boxes)
    checks.check_boxes("truth", truth)
    checks.check_same_device("truth", truth, "boxes", boxes)
    return boxes.new_empty(boxes.shape[0], dtype=torch.int64)


def check_thresholds(low: float, high: float) -> None:
    if not low <= high:
        raise ValueError(f"low must be a number that is at most high, got {low} and {high}")


def _match_boxes(
    boxes: Tensor, truth: Tensor, low: float, high: float, keep_best: bool, overlaps: Tensor | None = None
) -> Tensor:
    out = _output(boxes, truth)
    check_thresholds(low, high)
    if not (out.numel() and truth.numel()):
        return out.fill_(-1)
    dtype = work_dtype(boxes, truth)
    boxes, truth = dense(boxes, dtype), dense(truth, dtype)
    best = truth.new_zeros(truth.shape[0]) if keep_best else None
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
    checks.check_boxes("boxes", boxes)
    overlaps = boxes.new_zeros(boxes.shape[0], dtype=work_dtype(boxes, truth))
    with native.device_guard(boxes):
        return _match_boxes(boxes, truth, low, high, keep_best, overlaps), overlaps


_op = register(
    "match_boxes(Tensor boxes, Tensor truth, float low, float high, bool keep_best) -> Tensor",
    kernel=_match_boxes,
    outputs=_output,
)
