"""Pooling as ONNX graphs around `RoiAlign` and `MaxRoiPool`, and the pasting of masks."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from roiops._onnx.nodes import constant, node, onnx_form, ranking
from roiops._ops.pooling.paste_masks import resize_weights
from roiops._ops.pooling.roi_align import check_sampling
from roiops._ops.pooling.shared import AS_PYRAMID, Options, min_areas
from roiops._runtime.native import work_dtype
from roiops._runtime.registry import ONNX_FORMS, Function


def _on_each_level(
    pool: Callable[..., Tensor],
    features: list[Tensor],
    rois: Tensor,
    size: Sequence[int],
    scales: Sequence[float],
    min_cells: float,
    options: Options,
) -> Tensor:
    """`pool` takes one level, image indices, scaled boxes, the output size and `options`."""

    def on_level(index: int, rois: Tensor) -> Tensor:
        boxes = rois[:, 1:] * constant(scales[index], rois)
        finite = boxes.isfinite().all(dim=1, keepdim=True)
        pooled = pool(features[index], rois[:, 0], torch.where(finite, boxes, 0.0), size, **options)
        return torch.where(finite[..., None, None], pooled, math.nan).to(features[0].dtype)

    if "sampling_ratio" in options:
        check_sampling(options)
    areas, rois = min_areas(min_cells, *scales), rois.to(work_dtype(features[0]))
    if len(features) == 1:
        return on_level(0, rois)
    area = (rois[:, 3] - rois[:, 1]) * (rois[:, 4] - rois[:, 2])
    steps = [(area >= constant(least, area)).long() for least in areas[1:]]
    chosen = sum(steps[1:], steps[0])
    members = [(chosen == index).nonzero()[:, 0] for index in range(len(features))]
    parts = [on_level(index, rois.index_select(0, rows)) for index, rows in enumerate(members)]
    return torch.cat(parts).index_select(0, ranking(torch.cat(members), rois.shape[0], largest=False))


def _roi_align(
    level: Tensor, images: Tensor, boxes: Tensor, size: Sequence[int], sampling_ratio: int, aligned: bool
) -> Tensor:
    if sampling_ratio <= 0:  # or an inverted box would ask for a negative number of samples
        boxes = torch.cat([boxes[:, :2], torch.maximum(boxes[:, :2], boxes[:, 2:])], dim=1)
    return node(
        "RoiAlign",
        level.to(boxes.dtype),
        boxes,
        images.long(),
        shape=(boxes.shape[0], level.shape[1], *size),
        dtype=boxes.dtype,
        output_height=size[0],
        output_width=size[1],
        sampling_ratio=sampling_ratio,
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
    )


def _rounded(boxes: Tensor) -> Tensor:
    """As int64, with halves away from 0."""
    boxes = boxes.clamp(-(2.0**40), 2.0**40)
    whole = boxes.long()
    return whole + (2 * (boxes - whole.to(boxes.dtype))).long()


def _roi_pool(level: Tensor, images: Tensor, boxes: Tensor, size: Sequence[int]) -> Tensor:
    """The node would cut bins in floats, and read a cell too many. So each bin goes to it as a RoI."""
    cells = _rounded(boxes)
    top, bottom = _bin_cells(cells[:, 1:2], cells[:, 3:4], size[0])
    left, right = _bin_cells(cells[:, 0:1], cells[:, 2:3], size[1])
    columns = (images[:, None, None], left[:, None], top[..., None], right[:, None], bottom[..., None])
    # onnxruntime has no other type for this node.
    rois = torch.stack([column.float().expand(-1, *size) for column in columns], dim=3).reshape(-1, 5)
    shape = (rois.shape[0], level.shape[1], 1, 1)
    pooled = node("MaxRoiPool", level.float(), rois, shape=shape, dtype=rois.dtype, pooled_shape=[1, 1])
    return pooled.reshape(-1, *size, level.shape[1]).permute(0, 3, 1, 2).to(boxes.dtype)


def _bin_cells(first: Tensor, last: Tensor, bins: int) -> tuple[Tensor, Tensor]:
    """Each bin's first and last cell `[K, bins]`, from those of the RoIs `[K, 1]`."""
    edges = torch.arange(bins + 1, device=first.device) * ((last - first).clamp(min=0) + 1)
    starts, ends = (
        first + node("Div", part, part.new_full((1,), bins), shape=part.shape, dtype=part.dtype)
        for part in (edges[:, :-1], edges[:, 1:] - 1)
    )
    return starts.clamp(-1, 2**24), ends.clamp(-1, 2**24)


