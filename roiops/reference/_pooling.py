"""RoI pooling, on one map and on pyramids."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import torch
from torch import Tensor

from roiops.reference._shared import as_rois, pair, work


def round_away(value: float) -> int:
    whole = math.floor(abs(Fraction(value)) + Fraction(1, 2))
    return -whole if value < 0 else whole


def _pool_bins(low: float, high: float, bins: int, size: int) -> list[slice]:
    start = round_away(low)
    extent = max(round_away(high) - start + 1, 1)
    edges = [(start + i * extent // bins, start - (-(i + 1) * extent // bins)) for i in range(bins)]
    return [slice(min(max(begin, 0), size), min(max(end, 0), size)) for begin, end in edges]


def _maximum(cells: Tensor) -> Tensor:
    """Over `[C, n]`: the first maximum, or the last NaN, as max_pool2d chooses."""
    if cells.shape[1] == 0:
        return cells.sum(dim=1)
    last_nan = cells.shape[1] - 1 - cells.isnan().flip(1).byte().argmax(dim=1)
    winner = torch.where(cells.isnan().any(dim=1), last_nan, cells.argmax(dim=1))
    return cells.gather(1, winner[:, None])[:, 0]


def each_roi(
    pool: Callable[[Tensor, Tensor, int, int], Tensor],
    input: Tensor,
    boxes: Tensor,
    output_size: int | Sequence[int],
    spatial_scale: float,
    channels: int | None = None,
) -> Tensor:
    """`pool` takes an image, a box whose first four numbers are scaled, and the bins down and across."""
    bins_y, bins_x = map(int, pair(output_size))
    features, rois = input.to(work(input)), as_rois(boxes, work(input))
    shape = (input.shape[1] if channels is None else channels, bins_y, bins_x)
    rows = [features[:0].sum() + features.new_empty((0, *shape))]  # keeps the graph when no RoI does
    scaled = torch.cat([rois[:, 1:5] * spatial_scale, rois[:, 5:]], dim=1)
    for image, box in zip(rois[:, 0].tolist(), scaled, strict=True):
        if box.isfinite().all():
            rows.append(pool(features[int(image)], box, bins_y, bins_x).reshape(1, *shape))
        else:
            rows.append(features.new_full((1, *shape), math.nan))
    return torch.cat(rows).to(input.dtype)


def roi_pool(
    input: Tensor, boxes: Tensor, output_size: int | Sequence[int], spatial_scale: float = 1.0
) -> Tensor:
    def pool(plane: Tensor, box: Tensor, bins_y: int, bins_x: int) -> Tensor:
        x1, y1, x2, y2 = box.tolist()
        maxima = [
            _maximum(plane[:, down, across].flatten(1))
            for down in _pool_bins(y1, y2, bins_y, plane.shape[1])
            for across in _pool_bins(x1, x2, bins_x, plane.shape[2])
        ]
        return torch.stack(maxima, dim=1)

    return each_roi(pool, input, boxes, output_size, spatial_scale)


def align_weights(low: Tensor, high: Tensor, bins: int, size: int, ratio: int, aligned: bool) -> Tensor:
    """`[bins, size]`: the weight of each cell in each bin, along one axis."""
    start, end = (low - 0.5, high - 0.5) if aligned else (low, high)
    step = (end - start if aligned else (end - start).clamp(min=1)) / bins
    samples = ratio if ratio > 0 else max(math.ceil(step), 0)
    bin_index, sample, cell = (torch.arange(n).to(low) for n in (bins, samples, size))
    at = (start + bin_index[:, None] * step + (sample + 0.5) * step / samples)[..., None]
    nearness = (1 - (at.clamp(0, size - 1) - cell).abs()).clamp(min=0)
    return (nearness * ((at >= -1) & (at <= size))).sum(dim=1) / max(samples, 1)


def weighted_sums(values: Tensor, weights: Tensor) -> Tensor:
    """`[..., size]` to `[bins, ...]`, reading no cell of weight 0."""
    return torch.stack([(values[..., row != 0] * row[row != 0]).sum(dim=-1) for row in weights])


def roi_align(
    input: Tensor,
    boxes: Tensor,
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    def pool(plane: Tensor, box: Tensor, bins_y: int, bins_x: int) -> Tensor:
        down = align_weights(box[1], box[3], bins_y, plane.shape[1], sampling_ratio, aligned)
        across = align_weights(box[0], box[2], bins_x, plane.shape[2], sampling_ratio, aligned)
        return weighted_sums(weighted_sums(plane, across), down).permute(2, 0, 1)

    return each_roi(pool, input, boxes, output_size, spatial_scale)


def each_level(
    pool: Callable[[Tensor, Tensor, float], Tensor],
    features: Sequence[Tensor],
    boxes: Tensor,
    scales: Sequence[float],
    canonical_scale: float,
    canonical_level: int,
) -> Tensor:
    boxes = as_rois(boxes, work(features[0]))
    sides = boxes[:, 3:5] if boxes.shape[1] == 6 else boxes[:, 3:] - boxes[:, 1:3]  # rotated or upright
    side = sides.prod(dim=1).double().sqrt()
    wanted = canonical_level + (side / canonical_scale).log2() + 1e-6
    levels = (wanted[:, None] >= -wanted.new_tensor(scales[1:]).log2()).sum(dim=1)
    parts = [pool(level, boxes[levels == i], scales[i]) for i, level in enumerate(features)]
    return torch.cat(parts)[levels.argsort(stable=True).argsort()]


def pyramid_roi_pool(
    features: Sequence[Tensor],
    boxes: Tensor,
    output_size: int | Sequence[int],
    scales: Sequence[float],
    canonical_scale: float = 224,
    canonical_level: int = 4,
) -> Tensor:
    def pool(level: Tensor, rois: Tensor, scale: float) -> Tensor:
        return roi_pool(level, rois, output_size, scale)

    return each_level(pool, features, boxes, scales, canonical_scale, canonical_level)


def pyramid_roi_align(
    features: Sequence[Tensor],
    boxes: Tensor,
    output_size: int | Sequence[int],
    scales: Sequence[float],
    sampling_ratio: int = -1,
    aligned: bool = False,
    canonical_scale: float = 224,
    canonical_level: int = 4,
) -> Tensor:
    def pool(level: Tensor, rois: Tensor, scale: float) -> Tensor:
        return roi_align(level, rois, output_size, scale, sampling_ratio, aligned)

    return each_level(pool, features, boxes, scales, canonical_scale, canonical_level)
