"""Multi-scale deformable attention, as in Deformable DETR."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from roiops import reference
from roiops._ops.deformable import shared
from roiops._runtime import checks, native
from roiops._runtime.registry import Function, register

torch.fx.wrap("shapes_as_tensor")
torch.fx.wrap("shapes_as_sizes")

MAX_POINTS = 2**12
_CELLS_PER_COORDINATE = 16  # transposing so many costs about as much as reading one, a channel at a time
Shapes = Tensor | list[tuple[int, int]] | list[list[int]]


def ms_deform_attn(
    value: Tensor,
    spatial_shapes: Shapes,
    locations: Tensor,
    weights: Tensor,
    points_per_level: list[int] | None = None,
    discrete: bool = False,
) -> Tensor:
    """For each query and head, a weighted sum of bilinear samples from the levels of a pyramid.

    Args:
        value: `[B, S, M, D]`, for `M` heads of `D` channels. The `S` cells are the levels one after another,
            each row by row.
        spatial_shapes: each level's height and width, as `L` pairs or an `[L, 2]` tensor on any device.
        locations: `[B, Q, M, L, P, 2]` or `[B, Q, M, K, 2]` as `(x, y)`, where 0 and 1 are a map's edges.
        weights: in the shape of `locations` without its last axis. They are used as they are given.
        points_per_level: how many of the `K` points lie on each level. By default each has `K / L`.
        discrete: read one cell for each point, as RT-DETRv2 can, and give `locations` no gradient.

    Returns:
        `[B, Q, M * D]`, in the dtype of `value`. What lies off a map adds 0.
    """
    shapes, sizes = shapes_as_tensor(spatial_shapes), shapes_as_sizes(spatial_shapes)
    arguments = (value, locations, weights, shapes, None, sizes, points_per_level, discrete)
    if torch.jit.is_scripting():
        return torch.ops.roiops.ms_deform_attn(*arguments)
    return forward_op(*arguments)


def shapes_as_tensor(shapes: Shapes) -> Tensor | None:
    if isinstance(shapes, Tensor):
        return shapes
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript must see this test alone)
        if torch.jit.is_tracing():  # sizes are tensors then, and cannot be recorded as a list of integers
            return torch.stack([torch.as_tensor(side) for side in _flattened(shapes)]).view(-1, 2)
    return None


def shapes_as_sizes(shapes: Shapes) -> list[int]:
    sizes: list[int] = []
    if not torch.jit.is_scripting():
        return sizes if isinstance(shapes, Tensor) or torch.jit.is_tracing() else _flattened(shapes)
    if isinstance(shapes, list[tuple[int, int]]):  # type: ignore[misc]
        for height, width in shapes:
            sizes += [height, width]
    elif isinstance(shapes, list[list[int]]):  # type: ignore[misc]
        for pair in shapes:
            sizes += pair
    return sizes


def _flattened(shapes: Any) -> list[Any]:
    try:
        return [side for height, width in shapes for side in (height, width)]
    except (TypeError, ValueError):
        raise TypeError(
            f"spatial_shapes must be a tensor or pairs of height and width, got {shapes!r}"
        ) from None


def _check(
    value: Tensor,
    locations: Tensor,
    weights: Tensor,
    shapes: Tensor | None,
    starts: Tensor | None,
    sizes: Sequence[int],
    points: Sequence[int] | None,
) -> list[int]:
    """Returns the number of points on each level."""
    checks.check_shape("value", value, ["B", "S", "M", "D"])
    images, _, heads, _ = value.shape
    levels = len(sizes) // 2 if shapes is None else shapes.shape[0] if shapes.dim() else 0
    if shapes is not None:
        checks.check_shape("spatial_shapes", shapes, ["L", 2], " as (height, width)")
        if shapes.is_floating_point():
            raise TypeError(f"spatial_shapes must hold integers, got {shapes.dtype}")
    if not 1 <= levels <= native.core.max_attention_levels or len(sizes) % 2:
        raise ValueError(
            f"spatial_shapes must have 1 to {native.core.max_attention_levels} levels, got {levels}"
        )
    if starts is not None:
        checks.check_shape(
            "level_start_index", starts, [levels], dtypes=frozenset([torch.int32, torch.int64])
        )
    each = [levels, "P"] if locations.dim() == 6 else ["K"]
    checks.check_shape("locations", locations, [images, "Q", heads, *each, 2], " as (x, y)")
    checks.check_shape("weights", weights, locations.shape[:-1], ", one for each location")
    for name, tensor in (("value", value), ("locations", locations), ("weights", weights)):
        checks.check_floats(name, tensor)
        checks.check_same_device(name, tensor, "value", value)
    return points_on_levels(weights, int(levels), points)


def points_on_levels(weights: Tensor, levels: int, points: Sequence[int] | None) -> list[int]:
    total = weights.shape[3] * (weights.shape[4] if weights.dim() == 5 else 1)
    even = [total // levels] * levels
    counts = even if points is None else list(points)
    if len(counts) != levels or checks.sizes_differ(sum(counts), total) or (points and min(points) < 0):
        raise ValueError(f"points_per_level must be {levels} counts that add up to {total}, got {points}")
    if points and weights.dim() == 5 and counts != even:
        raise ValueError(
            f"points_per_level must be {even} for weights of {list(weights.shape)}, got {points}"
        )
    return counts


@lru_cache(maxsize=64)
def _levels(
    cells: int, sizes: tuple[int, ...], starts: tuple[int, ...], *points: int
) -> list[tuple[int, int, int, int]]:
    """Each level's height, width, first cell and number of points."""
    pairs, levels, end = list(zip(sizes[::2], sizes[1::2], strict=True)), [], 0
    if not 1 <= min(sizes) <= max(sizes) <= shared.MAX_SIDE:
        raise ValueError(f"spatial_shapes must have sides of 1 to {shared.MAX_SIDE:,}, got {pairs}")
    for level, (height, width) in enumerate(pairs):
        first = starts[level] if starts else end
        levels.append((height, width, first, points[level]))
        end = first + height * width
        if starts and not 0 <= first < end <= cells:
            raise ValueError(f"level_start_index must place {pairs} within {cells} cells, got {list(starts)}")
    if not starts and end != cells:
        raise ValueError(f"spatial_shapes must add up to the {cells} cells of value, got {pairs}")
    return levels


