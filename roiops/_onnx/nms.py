"""NMS and the stages that end in it, as ONNX graphs around `NonMaxSuppression`."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from roiops._onnx.boxes import decode_boxes
from roiops._onnx.nodes import constant, node, onnx_form, ranking
from roiops._ops.nms.nms import check_settings
from roiops._ops.nms.propose import check_proposal_settings
from roiops._ops.nms.select_detections import box_dtype, check_detections
from roiops._runtime import checks
from roiops._runtime.native import work_dtype


def _by_falling_score(scores: Tensor) -> Tensor:
    """The indices that sort `scores`, with NaN last."""
    count = scores.shape[0]
    if not scores.is_floating_point():
        return ranking(scores.long(), count, largest=True)
    scores = scores.to(work_dtype(scores))
    missing = scores.isnan()
    order = ranking(torch.where(missing, -math.inf, scores), count, largest=True)
    return order.index_select(0, ranking(missing.long().index_select(0, order), count, largest=False))


def _class_masks(idxs: Tensor) -> Tensor:
    """`[classes, N]`, with a row for each id that occurs, so that the ids' size does not matter."""
    if not idxs.is_floating_point():
        return idxs.long().unique()[:, None] == idxs.long()
    ids = idxs.to(work_dtype(idxs))
    missing = ids.isnan()
    return torch.cat([torch.where(missing, 0.0, ids).unique()[:, None] == ids, missing[None]])


def _kept_mask(
    boxes: Tensor, eligible: Tensor | None, members: Tensor | None, iou_threshold: float, limit: int | None
) -> Tensor:
    """Which of `boxes`, given best first, NMS keeps: up to `limit` in each row of `members`.

    The node sees ranks for scores. Boxes of other classes, and those that are not `eligible`, score 0.
    """
    count, boxes = boxes.shape[0], boxes.float().reshape(boxes.shape[0], 4)
    width, height = boxes[:, 2] - boxes[:, 0], boxes[:, 3] - boxes[:, 1]
    valid = (width > 0) & (height > 0) & (width * height).isfinite()
    boxes = torch.where(valid[:, None], boxes, 0.0)  # the node would swap an inverted box's corners
    positions = torch.arange(count, device=boxes.device)
    ranks = (count - positions).float()[None]
    for mask in (eligible, members):
        if mask is not None:
            ranks = torch.where(mask, ranks, 0.0)
    # `symbolic` cannot make up a size that depends on the data, so this borrows one. No node reads its value.
    unknown = valid.nonzero().shape[0]
    selected = node(
        "NonMaxSuppression",
        boxes[None],
        ranks[None],
        positions.new_full((1,), count if limit is None else limit),
        boxes.new_full((1,), min(iou_threshold, 1.0)),
        boxes.new_full((1,), 0.5),
        shape=(unknown, 3),
        dtype=torch.int64,
    )[:, 2]
    inputs = (torch.zeros_like(positions), selected, selected + 1)
    return node("ScatterElements", *inputs, shape=(count,), dtype=torch.int64) > 0


@onnx_form
def batched_nms(
    boxes: Tensor, scores: Tensor, idxs: Tensor | None, iou_threshold: float, max_output: int | None = None
) -> Tensor:
    check_settings(iou_threshold, max_output)
    order = _by_falling_score(scores)
    members = None if idxs is None else _class_masks(idxs.index_select(0, order))
    kept = _kept_mask(boxes.index_select(0, order), None, members, iou_threshold, max_output)
    if idxs is not None and max_output is not None:
        kept = kept & (kept.long().cumsum(0) <= max_output)
    return order.index_select(0, kept.nonzero()[:, 0])


@onnx_form
def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, max_output: int | None = None) -> Tensor:
    return batched_nms(boxes, scores, None, iou_threshold, max_output)


def _kept_positions(kept: Tensor, length: int) -> Tensor:
    """`[length]`: the positions that `kept` marks, counted from 1 and padded with 0."""
    slots = kept.long().cumsum(0)
    slots = torch.where(kept & (slots <= length), slots, 0)  # slot 0 takes the rest
    inputs = (slots.new_zeros(length + 1), slots, torch.arange(1, kept.shape[0] + 1, device=kept.device))
    return node("ScatterElements", *inputs, shape=(length + 1,), dtype=torch.int64, reduction="max")[1:]


def _gather_padded(positions: Tensor, values: Tensor, padding: int) -> Tensor:
    """The rows of `values` that `_kept_positions` names."""
    return torch.cat([values.new_full((1, *values.shape[1:]), padding), values]).index_select(0, positions)


