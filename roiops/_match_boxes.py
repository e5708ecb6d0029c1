"""Labelling anchors or RoIs by the true boxes."""

import torch
from torch import Tensor

from roiops import _checks, _native
from roiops._library import register
from roiops._native import DTYPES, address, dense, result_dtype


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
    if not torch.jit.is_scripting():
        _checks.require_tensor("boxes", boxes)
        _checks.require_tensor("truth", truth)
        _checks.require_number("low", low)
        _checks.require_number("high", high)
        _checks.require_flag("keep_best", keep_best)
    return torch.ops.roiops.match_boxes(boxes, truth, low, high, keep_best)


def _fake_match_boxes(boxes: Tensor, truth: Tensor, *_: object) -> Tensor:
    _checks.check_boxes("boxes", boxes)
    _checks.check_boxes("truth", truth)
    _checks.check_beside("truth", truth, "boxes", boxes)
    return boxes.new_empty(boxes.shape[0], dtype=torch.int64)


def check_thresholds(low: float, high: float) -> None:
    if not low <= high:
        raise ValueError(f"low must be a number that is at most high, got {low} and {high}")


def _match_boxes(boxes: Tensor, truth: Tensor, low: float, high: float, keep_best: bool) -> Tensor:
    out = _fake_match_boxes(boxes, truth)
    check_thresholds(low, high)
    counts = (boxes.shape[0], truth.shape[0])
    _checks.check_at_most("the number of boxes", max(counts), _checks.MAX_BOXES)
    if 0 in counts:
        return out.fill_(-1)
    dtype = result_dtype(boxes, truth)
    boxes, truth = dense(boxes, dtype), dense(truth, dtype)
    best = truth.new_zeros(counts[1]) if keep_best else None
    inputs = (DTYPES[dtype], address(boxes), address(truth), *counts)
    _native.run("match_boxes", out, *inputs, low, high, address(best), address(out))
    return out


register(
    "match_boxes(Tensor boxes, Tensor truth, float low, float high, bool keep_best) -> Tensor",
    _match_boxes,
    _fake_match_boxes,
)
