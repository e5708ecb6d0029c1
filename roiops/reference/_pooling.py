"""RoI pooling on one map and on pyramids, and the pasting of masks."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from types import ModuleType

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from roiops.reference._shared import Calls, IntPair, SampleInputs, pair, work_dtype


def _as_rois(boxes: Tensor | Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    if isinstance(boxes, Tensor):
        return boxes.detach().to(dtype)
    parts = [_as_rois(part, dtype) for part in boxes]
    return torch.cat(
        [torch.cat([torch.full_like(part[:, :1], i), part], dim=1) for i, part in enumerate(parts)]
    )


def _round_half_away(value: float) -> int:
    whole = math.floor(abs(Fraction(value)) + Fraction(1, 2))
    return -whole if value < 0 else whole


def _pool_bins(low: float, high: float, bins: int, size: int) -> list[slice]:
    start = _round_half_away(low)
    extent = max(_round_half_away(high) - start + 1, 1)
    edges = [(start + i * extent // bins, start - (-(i + 1) * extent // bins)) for i in range(bins)]
    return [slice(min(max(begin, 0), size), min(max(end, 0), size)) for begin, end in edges]


def _maximum(cells: Tensor) -> Tensor:
    """Over `[C, n]`: the first maximum, or the last NaN, as max_pool2d chooses."""
    if cells.shape[1] == 0:
        return cells.sum(dim=1)
    last_nan = cells.shape[1] - 1 - cells.isnan().flip(1).byte().argmax(dim=1)
    argmax = torch.where(cells.isnan().any(dim=1), last_nan, cells.argmax(dim=1))
    return cells.gather(1, argmax[:, None])[:, 0]


def _each_roi(
    pool: Callable[[Tensor, Tensor, int, int], Tensor],
    input: Tensor,
    boxes: Tensor,
    output_size: IntPair,
    spatial_scale: float,
    channels: int | None = None,
) -> Tensor:
    """`pool` takes an image, a box whose first four numbers are scaled, and the output's height and width."""
    bins_y, bins_x = map(int, pair(output_size))
    features, rois = input.to(work_dtype(input)), _as_rois(boxes, work_dtype(input))
    shape = (input.shape[1] if channels is None else channels, bins_y, bins_x)
    rows = [features[:0].sum() + features.new_empty((0, *shape))]  # keeps the graph when no RoI does
    scaled = torch.cat([rois[:, 1:5] * spatial_scale, rois[:, 5:]], dim=1)
    for image, box in zip(rois[:, 0].tolist(), scaled, strict=True):
        if box.isfinite().all():
            rows.append(pool(features[int(image)], box, bins_y, bins_x).reshape(1, *shape))
        else:
            rows.append(features.new_full((1, *shape), math.nan))
    return torch.cat(rows).to(input.dtype)


def roi_pool(input: Tensor, boxes: Tensor, output_size: IntPair, spatial_scale: float = 1.0) -> Tensor:
    def pool(plane: Tensor, box: Tensor, bins_y: int, bins_x: int) -> Tensor:
        x1, y1, x2, y2 = box.tolist()
        maxima = [
            _maximum(plane[:, along_y, along_x].flatten(1))
            for along_y in _pool_bins(y1, y2, bins_y, plane.shape[1])
            for along_x in _pool_bins(x1, x2, bins_x, plane.shape[2])
        ]
        return torch.stack(maxima, dim=1)

    return _each_roi(pool, input, boxes, output_size, spatial_scale)


def _bilinear_weights(at: Tensor, size: int) -> Tensor:
    """`[..., size]`: the weight of each cell along one axis of the map."""
    at, cell = at[..., None], torch.arange(size).to(at)
    return (1 - (at.clamp(0, size - 1) - cell).abs()).clamp(min=0) * ((at >= -1) & (at <= size))


