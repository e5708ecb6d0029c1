"""What all pooling ops share. One map is a pyramid of one level."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, float32, strided

from roiops._runtime import checks, native
from roiops._runtime.native import dense, work_dtype
from roiops._runtime.registry import Function, register
from roiops._runtime.signature import parameters

MAX_BINS = 2**14  # along one side of the output
MAX_SIDE = 2**24  # images, channels, rows or columns: float32 counts exactly up to here
MAX_CELLS = 2**32 - 1  # in one channel of one image, over all levels: the argmax is 32 bits
# As `min_cells`, this says that the first column of a RoI is `image * max_levels + level`.
LEVELS_GIVEN = -math.inf


@dataclass(frozen=True)
class Kind:
    """The columns of an op's RoIs, and how its input channels map to output channels."""

    columns: tuple[str, ...] = ("image", "x1", "y1", "x2", "y2")
    position_sensitive: bool = False  # each bin of each output channel reads a channel of its own


AXIS_ALIGNED = Kind()
Ints = Sequence[int]
Floats = Sequence[float]
Options = dict[str, Any]  # an op's own arguments, under the names that its schema and the core give them
AS_PYRAMID: dict[str, Function] = {}  # by op: from its arguments to those of `register_forward`'s functions


@lru_cache(maxsize=256)
def min_areas(min_cells: float, *scales: float) -> list[float]:
    """A box goes to the last level on which it is at least `min_cells` across, or else to the first."""
    checks.check_positive("spatial_scale" if len(scales) == 1 else "scales", scales)
    if min_cells == LEVELS_GIVEN:
        return [LEVELS_GIVEN] * len(scales)
    if any(finer <= coarser for finer, coarser in pairwise(scales)):
        raise ValueError(f"scales must fall from the finest level to the coarsest, got {list(scales)}")
    checks.check_positive("min_cells (canonical_scale / 2**canonical_level)", [min_cells])
    sides = [min_cells / scale * 2**-1e-6 for scale in scales]  # torchvision's slack, for boxes on a boundary
    return [side * side for side in sides]


def layout_of(features: Sequence[Tensor]) -> tuple[list[int], bool]:
    """A backward op's `sizes` (the batch, then each level's height and width) and `channels_last`."""
    sizes = [0]
    for level in features:
        sizes[0], _, height, width = level.shape
        sizes += height, width
    return sizes, bool(features[0].stride()[1] == 1)


def _check_values(name: str, shape_name: str, tensor: Tensor) -> None:
    if tensor.ndim != 4:
        raise ValueError(f"{name} must be {shape_name}, got {list(tensor.shape)}")
    if tensor.dtype not in native.FLOATS or tensor.layout is not strided:
        checks.check_floats(name, tensor)


def _count_rois(rois: Tensor, name: str, values: Tensor, levels: int, scales: Floats, kind: Kind) -> int:
    shape = rois.shape
    if len(shape) != 2 or shape[1] != len(kind.columns):
        needed = f"[K, {len(kind.columns)}] as ({', '.join(kind.columns)})"
        raise ValueError(f"boxes must be {needed}, got {list(shape)}")
    checks.check_real("boxes", rois)
    checks.check_same_device("boxes", rois, name, values)
    if len(scales) != levels:
        raise ValueError(f"scales must have an entry for each of the {levels} levels, got {scales}")
    return shape[0]


def check_sizes(shapes: Sequence[Ints], roi_count: int) -> None:
    """The documented limits, which can only be checked once no size is dynamic."""
    checks.check_at_most("the number of boxes", roi_count, checks.MAX_BOXES)
    for shape in shapes:
        checks.check_at_most("each dimension of input", max(shape), MAX_SIDE)
        if min(shape[0], shape[2], shape[3]) < (1 if roi_count else 0):
            raise ValueError(
                f"input must have at least one image and one cell to pool from, got {list(shape)}"
            )
    checks.check_at_most("the height times the width of input", sum(s[2] * s[3] for s in shapes), MAX_CELLS)


def _output_shape(
    features: list[Tensor], rois: Tensor, size: Ints, scales: Floats, kind: Kind
) -> tuple[int, int, int, int]:
    if not 1 <= (levels := len(features)) <= native.core.max_levels:
        raise ValueError(f"features must be 1 to {native.core.max_levels} maps, got {levels}")
    first = features[0]
    _check_values("input" if levels == 1 else "features[0]", "[N, C, H, W]", first)
    images, channels, _, _ = first.shape
    for index in range(1, levels):
        name, level = f"features[{index}]", features[index]
        _check_values(name, "[N, C, H, W]", level)
        checks.check_same_device(name, level, "features[0]", first)
        if level.dtype != first.dtype:
            raise TypeError(f"{name} must have the dtype of features[0] ({first.dtype}), got {level.dtype}")
        if (shape := level.shape)[0] != images or shape[1] != channels:
            needed = f"the images and channels of features[0] ({[images, channels]})"
            raise ValueError(f"{name} must have {needed}, got {list(shape[:2])}")
    count = _count_rois(rois, "the features", first, levels, scales, kind)
    if len(size) != 2 or not (1 <= size[0] <= MAX_BINS and 1 <= size[1] <= MAX_BINS):
        raise ValueError(f"output_size must be a height and a width from 1 to {MAX_BINS:,}, got {size}")
    if kind.position_sensitive:
        if checks.sizes_differ(channels % (size[0] * size[1]), 0):
            needed = f"a multiple of output_size's {size[0]} x {size[1]} bins as its channels"
            raise ValueError(f"input must have {needed}, got {list(first.shape)}")
        channels //= size[0] * size[1]
    return count, channels, size[0], size[1]


