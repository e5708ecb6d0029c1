"""The references of deformable attention and convolution."""

from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from roiops.reference._shared import Calls, IntPair, SampleInputs, pair, work_dtype


def _bilinear(maps: Tensor, y: Tensor, x: Tensor, weights: Tensor, slope_at_edge: bool = False) -> Tensor:
    """Weighted samples `[B, M, K, D]` of `[B, M, H, W, D]` maps, at `[B, M, K]` positions."""
    height, width, channels = maps.shape[2:]
    nearest = torch.minimum(y, x)
    inside = (nearest >= -1 if slope_at_edge else nearest > -1) & (y < height) & (x < width)
    y, x, weights = (torch.where(inside, each, 0.0) for each in (y, x, weights))
    top, left, total = y.detach().floor(), x.detach().floor(), maps.new_zeros(())
    for row, row_share in ((top, 1 - (y - top)), (top + 1, y - top)):
        for column, share in ((left, 1 - (x - left)), (left + 1, x - left)):
            on_map = inside & (row >= 0) & (row < height) & (column >= 0) & (column < width)
            cells = torch.where(on_map, row.long() * width + column.long(), 0)[..., None]
            values = maps.flatten(2, 3).gather(2, cells.expand(-1, -1, -1, channels))
            total = total + torch.where(on_map[..., None], values, 0.0) * (row_share * share)[..., None]
    return total * weights[..., None]


def _nearest(maps: Tensor, y: Tensor, x: Tensor, weights: Tensor) -> Tensor:
    height, width, channels = maps.shape[2:]
    known = ~(y.isnan() | x.isnan())
    rows, columns = (z.nan_to_num().clamp(0, size - 1).long() for z, size in ((y, height), (x, width)))
    values = maps.flatten(2, 3).gather(2, (rows * width + columns)[..., None].expand(-1, -1, -1, channels))
    no_slope = torch.where(torch.zeros_like(known), x + y, 0.0)
    return (
        torch.where(known[..., None], values, 0.0) * (torch.where(known, weights, 0.0) + no_slope)[..., None]
    )


def ms_deform_attn(
    value: Tensor,
    spatial_shapes: Tensor | Sequence[Sequence[int]],
    locations: Tensor,
    weights: Tensor,
    points_per_level: Sequence[int] | None = None,
    discrete: bool = False,
) -> Tensor:
    shapes = spatial_shapes.tolist() if isinstance(spatial_shapes, Tensor) else spatial_shapes
    dtype = work_dtype(value)
    locations, weights = (
        locations.to(dtype).flatten(3, -2).transpose(1, 2),
        weights.to(dtype).flatten(3).transpose(1, 2),
    )
    counts = list(points_per_level or [weights.shape[3] // len(shapes)] * len(shapes))
    levels = value.to(dtype).transpose(1, 2).split([height * width for height, width in shapes], dim=2)
    samples = []
    for (height, width), maps, at, factors in zip(
        shapes, levels, locations.split(counts, 3), weights.split(counts, 3), strict=True
    ):
        shift, read = (0.5, _nearest) if discrete else (-0.5, _bilinear)
        y, x = (at[..., 1] * height + shift).flatten(2), (at[..., 0] * width + shift).flatten(2)
        found = read(maps.unflatten(2, (height, width)), y, x, factors.flatten(2))
        samples.append(found.view(*factors.shape, value.shape[3]))
    return torch.cat(samples, dim=3).sum(dim=3).transpose(1, 2).flatten(2).to(value.dtype)


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntPair = 1,
    padding: IntPair = 0,
    dilation: IntPair = 1,
    mask: Tensor | None = None,
    *,
    slope_at_edge: bool = True,
) -> Tensor:
    dtype, kernel, pixels = work_dtype(input), weight.shape[2:], offset.shape[2:]
    moves = offset.to(dtype).unflatten(1, (-1, *kernel, 2))  # [N, G, kh, kw, 2, H', W']
    rows, columns = (
        torch.arange(taps, device=input.device)[:, None] * spacing
        + torch.arange(count, device=input.device) * step
        - border
        for taps, count, step, border, spacing in zip(
            kernel, pixels, pair(stride), pair(padding), pair(dilation), strict=True
        )
    )
    y, x = moves[:, :, :, :, 0] + rows[:, None, :, None], moves[:, :, :, :, 1] + columns[:, None, :]
    factors = torch.ones_like(y) if mask is None else mask.to(dtype).reshape(y.shape)
    maps = input.to(dtype).unflatten(1, (moves.shape[1], -1)).movedim(2, -1)
    samples = _bilinear(maps, y.flatten(2), x.flatten(2), factors.flatten(2), slope_at_edge)
    groups = input.shape[1] // weight.shape[1]
    samples = samples.mT.reshape(len(input), groups, weight[0].numel(), pixels.numel())
    out = (
        (weight.to(dtype).reshape(groups, -1, weight[0].numel()) @ samples).flatten(1, 2).unflatten(2, pixels)
    )
    return (out if bias is None else out + bias.to(dtype)[:, None, None]).to(input.dtype)


def _sample_calls(roiops: ModuleType, given: SampleInputs) -> Calls:
    generator, channels = torch.Generator().manual_seed(given.count), given.fine.shape[1]

    def centred(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator) - 0.5

    shapes, value = [(14, 17), (7, 9)], centred(2, 14 * 17 + 7 * 9, 2, channels)
    locations, weights = centred(2, given.few, 2, 2, 3, 2) * 1.2 + 0.5, centred(2, given.few, 2, 2, 3)
    maps, offset, mask = given.coarse, centred(2, 18, 7, 9) * 4, centred(2, 9, 7, 9) + 0.5
    twice, weight = torch.cat([maps, -maps], dim=1), centred(4, channels, 3, 3) / channels
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        module = roiops.DeformConv2d(channels, 4, 3, padding=1)
    return {
        "ms_deform_attn": [
            (value, shapes, locations, weights),
            (value.half(), torch.tensor(shapes), locations.flatten(3, 4), weights.flatten(3), [2, 4], True),
        ],
        "deform_conv2d": [
            (maps, offset, weight, centred(4), 1, 1, 1, mask),
            (
                twice.double(),
                centred(2, 24, 3, 7) * 4,
                weight[..., :2].double().contiguous(),
                None,
                (2, 1),
                0,
                [1, 2],
            ),
        ],
        module: [(maps, offset, mask), (maps, offset)],
    }