def _prepared(
    value: Tensor,
    locations: Tensor,
    weights: Tensor,
    shapes: Tensor | None,
    starts: Tensor | None,
    sizes: Sequence[int],
    points: Sequence[int] | None,
    discrete: bool,
) -> dict[str, Any] | None:
    """The core's arguments, or None if there is nothing to read."""
    counts = _check(value, locations, weights, shapes, starts, sizes, points)
    (images, cells, heads, channels), queries, total = value.shape, weights.shape[1], sum(counts)
    shared.check_elements("value", value.shape)
    shared.check_elements("the output", (images, queries, heads, channels))
    shared.check_elements("locations", locations.shape)
    checks.check_at_most("the channels of a head", channels, shared.MAX_SIDE)
    checks.check_at_most("the points of a query and head", total, MAX_POINTS)
    if shapes is not None and native.uses_cuda(value) and native.uses_cuda(shapes):  # reading them would wait
        levels = [(0, 0, 0, count) for count in counts]
        shapes, starts = (
            x if x is None else native.dense(x.to(value.device), torch.int64) for x in (shapes, starts)
        )
    else:
        given = sizes if shapes is None else [side for pair in shapes.tolist() for side in pair]
        levels = _levels(cells, tuple(given), () if starts is None else tuple(starts.tolist()), *counts)
        shapes = starts = None
    if not (value.numel() and weights.numel()):
        return None
    return {
        "value": shared.with_adjacent_channels(value),
        "locations": shared.as_points(locations, value.dtype).contiguous().view(images, queries, heads, -1),
        "weights": shared.as_points(weights, value.dtype).contiguous().view(images, queries, heads, -1),
        "levels": levels,
        "shapes": shapes,
        "starts": starts,
        "discrete": discrete,
    }


def _output(value: Tensor, locations: Tensor, *rest: Any) -> Tensor:
    _check(value, locations, *rest[:5])
    return value.new_empty(value.shape[0], locations.shape[1], value.shape[2] * value.shape[3])