def _align_weights(low: Tensor, high: Tensor, bins: int, size: int, ratio: int, aligned: bool) -> Tensor:
    """`[bins, size]`: the weight of each cell in each bin, along one axis."""
    start, end = (low - 0.5, high - 0.5) if aligned else (low, high)
    step = (end - start if aligned else (end - start).clamp(min=1)) / bins
    samples = ratio if ratio > 0 else max(math.ceil(step), 0)
    bin_index, sample = torch.arange(bins).to(low), torch.arange(samples).to(low)
    at = start + bin_index[:, None] * step + (sample + 0.5) * step / samples
    return _bilinear_weights(at, size).sum(dim=1) / max(samples, 1)


def _weighted_sums(values: Tensor, weights: Tensor) -> Tensor:
    """`[..., size]` to `[bins, ...]`, reading no cell of weight 0."""
    return torch.stack([(values[..., row != 0] * row[row != 0]).sum(dim=-1) for row in weights])


def roi_align(
    input: Tensor,
    boxes: Tensor,
    output_size: IntPair,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    def pool(plane: Tensor, box: Tensor, bins_y: int, bins_x: int) -> Tensor:
        along_y = _align_weights(box[1], box[3], bins_y, plane.shape[1], sampling_ratio, aligned)
        along_x = _align_weights(box[0], box[2], bins_x, plane.shape[2], sampling_ratio, aligned)
        return _weighted_sums(_weighted_sums(plane, along_x), along_y).permute(2, 0, 1)

    return _each_roi(pool, input, boxes, output_size, spatial_scale)


def _each_level(
    pool: Callable[..., Tensor],
    features: Sequence[Tensor],
    boxes: Tensor,
    scales: Sequence[float],
    canonical_scale: float,
    canonical_level: int,
) -> Tensor:
    boxes = _as_rois(boxes, work_dtype(features[0]))
    sides = boxes[:, 3:5] if boxes.shape[1] == 6 else boxes[:, 3:] - boxes[:, 1:3]  # rotated or axis-aligned
    side = sides.prod(dim=1).double().sqrt()
    wanted = canonical_level + (side / canonical_scale).log2() + 1e-6
    levels = (wanted[:, None] >= -wanted.new_tensor(scales[1:]).log2()).sum(dim=1)
    parts = [pool(level, boxes[levels == i], spatial_scale=scales[i]) for i, level in enumerate(features)]
    return torch.cat(parts)[levels.argsort(stable=True).argsort()]


def pyramid_roi_pool(
    features: Sequence[Tensor],
    boxes: Tensor,
    output_size: IntPair,
    scales: Sequence[float],
    canonical_scale: float = 224,
    canonical_level: int = 4,
) -> Tensor:
    pool = partial(roi_pool, output_size=output_size)
    return _each_level(pool, features, boxes, scales, canonical_scale, canonical_level)


def pyramid_roi_align(
    features: Sequence[Tensor],
    boxes: Tensor,
    output_size: IntPair,
    scales: Sequence[float],
    sampling_ratio: int = -1,
    aligned: bool = False,
    canonical_scale: float = 224,
    canonical_level: int = 4,
) -> Tensor:
    pool = partial(roi_align, output_size=output_size, sampling_ratio=sampling_ratio, aligned=aligned)
    return _each_level(pool, features, boxes, scales, canonical_scale, canonical_level)


def _rotation(degrees: float) -> complex:
    """cos + i·sin, exact at multiples of 90."""
    quarters, rest = divmod(math.fmod(degrees, 360), 90)
    return complex(math.cos(math.radians(rest)), math.sin(math.radians(rest))) * 1j ** int(quarters)


def _sample_offsets(side: Tensor, bins: int, ratio: int) -> Tensor:
    """`[bins, samples]` along one side, from the box's centre."""
    step = side / bins
    count = ratio if ratio > 0 else max(math.ceil(step), 0)
    bin_index, sample = torch.arange(bins).to(side), torch.arange(count).to(side)
    return -side / 2 + bin_index[:, None] * step + (sample + 0.5) * (step / max(count, 1))


def roi_align_rotated(
    input: Tensor, boxes: Tensor, output_size: IntPair, spatial_scale: float = 1.0, sampling_ratio: int = -1
) -> Tensor:
    def pool(plane: Tensor, box: Tensor, bins_y: int, bins_x: int) -> Tensor:
        v = _sample_offsets(box[3], bins_y, sampling_ratio)[:, None, :, None]
        u = _sample_offsets(box[2], bins_x, sampling_ratio)[None, :, None, :]
        rotation = _rotation(float(box[4]))
        x = (box[0] - 0.5 + v * rotation.imag + u * rotation.real).flatten(2).flatten(0, 1)  # [bins, samples]
        y = (box[1] - 0.5 + v * rotation.real - u * rotation.imag).flatten(2).flatten(0, 1)
        weights = _bilinear_weights(y, plane.shape[1]).mT @ _bilinear_weights(x, plane.shape[2])
        return _weighted_sums(plane.flatten(1), weights.flatten(1) / max(x.shape[1], 1)).T

    return _each_roi(pool, input, boxes, output_size, spatial_scale)


def pyramid_roi_align_rotated(
    features: Sequence[Tensor],
    boxes: Tensor,
    output_size: IntPair,
    scales: Sequence[float],
    sampling_ratio: int = -1,
    canonical_scale: float = 224,
    canonical_level: int = 4,
) -> Tensor:
    pool = partial(roi_align_rotated, output_size=output_size, sampling_ratio=sampling_ratio)
    return _each_level(pool, features, boxes, scales, canonical_scale, canonical_level)


def _weighted_bins(
    weights: Callable[[Tensor, Tensor, int, int], Tensor],
    input: Tensor,
    boxes: Tensor,
    output_size: IntPair,
    spatial_scale: float,
) -> Tensor:
    """`weights` takes an axis's two ends, bins and cells, and gives each cell's weight in each bin."""

    def pool(plane: Tensor, box: Tensor, bins_y: int, bins_x: int) -> Tensor:
        along_y = weights(box[1], box[3], bins_y, plane.shape[1])[:, None, :, None]
        along_x = weights(box[0], box[2], bins_x, plane.shape[2])[None, :, None, :]
        parts = plane.unflatten(0, (channels, bins_y, bins_x))
        return (torch.where(along_y * along_x != 0, parts, 0) * (along_y * along_x)).sum(dim=(3, 4))

    channels = input.shape[1] // int(math.prod(pair(output_size)))
    return _each_roi(pool, input, boxes, output_size, spatial_scale, channels)


def ps_roi_align(
    input: Tensor, boxes: Tensor, output_size: IntPair, spatial_scale: float = 1.0, sampling_ratio: int = -1
) -> Tensor:
    def weights(low: Tensor, high: Tensor, bins: int, size: int) -> Tensor:
        return _align_weights(low, high, bins, size, sampling_ratio, aligned=True)

    return _weighted_bins(weights, input, boxes, output_size, spatial_scale)


def ps_roi_pool(input: Tensor, boxes: Tensor, output_size: IntPair, spatial_scale: float = 1.0) -> Tensor:
    def weights(low: Tensor, high: Tensor, bins: int, size: int) -> Tensor:
        start, end = (
            low.new_tensor(_round_half_away(float(at.clamp(-(2.0**60), 2.0**60)))) for at in (low, high)
        )
        step = (end - start).clamp(min=1) / low.new_tensor(bins)
        edges, cell = torch.arange(bins + 1).to(low)[:, None] * step, torch.arange(size).to(low)
        inside = (cell >= start + edges[:-1].floor()) & (cell < start + edges[1:].ceil()) & (cell < size - 1)
        return inside.to(low) / inside.sum(dim=1, keepdim=True).clamp(min=1)

    return _weighted_bins(weights, input, boxes, output_size, spatial_scale)


def paste_masks(masks: Tensor, boxes: Tensor, image_size: IntPair) -> Tensor:
    height, width = map(int, pair(image_size))
    low, high = boxes.detach().to(work_dtype(boxes)).chunk(2, dim=1)
    half_size = (high - low) / 2 * ((masks.shape[-1] + 2) / masks.shape[-1])
    grown = torch.cat([(high + low) / 2 - half_size, (high + low) / 2 + half_size], dim=1)
    images = pad(masks[:, :, :0, :0], [0, width, 0, height])  # zeros that depend on `masks`, for autograd
    for index, box in enumerate(grown):
        if not box.isfinite().all():
            continue
        left, top, right, bottom = map(int, box)
        if max(left, 0) <= min(right, width - 1) and max(top, 0) <= min(bottom, height - 1):
            bordered = pad(masks[index, None].to(work_dtype(masks)), [1] * 4)
            resized = interpolate(bordered, (bottom - top + 1, right - left + 1), mode="bilinear")[0]
            images[index] = pad(resized, [left, width - 1 - right, top, height - 1 - bottom])
    return images


def _sample_calls(roiops: ModuleType, given: SampleInputs) -> Calls:
    (boxes, others), fine, sensitive, few = given.boxes, given.fine, given.sensitive, given.few
    half, half_sensitive = (x.half().contiguous(memory_format=torch.channels_last) for x in (fine, sensitive))
    images, levels, scales = given.classes[0, :few, None] % 2, [fine, given.coarse], [0.25, 0.125]
    rois, rotated = (torch.cat([images, x[0, :few]], dim=1) for x in (given.boxes, given.rotated))
    listed, rotated_list = ([x[0, :4], x[1, :3]] for x in (given.boxes, given.rotated))
    return {
        "roi_pool": [(fine, rois, 7, 0.25), (half, listed, (2, 3), 0.25), (fine, rois[:1], 2)],
        "roi_align": [(fine, rois, 7, 0.25), (half, listed, [2, 3], 0.25, 2, True), (fine, rois[:1], 2)],
        "pyramid_roi_pool": [(levels, rois, 2, scales, 20.0, 3), (levels, listed, (2, 3), scales)],
        "pyramid_roi_align": [(levels, rois, 2, scales, 2, True, 20.0, 3), (levels, listed, (2, 3), scales)],
        "roi_align_rotated": [(fine, rotated, 7, 0.25), (half, rotated_list, [2, 3], 0.25, 2)],
        "pyramid_roi_align_rotated": [
            (levels, rotated, 2, scales, 2, 20.0, 3),
            (levels, rotated_list, (2, 3), scales),
        ],
        "ps_roi_align": [(sensitive, rois, 2, 0.25), (half_sensitive, listed, (1, 4), 0.25, 2)],
        "ps_roi_pool": [(sensitive, rois, 2, 0.25), (half_sensitive, listed, [4, 1], 0.25)],
        "paste_masks": [
            (sensitive[0, :3, None, :5, :5].contiguous(), boxes[:3] / 8, (9, 7)),
            (half_sensitive[:, :1, :9, :9], others[:2].double(), 70),
        ],
        roiops.RoIPool((2, 3), 1): [(fine, rois), (fine, listed)],
        roiops.RoIAlign(2, 1, -1): [(fine, rois), (fine, listed)],
        roiops.MultiScaleRoIAlign(["a", "b"], 2, 2, canonical_scale=40): [
            ({"a": fine, "b": given.coarse}, listed, [(56, 68), (50, 60)])
        ],
        roiops.RoIAlignRotated(2, 1, -1): [(fine, rotated), (fine, rotated_list)],
        roiops.PSRoIAlign(2, 1, -1): [(sensitive, rois), (sensitive, listed)],
        roiops.PSRoIPool(2, 1): [(sensitive, rois), (sensitive, listed)],
    }
