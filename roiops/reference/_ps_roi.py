"""Position-sensitive pooling."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from roiops.reference._pooling import align_weights, each_roi, round_away
from roiops.reference._shared import pair


def _weighted_bins(
    weights: Callable[[Tensor, Tensor, int, int], Tensor],
    input: Tensor,
    boxes: Tensor,
    output_size: int | Sequence[int],
    spatial_scale: float,
) -> Tensor:
    """`weights` takes an axis's two ends, bins and cells, and gives each cell's weight in each bin."""

    def pool(plane: Tensor, box: Tensor, bins_y: int, bins_x: int) -> Tensor:
        down = weights(box[1], box[3], bins_y, plane.shape[1])[:, None, :, None]
        across = weights(box[0], box[2], bins_x, plane.shape[2])[None, :, None, :]
        parts = plane.unflatten(0, (channels, bins_y, bins_x))
        return (torch.where(down * across != 0, parts, 0) * (down * across)).sum(dim=(3, 4))

    channels = input.shape[1] // int(math.prod(pair(output_size)))
    return each_roi(pool, input, boxes, output_size, spatial_scale, channels)


def ps_roi_align(
    input: Tensor,
    boxes: Tensor,
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
) -> Tensor:
    def weights(low: Tensor, high: Tensor, bins: int, size: int) -> Tensor:
        return align_weights(low, high, bins, size, sampling_ratio, aligned=True)

    return _weighted_bins(weights, input, boxes, output_size, spatial_scale)


def ps_roi_pool(
    input: Tensor, boxes: Tensor, output_size: int | Sequence[int], spatial_scale: float = 1.0
) -> Tensor:
    def weights(low: Tensor, high: Tensor, bins: int, size: int) -> Tensor:
        start, end = (low.new_tensor(round_away(float(at.clamp(-(2.0**60), 2.0**60)))) for at in (low, high))
        step = (end - start).clamp(min=1) / low.new_tensor(bins)
        edges, cell = torch.arange(bins + 1).to(low)[:, None] * step, torch.arange(size).to(low)
        inside = (cell >= start + edges[:-1].floor()) & (cell < start + edges[1:].ceil()) & (cell < size - 1)
        return inside.to(low) / inside.sum(dim=1, keepdim=True).clamp(min=1)

    return _weighted_bins(weights, input, boxes, output_size, spatial_scale)
