"""Greedy non-maximum suppression."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from roiops._runtime import checks, native, onnx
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
    """`nms` or `batched_nms` for each image of a batch, with a fixed shape and no wait for the device.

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
    elif boxes.dim() != 1 or boxes.shape[0] != 0:  # `torch.tensor([])` is a list of no boxes
        checks.check_boxes("boxes", boxes, rotated)
    shape = boxes.shape[: 2 if batched else 1]
    checks.check_shape("scores", scores, shape, ", one for each box")
    checks.check_beside("scores", scores, "boxes", boxes)
    if idxs is not None:
        checks.check_shape("idxs", idxs, shape, ", one for each box", _CLASS_DTYPES)
        checks.check_beside("idxs", idxs, "boxes", boxes)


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
    checks.check_at_most("the number of boxes", count, checks.MAX_BOXES)
    most = count if max_output is None else min(count, max_output)
    keep = boxes.new_empty(most, dtype=torch.int64)
    if most == 0:
        return keep
    kept = keep.new_empty(())
    _suppress(boxes, scores, idxs, iou_threshold, None, keep, kept)
    return keep.resize_(int(kept))  # the one wait for the device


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
    checks.check_at_most("the number of boxes", boxes.shape[1], checks.MAX_BOXES)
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


def onnx_order(scores: Tensor) -> Tensor:
    """By falling score, NaN last."""
    count = scores.shape[0]
    if not scores.is_floating_point():
        return onnx.ranking(scores.long(), count, largest=True)
    scores = scores.to(work_dtype(scores))
    missing = scores.isnan()
    order = onnx.ranking(torch.where(missing, -math.inf, scores), count, largest=True)
    return order.index_select(0, onnx.ranking(missing.long().index_select(0, order), count, largest=False))


def onnx_classes(idxs: Tensor) -> Tensor:
    """`[classes, N]`, with a row for each id that occurs, so that the ids' size does not matter."""
    if not idxs.is_floating_point():
        return idxs.long().unique()[:, None] == idxs.long()
    ids = idxs.to(work_dtype(idxs))
    missing = ids.isnan()
    return torch.cat([torch.where(missing, 0.0, ids).unique()[:, None] == ids, missing[None]])


def onnx_survivors(
    boxes: Tensor, entered: Tensor | None, members: Tensor | None, iou_threshold: float, most: int | None
) -> Tensor:
    """Which of `boxes`, given best first, NMS keeps: up to `most` in each row of `members`.

    The node sees ranks for scores. Boxes of other classes, and those that have not `entered`, score 0.
    """
    count, boxes = boxes.shape[0], boxes.float().reshape(boxes.shape[0], 4)
    width, height = boxes[:, 2] - boxes[:, 0], boxes[:, 3] - boxes[:, 1]
    proper = (width > 0) & (height > 0) & (width * height).isfinite()
    boxes = torch.where(proper[:, None], boxes, 0.0)  # the node would turn an inverted box round
    places = torch.arange(count, device=boxes.device)
    ranks = (count - places).float()[None]
    for mask in (entered, members):
        if mask is not None:
            ranks = torch.where(mask, ranks, 0.0)
    # `symbolic` cannot make up a size that depends on the data, so this borrows one. No node reads its value.
    unknown = proper.nonzero().shape[0]
    selected = onnx.node(
        "NonMaxSuppression",
        boxes[None],
        ranks[None],
        places.new_full((1,), count if most is None else most),
        boxes.new_full((1,), min(iou_threshold, 1.0)),
        boxes.new_full((1,), 0.5),
        shape=(unknown, 3),
        dtype=torch.int64,
    )[:, 2]
    marks = (torch.zeros_like(places), selected, selected + 1)
    return onnx.node("ScatterElements", *marks, shape=(count,), dtype=torch.int64) > 0