def _with_a_head_for_each_channel(value: Tensor, locations: Tensor, weights: Tensor, *rest: Any) -> Tensor:
    """Reads a value whose cells are adjacent in place. For a few points that beats transposing it."""
    _check(value, locations, weights, *rest[:4])
    shared.check_elements("value", value.shape)
    points = (each.repeat_interleave(value.shape[3], dim=2) for each in (locations, weights))
    return _attend(value.flatten(2)[..., None], *points, *rest)


def _attend(value: Tensor, locations: Tensor, *rest: Any) -> Tensor:
    if value.dim() == 4 and value.stride(1) == 1 < value.shape[3] and value.movedim(1, 3).is_contiguous():
        images, cells, heads, _ = value.shape
        if locations.numel() * _CELLS_PER_COORDINATE < images * cells * heads:
            return _with_a_head_for_each_channel(value, locations, *rest)
    arguments = _prepared(value, locations, *rest)
    (images, _, heads, channels), queries = value.shape, locations.shape[1]
    out = value.new_empty(images, queries, heads * channels)
    if arguments is None:
        return out.zero_()
    native.core.ms_deform_attn(**arguments, out=out.view(images, queries, heads, channels))
    return out


def _gradients(
    grad: Tensor, wanted: Sequence[bool], value: Tensor, locations: Tensor, *rest: Any
) -> list[Tensor]:
    _check(value, locations, *rest[:5])
    return shared.empty_gradients(wanted, value, locations, rest[0])


def _backward(
    grad: Tensor, wanted: Sequence[bool], value: Tensor, locations: Tensor, *rest: Any
) -> list[Tensor]:
    arguments = _prepared(value, locations, *rest)
    (images, _, heads, channels), queries, weights = value.shape, locations.shape[1], rest[0]
    shared.check_grad(grad, [images, queries, heads * channels], wanted, 3, value)
    if arguments is None:
        return [each.zero_() for each in shared.empty_gradients(wanted, value, locations, weights)]
    of_value = value.new_empty(value.shape) if wanted[0] else None
    of_locations, of_weights = (
        torch.empty_like(arguments[name]) if wanted[1] or wanted[2] else None
        for name in ("locations", "weights")
    )
    native.core.ms_deform_attn(
        **arguments,
        out=native.dense(grad, value.dtype).view(images, queries, heads, channels),
        backward=True,
        grad_value=of_value,
        grad_locations=of_locations,
        grad_weights=of_weights,
    )
    return shared.as_gradients(wanted, (value, locations, weights), (of_value, of_locations, of_weights))


def ms_deform_attn_in_torch(
    value: Tensor, locations: Tensor, weights: Tensor, shapes: Any, starts: Any, sizes: Any, *rest: Any
) -> Tensor:
    pairs = list(zip(sizes[::2], sizes[1::2], strict=True)) if shapes is None else shapes.tolist()
    if starts is not None:
        runs = zip(starts.tolist(), pairs, strict=True)
        value = torch.cat(
            [value[:, first : first + height * width] for first, (height, width) in runs], dim=1
        )
    return reference.ms_deform_attn(value, pairs, locations, weights, *rest)


# The levels' sizes come either as the tensor `shapes`, or flattened in `spatial_shapes`.
backward_op: Function = register(
    "ms_deform_attn_backward(Tensor grad, bool[] wanted, Tensor value, Tensor locations, Tensor weights,"
    " Tensor? shapes, Tensor? starts, SymInt[] spatial_shapes, int[]? points_per_level, bool discrete)"
    " -> Tensor[]",
    kernel=_backward,
    outputs=_gradients,
    gradient=shared.second_gradient(ms_deform_attn_in_torch),
    differentiable=["grad", "value", "locations", "weights"],
)
forward_op = register(
    "ms_deform_attn(Tensor value, Tensor locations, Tensor weights, Tensor? shapes, Tensor? starts,"
    " SymInt[] spatial_shapes, int[]? points_per_level, bool discrete) -> Tensor",
    kernel=_attend,
    outputs=_output,
    gradient=shared.gradient(backward_op, 3),
    differentiable=["value", "locations", "weights"],
)
