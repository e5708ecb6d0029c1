"""Each op as standard ONNX nodes, for `torch.onnx.export`. The functions take the registered ops' arguments.

They only ever see the exporter's fake tensors. What they add around a node makes it keep the op's contract.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from roiops import _checks, reference
from roiops._boxes import MAX_LOG_GROWTH
from roiops._match_boxes import check_thresholds
from roiops._native import result_dtype, work_dtype
from roiops._pooling import Pyramid
from roiops._propose import check_settings
from roiops._roi_align import checked_ratio


def _node(name: str, *inputs: Tensor, shape: Sequence[Any], dtype: torch.dtype, **attributes: Any) -> Tensor:
    return torch.onnx.ops.symbolic(name, inputs, attributes, dtype=dtype, shape=shape)


def _ranking(values: Tensor, count: int, largest: bool) -> Tensor:
    """The indices that sort `count` values. TopK puts the lower index first on ties."""
    return torch.onnx.ops.symbolic_multi_out(
        "TopK",
        (values, values.new_full((1,), count, dtype=torch.int64)),
        {"largest": int(largest)},
        dtypes=(values.dtype, torch.int64),
        shapes=((count,), (count,)),
    )[1]


def _constant(value: float, like: Tensor) -> Tensor | float:
    """The exporter rounds Python floats to float32, but keeps integers and powers of two."""
    if like.dtype != torch.float64 or math.isinf(value):
        return value
    fraction, exponent = math.frexp(value)
    return like.new_full((1,), int(fraction * 2**53), dtype=torch.int64).double() * 2.0**-53 * 2.0**exponent


def _max_node(level: Tensor, images: Tensor, boxes: Tensor, size: Sequence[int]) -> Tensor:
    rois = torch.cat([images[:, None], boxes], dim=1).float()  # onnxruntime has no other type for this node
    shape = (boxes.shape[0], level.shape[1], *size)
    pooled = _node("MaxRoiPool", level.float(), rois, shape=shape, dtype=rois.dtype, pooled_shape=list(size))
    return pooled.to(boxes.dtype)


def _align_node(
    level: Tensor, images: Tensor, boxes: Tensor, size: Sequence[int], ratio: int, aligned: bool
) -> Tensor:
    if ratio == 0:  # or an inverted box would ask for a negative number of samples
        boxes = torch.cat([boxes[:, :2], torch.maximum(boxes[:, :2], boxes[:, 2:])], dim=1)
    return _node(
        "RoiAlign",
        level.to(boxes.dtype),
        boxes,
        images.long(),
        shape=(boxes.shape[0], level.shape[1], *size),
        dtype=boxes.dtype,
        output_height=size[0],
        output_width=size[1],
        sampling_ratio=ratio,
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
    )


def _pool(
    node: Callable[..., Tensor], features: list[Tensor], rois: Tensor, size: Sequence[int], pyramid: Pyramid
) -> Tensor:
    def on_level(index: int, rois: Tensor) -> Tensor:
        boxes = rois[:, 1:] * _constant(pyramid.scales[index], rois)
        finite = boxes.isfinite().all(dim=1, keepdim=True)
        pooled = node(features[index], rois[:, 0], torch.where(finite, boxes, 0.0), size)
        return torch.where(finite[..., None, None], pooled, math.nan).to(features[0].dtype)

    pyramid.check()
    rois = rois.to(work_dtype(features[0].dtype))
    if len(features) == 1:
        return on_level(0, rois)
    area = (rois[:, 3] - rois[:, 1]) * (rois[:, 4] - rois[:, 2])
    steps = [(area >= _constant(least, area)).long() for least in pyramid.min_areas()[1:]]
    chosen = sum(steps[1:], steps[0])
    members = [(chosen == index).nonzero()[:, 0] for index in range(len(features))]
    parts = [on_level(index, rois.index_select(0, rows)) for index, rows in enumerate(members)]
    return torch.cat(parts).index_select(0, _ranking(torch.cat(members), rois.shape[0], largest=False))


def pyramid_roi_pool(
    features: list[Tensor], rois: Tensor, size: Sequence[int], scales: Sequence[float], min_cells: float
) -> Tensor:
    return _pool(_max_node, features, rois, size, Pyramid(scales, min_cells))


def pyramid_roi_align(
    features: list[Tensor],
    rois: Tensor,
    size: Sequence[int],
    scales: Sequence[float],
    min_cells: float,
    ratio: int,
    aligned: bool,
) -> Tensor:
    node = partial(_align_node, ratio=checked_ratio(ratio), aligned=aligned)
    return _pool(node, features, rois, size, Pyramid(scales, min_cells))


def roi_pool(input: Tensor, rois: Tensor, size: Sequence[int], scale: float) -> Tensor:
    return pyramid_roi_pool([input], rois, size, [scale], 1.0)


def roi_align(
    input: Tensor, rois: Tensor, size: Sequence[int], scale: float, ratio: int, aligned: bool
) -> Tensor:
    return pyramid_roi_align([input], rois, size, [scale], 1.0, ratio, aligned)


def _by_falling_score(scores: Tensor) -> Tensor:
    count = scores.shape[0]
    if not scores.is_floating_point():
        return _ranking(scores.long(), count, largest=True)
    scores = scores.to(work_dtype(scores.dtype))
    missing = scores.isnan()
    order = _ranking(torch.where(missing, -math.inf, scores), count, largest=True)
    return order.index_select(0, _ranking(missing.long().index_select(0, order), count, largest=False))


def _class_members(idxs: Tensor) -> Tensor:
    """`[classes, N]`, with a row for each id that occurs, so that the ids' size does not matter."""
    if not idxs.is_floating_point():
        return idxs.long().unique()[:, None] == idxs.long()
    ids = idxs.to(work_dtype(idxs.dtype))
    missing = ids.isnan()
    return torch.cat([torch.where(missing, 0.0, ids).unique()[:, None] == ids, missing[None]])


