"""Greedy non-maximum suppression."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from roiops._runtime import checks, native
from roiops._runtime.native import dense, work_dtype
from roiops._runtime.registry import register

_CLASS_DTYPES = checks.REAL_DTYPES | {torch.bool}


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, max_output: int | None = None) -> Tensor:
    """Drop each box that overlaps a better, kept box by more than `iou_threshold`.

    Args:
        boxes: `[N, 4]` as `(x1, y1, x2, y2)`. One that is empty, inverted or not finite overlaps nothing.
        scores: `[N]`. The lower index wins a tie, and NaN comes last.
        max_output: stop after keeping this many.

    Returns:
        The kept boxes' int64 indices, by falling score.
    """
    if torch.jit.is_scripting():
        return torch.ops.roiops.nms(boxes, scores, iou_threshold, max_output)
    return _nms_op(boxes, scores, iou_threshold, max_output)


def batched_nms(
    boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float, max_output: int | None = None
) -> Tensor:
    """As `nms`, but a box can only drop boxes with the same class id in `idxs`, which is `[N]`.

    `max_output` counts all classes together.
    """
    if torch.jit.is_scripting():
        return torch.ops.roiops.batched_nms(boxes, scores, idxs, iou_threshold, max_output)
    return _batched_op(boxes, scores, idxs, iou_threshold, max_output)


def padded_nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    max_output: int,
    idxs: Tensor | None = None,
    score_threshold: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`nms` or `batched_nms` for each image of a batch, with a fixed shape and no host-device sync.

    Args:
        boxes: `[B, N, 4]`.
        scores: `[B, N]`.
        idxs: class ids `[B, N]`.
        score_threshold: only boxes that score above it take part.

    Returns:
        int64 indices `[B, max_output]` by falling score, padded with -1, and each image's count `[B]`.
    """
    if torch.jit.is_scripting():
        return torch.ops.roiops.padded_nms(boxes, scores, iou_threshold, max_output, idxs, score_threshold)
    return _padded_op(boxes, scores, iou_threshold, max_output, idxs, score_threshold)


def check_settings(
    iou_threshold: float, max_output: int | None = None, score_threshold: float | None = None
) -> None:
    if not iou_threshold >= 0:
        raise ValueError(f"iou_threshold must be 0 or more, got {iou_threshold}")
    if type(max_output) is int and max_output < 0:
        raise ValueError(f"max_output must be 0 or more, got {max_output}")
    if score_threshold is not None and math.isnan(score_threshold):
        raise ValueError("score_threshold must be a number or None, got nan")


def check_tensors(
    boxes: Tensor, scores: Tensor, idxs: Tensor | None, batched: bool = False, rotated: bool = False
) -> None:
    if batched:
        checks.check_shape("boxes", boxes, ["B", "N", 4])
        checks.check_count("boxes", boxes.shape[1])
    elif boxes.dim() != 1 or boxes.shape[0] != 0:  # `torch.tensor([])` is a list of no boxes
        checks.check_boxes("boxes", boxes, rotated)
    shape = boxes.shape[: 2 if batched else 1]
    checks.check_shape("scores", scores, shape, ", one for each box")
    checks.check_same_device("scores", scores, "boxes", boxes)
    if idxs is not None:
        checks.check_shape("idxs", idxs, shape, ", one for each box", _CLASS_DTYPES)
        checks.check_same_device("idxs", idxs, "boxes", boxes)


def class_ids(idxs: Tensor) -> Tensor:
    """int64 values that are equal where `idxs` are."""
    if idxs.is_floating_point():
        ids = torch.where(idxs.isnan(), math.nan, idxs + 0.0)  # one NaN, and no -0
        return dense(ids, torch.float64).view(torch.int64)
    return dense(idxs, torch.int64)


def _float_scores(scores: Tensor) -> Tensor:
    """float32 or float64 values in the same order as `scores`."""
    if scores.is_floating_point():
        return dense(scores, work_dtype(scores))
    if scores.dtype == torch.int64:  # too wide for float64, unlike their ranks
        scores = torch.searchsorted(scores.sort().values, scores.contiguous())
    return dense(scores, torch.float64)