def output(
    features: list[Tensor], rois: Tensor, size: Ints, scales: Floats, kind: Kind, fake: bool = False
) -> Tensor:
    """Checks the arguments and allocates the result. `fake` sizes may be dynamic, so their limits wait."""
    shape = _output_shape(features, rois, size, scales, kind)
    for level in () if fake else features:
        if not 0 < level.numel() <= MAX_SIDE or shape[0] > MAX_SIDE:  # or else no limit is near
            check_sizes([each.shape for each in features], shape[0])
            break
    return features[0].new_empty(*shape)


def _uniformly_strided(level: Tensor) -> Tensor:
    """`level` as the CUDA kernels read it: with one step, of less than 4 GB, from each cell to the next."""
    (_, _, height, width), (_, _, row_stride, stride) = level.shape, level.stride()
    even = (height == 1 or row_stride == width * stride) and stride * level.itemsize < 2**32
    return level if even else level.clone(memory_format=torch.contiguous_format)


def _rois_in_work_dtype(rois: Tensor, values: Tensor) -> Tensor:
    if rois.dtype is values.dtype is float32:
        return rois.contiguous()
    rounded = dense(rois, work_dtype(values))
    # Rounding must not make an image index whole.
    if rois.dtype is torch.float64 and rounded.dtype is not torch.float64:
        images = rounded[:, 0]
        images.masked_fill_((rois[:, 0].frac() != 0) & (images.frac() == 0), math.nan)
    return rounded


def forward(
    kernel: Function,
    features: list[Tensor],
    rois: Tensor,
    scales: Floats,
    min_cells: float,
    out: Tensor,
    options: Options,
) -> Tensor:
    """Fills `out`, which comes from `output`."""
    areas = min_areas(min_cells, *scales)
    if out.numel():
        levels = [_uniformly_strided(level) for level in features] if native.uses_cuda(out) else features
        rois = _rois_in_work_dtype(rois, out)
        kernel(
            levels=levels, scales=scales, min_areas=areas, rois=rois, pooled=out, backward=False, **options
        )
    return out


def _gradient_shapes(
    grad: Tensor, rois: Tensor, sizes: Ints, scales: Floats, kind: Kind
) -> list[tuple[int, int, int, int]]:
    _check_values("grad", "[K, C, height, width]", grad)
    levels, odd = divmod(len(sizes), 2)
    if not odd or not 1 <= levels <= native.core.max_levels:
        raise ValueError(f"sizes must be the batch, then each level's height and width, got {sizes}")
    count, (rows, channels, height, width) = _count_rois(rois, "grad", grad, levels, scales, kind), grad.shape
    if checks.sizes_differ(rows, count):
        raise ValueError(f"grad must have a row for each of the {count} boxes, got {list(grad.shape)}")
    if kind.position_sensitive:
        channels *= height * width
    return [(sizes[0], channels, sizes[at], sizes[at + 1]) for at in range(1, len(sizes), 2)]


def gradients(
    grad: Tensor, rois: Tensor, sizes: Ints, channels_last: bool, scales: Floats, *_: Any, kind: Kind
) -> list[Tensor]:
    """The outputs of a backward op."""
    return _allocate(grad, _gradient_shapes(grad, rois, sizes, scales, kind), channels_last)


def _allocate(like: Tensor, shapes: Sequence[Ints], channels_last: bool) -> list[Tensor]:
    if not channels_last:
        return [like.new_empty(*shape) for shape in shapes]
    layout = torch.channels_last
    return [
        torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout) for shape in shapes
    ]


def backward(
    kernel: Function,
    options: Options,
    kind: Kind,
    grad: Tensor,
    rois: Tensor,
    sizes: Ints,
    channels_last: bool,
    scales: Floats,
    min_cells: float,
) -> list[Tensor]:
    """The gradient of each level."""
    shapes = _gradient_shapes(grad, rois, sizes, scales, kind)
    if min(sizes) < 1 or max(*sizes, grad.numel()) > MAX_BINS or not grad.numel():  # or else no limit is near
        check_sizes(shapes, rois.shape[0])
        checks.check_at_most("the height and the width of grad", max(grad.shape[2:]), MAX_BINS)
    areas, levels = min_areas(min_cells, *scales), _allocate(grad, shapes, channels_last)
    if not grad.numel():
        return [level.zero_() for level in levels]
    rois, grad = _rois_in_work_dtype(rois, grad), grad.contiguous()
    kernel(levels=levels, scales=scales, min_areas=areas, rois=rois, pooled=grad, backward=True, **options)
    return levels


def register_forward(
    schema: str, kernel: Function, gradient: Function, kind: Kind = AXIS_ALIGNED
) -> Function:
    """Defines an op on one map or on a pyramid. Either way, the functions get a pyramid's arguments.

    Those are `features, rois, size, scales, min_cells, options`, where `options` holds the rest by name.
    """
    names = [name for _, name in parameters(schema)]
    one_map = names[0] == "input"
    extra = list(enumerate(names))[4 if one_map else 5 :]

    def as_pyramid(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        options = {}
        for position, name in extra:
            options[name] = arguments[position]
        if one_map:
            return [arguments[0]], arguments[1], arguments[2], [arguments[3]], 1.0, options
        return *arguments[:5], options

    def fake(features: list[Tensor], rois: Tensor, size: Ints, scales: Floats, *_: Any) -> Tensor:
        return output(features, rois, size, scales, kind, fake=True)

    AS_PYRAMID[schema.partition("(")[0]] = as_pyramid
    return register(
        schema,
        kernel=lambda *arguments: kernel(*as_pyramid(arguments)),
        outputs=lambda *arguments: fake(*as_pyramid(arguments)),
        gradient=lambda compute, *arguments: gradient(compute, *as_pyramid(arguments)),
        differentiable=names[:1],
    )