def _stack_images(
    for_image: Callable[[int], tuple[Tensor, ...]], scores: Tensor, op: str
) -> tuple[Tensor, ...]:
    images = scores.shape[0]
    if not isinstance(images, int) or images == 0:
        raise ValueError(f"{op} needs a fixed batch size of 1 or more in ONNX, got {images}")
    return tuple(torch.stack(parts) for parts in zip(*map(for_image, range(images)), strict=True))


@onnx_form
def padded_nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    max_output: int,
    idxs: Tensor | None = None,
    score_threshold: float | None = None,
) -> tuple[Tensor, ...]:
    def for_image(image: int) -> tuple[Tensor, ...]:
        order, eligible = _by_falling_score(scores[image]), None
        if score_threshold is not None:
            dtype = work_dtype(scores) if scores.is_floating_point() else torch.float64
            values = scores[image].to(dtype).index_select(0, order)
            eligible = values > constant(score_threshold, values)
        members = None if idxs is None else _class_masks(idxs[image].index_select(0, order))
        kept = _kept_mask(boxes[image].index_select(0, order), eligible, members, iou_threshold, max_output)
        positions = _kept_positions(kept, max_output)
        return _gather_padded(positions, order, -1), (positions > 0).long().sum()

    check_settings(iou_threshold, max_output, score_threshold)
    return _stack_images(for_image, scores, "padded_nms")


@onnx_form
def select_detections(
    boxes: Tensor, scores: Tensor, iou_threshold: float, score_threshold: float | None, max_output: int
) -> tuple[Tensor, ...]:
    def for_image(image: int) -> tuple[Tensor, ...]:
        values = scores[image].flatten()
        pairs = torch.arange(values.shape[0], device=values.device)
        if score_threshold is not None:
            wide = values.to(work_dtype(values))
            pairs = (wide > constant(score_threshold, wide)).nonzero()[:, 0]
        pairs = pairs.index_select(0, _by_falling_score(values.index_select(0, pairs)))
        columns = pairs.new_full((1,), scores.shape[2])
        rows = node("Div", pairs, columns, shape=pairs.shape, dtype=torch.int64)
        labels = pairs - rows * columns
        found = boxes[image].flatten(0, -2).index_select(0, pairs if boxes.dim() == 4 else rows)
        kept = _kept_mask(found, None, _class_masks(labels), iou_threshold, max_output)
        positions = _kept_positions(kept, max_output)
        parts = (found.to(box_dtype(boxes)), values.index_select(0, pairs), labels)
        return *(_gather_padded(positions, part, 0) for part in parts), (positions > 0).long().sum()

    check_settings(iou_threshold, max_output, score_threshold)
    check_detections(boxes, scores)
    return _stack_images(for_image, scores, "select_detections")


@onnx_form
def propose(
    anchors: Tensor,
    scores: Tensor,
    deltas: Tensor,
    image_sizes: Tensor,
    pre_nms: int,
    post_nms: int,
    iou_threshold: float,
    min_size: float,
    level_sizes: Sequence[int] | None,
) -> tuple[Tensor, ...]:
    def for_image(image: int) -> tuple[Tensor, ...]:
        order = _by_falling_score(scores[image])
        members = levels.index_select(0, order) == torch.arange(len(sizes), device=order.device)[:, None]
        best = (members & (members.long().cumsum(1) <= pre_nms)).any(dim=0).nonzero()[:, 0]
        order, members = order.index_select(0, best), members.index_select(1, best)
        boxes = decode_boxes(deltas[image].index_select(0, order), anchors.index_select(0, order), [1.0] * 4)
        edges = image_sizes[image].to(boxes.dtype).flip(0).repeat(2)
        boxes = torch.where(boxes < 0, 0.0, boxes)  # unlike Clip and Min, Where is sure to keep NaN
        boxes = torch.where(boxes > edges, edges, boxes)
        large = boxes[:, 2:] - boxes[:, :2] >= constant(min_size, boxes)
        kept = _kept_mask(boxes, large[:, 0] & large[:, 1], members, iou_threshold, post_nms)
        positions, values = _kept_positions(kept, post_nms), scores[image].index_select(0, order)
        return (
            _gather_padded(positions, boxes, 0),
            _gather_padded(positions, values, 0),
            (positions > 0).long().sum(),
        )

    check_proposal_settings(pre_nms, post_nms, iou_threshold, min_size)
    sizes = [anchors.shape[0]] if level_sizes is None else level_sizes
    if checks.sizes_differ(sum(sizes), anchors.shape[0]):
        raise ValueError(f"level_sizes must add up to {anchors.shape[0]} anchors, got {sizes}")
    levels = torch.cat([scores.new_full((size,), i, dtype=torch.int64) for i, size in enumerate(sizes)])
    return _stack_images(for_image, scores, "propose")