def _suppress(
    boxes: Tensor,
    scores: Tensor,
    idxs: Tensor | None,
    iou_threshold: float,
    score_threshold: float | None,
    keep: Tensor,
    counts: Tensor,
) -> None:
    native.core.nms(
        boxes=dense(boxes, work_dtype(boxes)),
        scores=_float_scores(scores),
        classes=None if idxs is None else class_ids(idxs),
        iou_threshold=iou_threshold,
        score_threshold=score_threshold,
        keep=keep,
        counts=counts,
    )


def greedy_nms(
    boxes: Tensor,
    scores: Tensor,
    idxs: Tensor | None,
    iou_threshold: float,
    max_output: int | None = None,
    *,
    rotated: bool = False,
) -> Tensor:
    check_tensors(boxes, scores, idxs, False, rotated)
    check_settings(iou_threshold, max_output)
    count = boxes.shape[0]
    limit = count if max_output is None else min(count, max_output)
    keep = boxes.new_empty(limit, dtype=torch.int64)
    if limit == 0:
        return keep
    kept = keep.new_empty(())
    _suppress(boxes, scores, idxs, iou_threshold, None, keep, kept)
    return keep.resize_(int(kept))  # the only host-device sync


def greedy_output(
    boxes: Tensor, scores: Tensor, idxs: Tensor | None, *_: object, rotated: bool = False
) -> Tensor:
    check_tensors(boxes, scores, idxs, False, rotated)
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def _padded(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    max_output: int,
    idxs: Tensor | None = None,
    score_threshold: float | None = None,
) -> tuple[Tensor, Tensor]:
    check_settings(iou_threshold, max_output, score_threshold)
    checks.check_at_most("max_output", max_output, checks.MAX_BOXES)
    keep, counts = _padded_outputs(boxes, scores, iou_threshold, max_output, idxs)
    if keep.numel() == 0 or scores.numel() == 0:
        return keep.fill_(-1), counts.zero_()
    if score_threshold is not None and scores.dtype == torch.int64:  # the core will see only their ranks
        scores = _float_scores(scores).masked_fill_(~(scores.double() > score_threshold), -1)
        score_threshold = -1
    _suppress(boxes, scores, idxs, iou_threshold, score_threshold, keep.fill_(-1), counts)
    return keep, counts


def _padded_outputs(
    boxes: Tensor, scores: Tensor, _: float, max_output: int, idxs: Tensor | None = None, *__: object
) -> tuple[Tensor, Tensor]:
    check_tensors(boxes, scores, idxs, batched=True)
    keep = boxes.new_empty((boxes.shape[0], max_output), dtype=torch.int64)
    return keep, keep.new_empty(boxes.shape[0])


def without_classes(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda boxes, scores, *rest: function(boxes, scores, None, *rest)


DYNAMIC_LENGTH = (torch.Tag.dynamic_output_shape, torch.Tag.cudagraph_unsafe)
_nms_op = register(
    "nms(Tensor boxes, Tensor scores, float iou_threshold, SymInt? max_output=None) -> Tensor",
    kernel=without_classes(greedy_nms),
    outputs=without_classes(greedy_output),
    tags=DYNAMIC_LENGTH,
)
_batched_op = register(
    "batched_nms(Tensor boxes, Tensor scores, Tensor idxs, float iou_threshold, SymInt? max_output=None)"
    " -> Tensor",
    kernel=greedy_nms,
    outputs=greedy_output,
    tags=DYNAMIC_LENGTH,
)
_padded_op = register(
    "padded_nms(Tensor boxes, Tensor scores, float iou_threshold, SymInt max_output, Tensor? idxs=None,"
    " float? score_threshold=None) -> (Tensor, Tensor)",
    kernel=_padded,
    outputs=_padded_outputs,
)