def _onnx_nms(
    boxes: Tensor, scores: Tensor, idxs: Tensor | None, iou_threshold: float, max_output: int | None = None
) -> Tensor:
    check_settings(iou_threshold, max_output)
    order = onnx_order(scores)
    members = None if idxs is None else onnx_classes(idxs.index_select(0, order))
    kept = onnx_survivors(boxes.index_select(0, order), None, members, iou_threshold, max_output)
    if idxs is not None and max_output is not None:
        kept = kept & (kept.long().cumsum(0) <= max_output)
    return order.index_select(0, kept.nonzero()[:, 0])


def onnx_first_kept(kept: Tensor, length: int) -> Tensor:
    """`[length]`: the places that `kept` marks, counted from 1 and padded with 0."""
    slots = kept.long().cumsum(0)
    slots = torch.where(kept & (slots <= length), slots, 0)  # slot 0 takes the rest
    marks = (slots.new_zeros(length + 1), slots, torch.arange(1, kept.shape[0] + 1, device=kept.device))
    return onnx.node("ScatterElements", *marks, shape=(length + 1,), dtype=torch.int64, reduction="max")[1:]


def onnx_rows_at(places: Tensor, values: Tensor, padding: int) -> Tensor:
    """The rows of `values` that `onnx_first_kept` names."""
    return torch.cat([values.new_full((1, *values.shape[1:]), padding), values]).index_select(0, places)


def onnx_each_image(
    lower: Callable[[int], tuple[Tensor, ...]], scores: Tensor, op: str
) -> tuple[Tensor, ...]:
    images = scores.shape[0]
    if not isinstance(images, int) or images == 0:
        raise ValueError(f"{op} needs a fixed batch size of 1 or more in ONNX, got {images}")
    return tuple(torch.stack(parts) for parts in zip(*map(lower, range(images)), strict=True))


def _onnx_padded(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    max_output: int,
    idxs: Tensor | None = None,
    score_threshold: float | None = None,
) -> tuple[Tensor, ...]:
    def for_image(image: int) -> tuple[Tensor, ...]:
        order, entered = onnx_order(scores[image]), None
        if score_threshold is not None:
            dtype = work_dtype(scores) if scores.is_floating_point() else torch.float64
            values = scores[image].to(dtype).index_select(0, order)
            entered = values > onnx.constant(score_threshold, values)
        members = None if idxs is None else onnx_classes(idxs[image].index_select(0, order))
        kept = onnx_survivors(
            boxes[image].index_select(0, order), entered, members, iou_threshold, max_output
        )
        places = onnx_first_kept(kept, max_output)
        return onnx_rows_at(places, order, -1), (places > 0).long().sum()

    check_settings(iou_threshold, max_output, score_threshold)
    return onnx_each_image(for_image, scores, "padded_nms")


def in_one_class(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda boxes, scores, *rest: function(boxes, scores, None, *rest)


UNKNOWN_LENGTH = (torch.Tag.dynamic_output_shape, torch.Tag.cudagraph_unsafe)
_nms_op = register(
    "nms(Tensor boxes, Tensor scores, float iou_threshold, SymInt? max_output=None) -> Tensor",
    kernel=in_one_class(greedy_nms),
    outputs=in_one_class(greedy_output),
    onnx=in_one_class(_onnx_nms),
    tags=UNKNOWN_LENGTH,
)
_batched_op = register(
    "batched_nms(Tensor boxes, Tensor scores, Tensor idxs, float iou_threshold, SymInt? max_output=None)"
    " -> Tensor",
    kernel=greedy_nms,
    outputs=greedy_output,
    onnx=_onnx_nms,
    tags=UNKNOWN_LENGTH,
)
_padded_op = register(
    "padded_nms(Tensor boxes, Tensor scores, float iou_threshold, SymInt max_output, Tensor? idxs=None,"
    " float? score_threshold=None) -> (Tensor, Tensor)",
    kernel=_padded,
    outputs=_padded_outputs,
    onnx=_onnx_padded,
)
