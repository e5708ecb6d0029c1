"""RoIAlign in rotated boxes, on one map and on pyramids."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from roiops.reference._pooling import each_level, each_roi, weighted_sums


def _turn(degrees: float) -> complex:
    """cos + i·sin, exact at multiples of 90."""
    quarters, rest = divmod(math.fmod(degrees, 360), 90)
    return complex(math.cos(math.radians(rest)), math.sin(math.radians(rest))) * 1j ** int(quarters)


def _samples(side: Tensor, bins: int, ratio: int) -> Tensor:
    """`[bins, samples]` along one side, from the box's centre."""
    step = side / bins
    count = ratio if ratio > 0 else max(math.ceil(step), 0)
    bin_index, sample = torch.arange(bins).to(side), torch.arange(count).to(side)
    return -side / 2 + bin_index[:, None] * step + (sample + 0.5) * (step / max(count, 1))


def _nearness(at: Tensor, size: int) -> Tensor:
    """`[..., size]`: the weight of each cell along one axis of the map."""
    at, cell = at[..., None], torch.arange(size).to(at)
    return (1 - (at.clamp(0, size - 1) - cell).abs()).clamp(min=0) * ((at >= -1) & (at <= size))


def roi_align_rotated(
    input: Tensor,
    boxes: Tensor,
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
) -> Tensor:
    def pool(plane: Tensor, box: Tensor, bins_y: int, bins_x: int) -> Tensor:
        v = _samples(box[3], bins_y, sampling_ratio)[:, None, :, None]
        u = _samples(box[2], bins_x, sampling_ratio)[None, :, None, :]
        turn = _turn(float(box[4]))
        x = (box[0] - 0.5 + v * turn.imag + u * turn.real).flatten(2).flatten(0, 1)  # [bins, samples]
        y = (box[1] - 0.5 + v * turn.real - u * turn.imag).flatten(2).flatten(0, 1)
        weights = _nearness(y, plane.shape[1]).mT @ _nearness(x, plane.shape[2])
        return weighted_sums(plane.flatten(1), weights.flatten(1) / max(x.shape[1], 1)).T

    return each_roi(pool, input, boxes, output_size, spatial_scale)


def pyramid_roi_align_rotated(
    features: Sequence[Tensor],
    boxes: Tensor,
    output_size: int | Sequence[int],
    scales: Sequence[float],
    sampling_ratio: int = -1,
    canonical_scale: float = 224,
    canonical_level: int = 4,
) -> Tensor:
    def pool(level: Tensor, rois: Tensor, scale: float) -> Tensor:
        return roi_align_rotated(level, rois, output_size, scale, sampling_ratio)

    return each_level(pool, features, boxes, scales, canonical_scale, canonical_level)
