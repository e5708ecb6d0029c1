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
from roiops._native import work_dtype
from roiops._pooling import Pyramid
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
    if like.dtype != torch.float64:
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


def batched_nms(
    boxes: Tensor, scores: Tensor, idxs: Tensor | None, iou_threshold: float, max_output: int | None = None
) -> Tensor:
    """The node sees boxes in order, with ranks for scores. In each class, the others' boxes score 0."""
    _checks.check_nms_limits(iou_threshold, max_output)
    count = boxes.shape[0]
    order = _by_falling_score(scores)
    boxes = boxes.float().index_select(0, order)
    width, height = boxes[:, 2] - boxes[:, 0], boxes[:, 3] - boxes[:, 1]
    proper = (width > 0) & (height > 0) & (width * height).isfinite()
    boxes = torch.where(proper[:, None], boxes, 0.0)  # the node would turn an inverted box round
    ranks = (count - torch.arange(count, device=boxes.device)).float()[None]
    if idxs is not None:
        ranks = torch.where(_class_members(idxs.index_select(0, order)), ranks, 0.0)
    # `symbolic` cannot make up a size that depends on the data, so this borrows one. No node reads its value.
    unknown = proper.nonzero().shape[0]
    selected = _node(
        "NonMaxSuppression",
        boxes[None],
        ranks[None],
        order.new_full((1,), count if max_output is None else max_output),
        boxes.new_full((1,), min(iou_threshold, 1.0)),
        boxes.new_full((1,), 0.5),
        shape=(unknown, 3),
        dtype=torch.int64,
    )[:, 2]
    marks = (torch.zeros_like(order), selected, selected + 1)
    kept = _node("ScatterElements", *marks, shape=(count,), dtype=torch.int64) > 0
    if idxs is not None and max_output is not None:
        kept = kept & (kept.long().cumsum(0) <= max_output)
    return order.index_select(0, kept.nonzero()[:, 0])


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, max_output: int | None = None) -> Tensor:
    return batched_nms(boxes, scores, None, iou_threshold, max_output)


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