def _survivors(
    boxes: Tensor, entered: Tensor | None, members: Tensor | None, iou_threshold: float, most: int | None
) -> Tensor:
    """Which of `boxes`, given best first, NMS keeps: up to `most` in each row of `members`.

    The node sees ranks for scores. Boxes of other classes, and those that have not `entered`, score 0.
    """
    count, boxes = boxes.shape[0], boxes.float()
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
    selected = _node(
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
    return _node("ScatterElements", *marks, shape=(count,), dtype=torch.int64) > 0


def batched_nms(
    boxes: Tensor, scores: Tensor, idxs: Tensor | None, iou_threshold: float, max_output: int | None = None
) -> Tensor:
    _checks.check_nms_limits(iou_threshold, max_output)
    order = _by_falling_score(scores)
    members = None if idxs is None else _class_members(idxs.index_select(0, order))
    kept = _survivors(boxes.index_select(0, order), None, members, iou_threshold, max_output)
    if idxs is not None and max_output is not None:
        kept = kept & (kept.long().cumsum(0) <= max_output)
    return order.index_select(0, kept.nonzero()[:, 0])


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, max_output: int | None = None) -> Tensor:
    return batched_nms(boxes, scores, None, iou_threshold, max_output)


def _first_kept(kept: Tensor, length: int) -> Tensor:
    """`[length]`: the places that `kept` marks, counted from 1 and padded with 0."""
    slots = kept.long().cumsum(0)
    slots = torch.where(kept & (slots <= length), slots, 0)  # slot 0 takes the rest
    marks = (slots.new_zeros(length + 1), slots, torch.arange(1, kept.shape[0] + 1, device=kept.device))
    return _node("ScatterElements", *marks, shape=(length + 1,), dtype=torch.int64, reduction="max")[1:]


def _rows_at(places: Tensor, values: Tensor, padding: int) -> Tensor:
    """The rows of `values` that `_first_kept` names."""
    return torch.cat([values.new_full((1, *values.shape[1:]), padding), values]).index_select(0, places)


def _each_image(lower: Callable[[int], tuple[Tensor, ...]], scores: Tensor, op: str) -> tuple[Tensor, ...]:
    images = scores.shape[0]
    if not isinstance(images, int) or images == 0:
        raise ValueError(f"{op} needs a fixed batch size of 1 or more in ONNX, got {images}")
    return tuple(torch.stack(parts) for parts in zip(*map(lower, range(images)), strict=True))


