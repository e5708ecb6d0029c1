"""The deformable ops as ONNX graphs around `GridSample`.

A form cannot see the opset that was asked for, so the convolution does without `DeformConv`, which opset 18
and many runtimes lack.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from roiops._onnx.nodes import node, onnx_form
from roiops._ops.deformable.ms_deform_attn import points_on_levels
from roiops._runtime.native import work_dtype


def _pair(first: Any, second: Any, like: Tensor) -> Tensor:
    return torch.cat([like.new_full((1,), each, dtype=torch.int64) for each in (first, second)])


def _bilinear(maps: Tensor, size: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
    """Weighted samples `[N, C, A, B]` at `[N, A, B, 2]` positions in cells. They and `size` go as (x, y)."""
    on_axes = (positions > -1) & (positions < size)
    inside = on_axes[..., 0] & on_axes[..., 1]
    grid = (2 * torch.where(inside[..., None], positions, -3.0) + 1) / size - 1
    samples = grid_sample(maps.float(), grid.float(), align_corners=False)  # onnxruntime has no other type
    return samples.to(maps.dtype) * torch.where(inside, weights, 0.0)[:, None]


def _nearest(cells: Tensor, first: Tensor, size: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
    """The same from the `[N, C, S]` cells of all levels, for the one that begins at `first`."""
    known = ~(positions[..., 0].isnan() | positions[..., 1].isnan())
    whole = torch.where(known[..., None], positions, 0.0).clamp(min=0).minimum(size - 1).long()
    index = (first + whole[..., 1] * size[0].long() + whole[..., 0]).flatten(1)[:, None]
    found = cells.gather(2, index.expand(-1, cells.shape[1], -1)).unflatten(2, weights.shape[1:])
    return torch.where(known[:, None], found * weights[:, None], 0.0)


def _level(cells: Tensor, first: Tensor, shape: Tensor, sides: Sequence[Any]) -> Tensor:
    """One level's maps. torch's own slice and reshape would need to know the values in `shape`."""
    (maps, channels, _), (height, width), dtype = cells.shape, sides, cells.dtype
    bounds = first, first + shape[:1] * shape[1:], first.new_full((1,), 2)
    part = node("Slice", cells, *bounds, shape=(maps, channels, height * width), dtype=dtype)
    whole = torch.cat([_pair(maps, channels, shape), shape])
    return node("Reshape", part, whole, shape=(maps, channels, height, width), dtype=dtype)


@onnx_form
def ms_deform_attn(
    value: Tensor,
    locations: Tensor,
    weights: Tensor,
    shapes: Tensor | None,
    starts: Tensor | None,
    sizes: Sequence[int],
    points: Sequence[int] | None,
    discrete: bool,
) -> Tensor:
    dtype, (images, _, heads, channels) = work_dtype(value), value.shape
    counts = points_on_levels(weights, len(sizes) // 2 if shapes is None else int(shapes.shape[0]), points)
    cells = value.to(dtype).permute(0, 2, 3, 1).flatten(0, 1)
    locations = locations.to(dtype).flatten(3, -2).transpose(1, 2).flatten(0, 1)
    weights = weights.to(dtype).flatten(3).transpose(1, 2).flatten(0, 1)
    end, sums = value.new_zeros(1, dtype=torch.int64), []
    for level, count in enumerate(counts):
        sides: Sequence[Any] = sizes[2 * level : 2 * level + 2]
        shape = _pair(sides[0], sides[1], value) if shapes is None else shapes[level].long()
        first = end if starts is None else starts[level : level + 1].long()
        end, size = first + shape[:1] * shape[1:], torch.cat([shape[1:], shape[:1]]).to(dtype)
        if not count:
            continue
        scaled, factors = (each.narrow(2, sum(counts[:level]), count) for each in (locations * size, weights))
        if discrete:
            samples = _nearest(cells, first, size, scaled + 0.5, factors)
        else:
            sides = sides or [torch.sym_max(shape[axis].item(), 1) for axis in (0, 1)]
            samples = _bilinear(_level(cells, first, shape, sides), size, scaled - 0.5, factors)
        sums.append(samples.sum(dim=3))
    total = sum(sums[1:], sums[0]).reshape(images, heads * channels, weights.shape[1])
    return total.transpose(1, 2).to(value.dtype)


@onnx_form
def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    slope_at_edge: bool,
) -> Tensor:
    dtype, (images, channels, height, width) = work_dtype(input), input.shape
    kernel, pixels, taps = weight.shape[2:], offset.shape[2:], weight.shape[2] * weight.shape[3]
    heads, groups, area = offset.shape[1] // (2 * taps), channels // weight.shape[1], pixels[0] * pixels[1]
    rows, columns = (
        (torch.arange(count, device=input.device) * step - border).to(dtype)
        + (torch.arange(side, device=input.device) * spacing).to(dtype)[:, None]
        for side, count, step, border, spacing in zip(kernel, pixels, stride, padding, dilation, strict=True)
    )
    moves = offset.to(dtype).reshape(images * heads, *kernel, 2, *pixels)
    x, y = moves[:, :, :, 1] + columns[:, None], moves[:, :, :, 0] + rows[:, None, :, None]
    positions = torch.stack([each.reshape(-1, taps, area) for each in (x, y)], dim=3)
    factors = positions.new_ones(()) if mask is None else mask.to(dtype).reshape(-1, taps, area)
    maps = input.to(dtype).reshape(images * heads, channels // heads, height, width)
    samples = _bilinear(maps, _pair(width, height, input).to(dtype), positions, factors)
    depth = weight.shape[1] * taps
    out = weight.to(dtype).reshape(groups, -1, depth) @ samples.reshape(images, groups, depth, area)
    out = out.reshape(images, weight.shape[0], *pixels)
    return (out if bias is None else out + bias.to(dtype)[:, None, None]).to(input.dtype)