def _bins_as_rois(
    level: Tensor, images: Tensor, along_y: Tensor, along_x: Tensor, sampling_ratio: int
) -> Tensor:
    """Each bin goes to RoiAlign as a RoI, on an image made of its own channels. Edges are `[K, bins, 2]`."""
    size = (along_y.shape[1], along_x.shape[1])
    bins = size[0] * size[1]
    maps = level.unflatten(1, (-1, bins)).transpose(1, 2).flatten(0, 1)
    map_indices = images.long()[:, None] * bins + torch.arange(bins, device=level.device)
    edges = [along_x[:, None].expand(-1, *size, 2), along_y[:, :, None].expand(-1, *size, 2)]
    boxes = torch.stack(edges, dim=4).reshape(-1, 4)
    pooled = _roi_align(maps, map_indices.flatten(), boxes, (1, 1), sampling_ratio, True)
    return pooled.reshape(-1, *size, maps.shape[1]).permute(0, 3, 1, 2)


def _bin_offsets(extents: Tensor, bins: int) -> Tensor:
    """`[K, bins, 2]`: how far from the RoI's start each bin begins and ends."""
    steps = torch.arange(bins, device=extents.device)[:, None] + torch.arange(2, device=extents.device)
    return steps.to(extents.dtype) * (extents / bins)[:, None, None]


def _ps_roi_align(
    level: Tensor, images: Tensor, boxes: Tensor, size: Sequence[int], sampling_ratio: int
) -> Tensor:
    if sampling_ratio <= 0:  # rounding a bin's edges could change its number of samples
        bins = size[0] * size[1]
        every = _roi_align(level, images, boxes, size, sampling_ratio, True)
        own = torch.arange(bins, device=level.device) * (bins + 1)
        return every.unflatten(1, (-1, bins)).flatten(2).index_select(2, own).unflatten(2, size)
    along_y, along_x = (
        boxes[:, axis, None, None] + _bin_offsets(boxes[:, axis + 2] - boxes[:, axis], size[1 - axis])
        for axis in (1, 0)
    )
    return _bins_as_rois(level, images, along_y, along_x, sampling_ratio)


def _ps_roi_pool(level: Tensor, images: Tensor, boxes: Tensor, size: Sequence[int]) -> Tensor:
    """Adaptive samples of a box of whole cells fall on each of them once."""
    cells = _rounded(boxes).to(boxes.dtype)

    def edges(axis: int) -> Tensor:
        steps = _bin_offsets((cells[:, axis + 2] - cells[:, axis]).clamp(min=1), size[1 - axis])
        whole = torch.stack([steps[..., 0].floor(), steps[..., 1].ceil()], dim=2)
        return (cells[:, axis, None, None] + whole).clamp(min=0).clamp(max=level.shape[3 - axis] - 1)

    return _bins_as_rois(level, images, edges(1), edges(0), 0)


@onnx_form
def paste_masks(masks: Tensor, boxes: Tensor, size: Sequence[int]) -> Tensor:
    dtype = work_dtype(masks)
    along_y, along_x = resize_weights(boxes, masks.shape[-1], size, dtype)
    return (along_y @ masks.to(dtype) @ along_x.transpose(2, 3)).to(masks.dtype)


def _form(pool: Function, name: str, *arguments: Any) -> Tensor:
    return _on_each_level(pool, *AS_PYRAMID[name](arguments))


_NODES: dict[str, Function] = {
    "roi_align": _roi_align,
    "pyramid_roi_align": _roi_align,
    "roi_pool": _roi_pool,
    "pyramid_roi_pool": _roi_pool,
    "ps_roi_align": _ps_roi_align,
    "ps_roi_pool": _ps_roi_pool,
}
ONNX_FORMS.update({name: partial(_form, pool, name) for name, pool in _NODES.items()})
