"""Greedy non-maximum suppression."""

import math

import torch
from torch import Tensor

from roiops import _checks, _native
from roiops._library import register
from roiops._native import DTYPES, address, dense, work_dtype


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, max_output: int | None = None) -> Tensor:
    """Drop each box that overlaps a better, kept box by more than `iou_threshold`.

    Args:
        boxes: `[N, 4]` as `(x1, y1, x2, y2)`. One that is empty, inverted or not finite overlaps nothing.
        scores: `[N]`. The lower index wins a tie, and NaN comes last.
        max_output: stop after keeping this many.

    Returns:
        The kept boxes' int64 indices, by falling score.
    """
    if not torch.jit.is_scripting():
        _require_types(boxes, scores, iou_threshold, max_output)
    return torch.ops.roiops.nms(boxes, scores, iou_threshold, max_output)


def batched_nms(
    boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float, max_output: int | None = None
) -> Tensor:
    """As `nms`, but a box can only drop boxes with the same class id in `idxs`, which is `[N]`.

    `max_output` counts all classes together.
    """
    if not torch.jit.is_scripting():
        _require_types(boxes, scores, iou_threshold, max_output)
        _checks.require_tensor("idxs", idxs)
    return torch.ops.roiops.batched_nms(boxes, scores, idxs, iou_threshold, max_output)


def _require_types(boxes: Tensor, scores: Tensor, iou_threshold: float, max_output: int | None) -> None:
    _checks.require_tensor("boxes", boxes)
    _checks.require_tensor("scores", scores)
    _checks.require_number("iou_threshold", iou_threshold)
    if max_output is not None:
        _checks.require_integer("max_output", max_output)


def _check_per_box(name: str, values: Tensor, boxes: Tensor) -> None:
    if values.dim() != 1 or _checks.differ(values.shape[0], boxes.shape[0]):
        raise ValueError(f"{name} must be [{boxes.shape[0]}], one for each box, got {list(values.shape)}")
    _checks.check_real(name, values)
    _checks.check_beside(name, values, "boxes", boxes)


def _check_tensors(boxes: Tensor, scores: Tensor, idxs: Tensor | None) -> None:
    _checks.check_boxes("boxes", boxes)
    _check_per_box("scores", scores, boxes)
    if idxs is not None:
        _check_per_box("idxs", idxs, boxes)


def _class_ids(idxs: Tensor) -> Tensor:
    """int64 values that are equal where `idxs` are."""
    if idxs.is_floating_point():
        ids = torch.where(idxs.isnan(), math.nan, idxs + 0.0)  # one NaN, and no -0
        return dense(ids, torch.float64).view(torch.int64)
    return dense(idxs, torch.int64)


def _float_scores(scores: Tensor) -> Tensor:
    """float32 or float64 values in the same order as `scores`."""
    if scores.is_floating_point():
        return dense(scores, work_dtype(scores.dtype))
    if scores.dtype == torch.int64:  # too wide for float64, unlike their ranks
        scores = torch.searchsorted(scores.sort().values, scores.contiguous())
    return dense(scores, torch.float64)


def _batched_nms(
    boxes: Tensor, scores: Tensor, idxs: Tensor | None, iou_threshold: float, max_output: int | None = None
) -> Tensor:
    _check_tensors(boxes, scores, idxs)
    _checks.check_nms_limits(iou_threshold, max_output)
    count = boxes.shape[0]
    _checks.check_at_most("the number of boxes", count, _checks.MAX_BOXES)
    most = count if max_output is None else min(count, max_output)
    keep = boxes.new_empty(most, dtype=torch.int64)
    if most == 0:
        return keep
    boxes = dense(boxes, work_dtype(boxes.dtype))
    scores = _float_scores(scores)
    classes = None if idxs is None else _class_ids(idxs)
    problem = (
        DTYPES[boxes.dtype], DTYPES[scores.dtype], address(boxes), address(scores), address(classes),
        count, iou_threshold, most, keep.data_ptr(),
    )  # fmt: skip
    if not _native.uses_cuda(boxes):
        return keep.resize_(_native.run("nms", boxes, problem))
    # Integer keys make the order the same on every device, whatever torch's sort does with NaN and -0.
    keys = torch.empty_like(scores, dtype=torch.int64 if scores.dtype == torch.float64 else torch.int32)
    _native.run("nms_rank_keys", boxes, DTYPES[scores.dtype], address(scores), count, address(keys))
    order = keys.sort(stable=True).indices
    scratch = boxes.new_empty(_native.cuda_core().nms_scratch_bytes, dtype=torch.uint8)
    kept = keep.new_empty(())
    _native.run("nms", boxes, problem, address(order), address(scratch), address(kept))
    return keep.resize_(int(kept))  # the one wait for the device


def _nms(boxes: Tensor, scores: Tensor, iou_threshold: float, max_output: int | None = None) -> Tensor:
    return _batched_nms(boxes, scores, None, iou_threshold, max_output)


def _fake_batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor | None, *_: object) -> Tensor:
    _check_tensors(boxes, scores, idxs)
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


_TAGS = (torch.Tag.dynamic_output_shape, torch.Tag.cudagraph_unsafe)
register(
    "nms(Tensor boxes, Tensor scores, float iou_threshold, SymInt? max_output=None) -> Tensor",
    _nms,
    lambda boxes, scores, *_: _fake_batched_nms(boxes, scores, None),
    tags=_TAGS,
)
register(
    "batched_nms(Tensor boxes, Tensor scores, Tensor idxs, float iou_threshold, SymInt? max_output=None)"
    " -> Tensor",
    _batched_nms,
    _fake_batched_nms,
    tags=_TAGS,
)