def padded_nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    max_output: int,
    idxs: Tensor | None = None,
    score_threshold: float | None = None,
) -> tuple[Tensor, ...]:
    def for_image(image: int) -> tuple[Tensor, ...]:
        order, entered = _by_falling_score(scores[image]), None
        if score_threshold is not None:
            dtype = work_dtype(scores.dtype) if scores.is_floating_point() else torch.float64
            values = scores[image].to(dtype).index_select(0, order)
            entered = values > _constant(score_threshold, values)
        members = None if idxs is None else _class_members(idxs[image].index_select(0, order))
        kept = _survivors(boxes[image].index_select(0, order), entered, members, iou_threshold, max_output)
        places = _first_kept(kept, max_output)
        return _rows_at(places, order, -1), (places > 0).long().sum()

    _checks.check_nms_limits(iou_threshold, max_output)
    if score_threshold is not None and math.isnan(score_threshold):
        raise ValueError("score_threshold must be a number or None, got nan")
    return _each_image(for_image, scores, "padded_nms")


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
        large = boxes[:, 2:] - boxes[:, :2] >= _constant(min_size, boxes)
        kept = _survivors(boxes, large[:, 0] & large[:, 1], members, iou_threshold, post_nms)
        places, values = _first_kept(kept, post_nms), scores[image].index_select(0, order)
        return _rows_at(places, boxes, 0), _rows_at(places, values, 0), (places > 0).long().sum()

    check_settings(pre_nms, post_nms, iou_threshold, min_size)
    sizes = [anchors.shape[0]] if level_sizes is None else level_sizes
    if _checks.differ(sum(sizes), anchors.shape[0]):
        raise ValueError(f"level_sizes must add up to {anchors.shape[0]} anchors, got {sizes}")
    levels = torch.cat([scores.new_full((size,), i, dtype=torch.int64) for i, size in enumerate(sizes)])
    return _each_image(for_image, scores, "propose")


def match_boxes(boxes: Tensor, truth: Tensor, low: float, high: float, keep_best: bool) -> Tensor:
    """Each side gains a point, which overlaps nothing, so that no maximum is over an empty axis."""
    check_thresholds(low, high)
    dtype = result_dtype(boxes, truth)
    iou = box_iou(*(torch.cat([x.to(dtype), x.new_zeros((1, 4), dtype=dtype)]) for x in (truth, boxes)))
    overlap, index = iou.amax(dim=0), iou.argmax(dim=0)
    matched = overlap >= _constant(high, iou)
    if keep_best:
        matched = matched | ((iou == iou.amax(dim=1, keepdim=True)) & (iou > 0)).any(dim=0)
    labels = torch.where(matched, index, (overlap < _constant(low, iou)).long() - 2)
    return torch.where(index < truth.shape[0], labels, -1)[:-1]


def grid_anchors(base: Tensor, grid_size: Sequence[int], stride: Sequence[float], offset: float) -> Tensor:
    _checks.check_grid_steps(stride, offset)
    return reference.grid_anchors(base, grid_size, stride, offset)


def box_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    return reference.box_iou(boxes1, boxes2)


def _coding_terms(values: Tensor, anchors: Tensor, weights: Sequence[float]) -> tuple[Tensor, ...]:
    """`values` as `[N, K, 4]`, the anchors' centres and sizes as `[N, 1, 2]`, and the weights.

    The references will not do here: torch 2.11 cannot take on a constant tensor at this stage.
    """
    _checks.check_positive("weights", weights)
    dtype = work_dtype(torch.float64 if anchors.dtype == torch.float64 else values.dtype)
    values, anchors = values.to(dtype), anchors.to(dtype)[:, None]
    size, one = anchors[..., 2:] - anchors[..., :2], values.new_ones(1)
    factors = torch.cat([one * _constant(weight, one) for weight in weights])
    return values.flatten(1).unflatten(1, (-1, 4)), anchors[..., :2] + size / 2, size, factors


def encode_boxes(boxes: Tensor, anchors: Tensor, weights: Sequence[float]) -> Tensor:
    corners, anchor_centre, anchor_size, factors = _coding_terms(boxes, anchors, weights)
    size = corners[..., 2:] - corners[..., :2]
    shift = (corners[..., :2] + size / 2 - anchor_centre) / anchor_size
    return (torch.cat([shift, (size / anchor_size).log()], dim=2) * factors).reshape(boxes.shape)


def decode_boxes(deltas: Tensor, anchors: Tensor, weights: Sequence[float]) -> Tensor:
    steps, anchor_centre, anchor_size, factors = _coding_terms(deltas, anchors, weights)
    steps, most = steps / factors, _constant(MAX_LOG_GROWTH, steps)
    centre = steps[..., :2] * anchor_size + anchor_centre
    reach = torch.where(steps[..., 2:] > most, most, steps[..., 2:]).exp() * anchor_size / 2
    return torch.cat([centre - reach, centre + reach], dim=2).reshape(deltas.shape)
