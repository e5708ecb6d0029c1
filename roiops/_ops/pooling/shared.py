"""What all pooling ops share. One map is a pyramid of one level."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from roiops._runtime import checks, native, onnx
from roiops._runtime.native import dense, work_dtype
from roiops._runtime.registry import Function, register

MAX_BINS = 2**14  # along one side of the output
MAX_SIDE = 2**24  # images, channels, rows or columns: float32 counts exactly up to here
MAX_CELLS = 2**32 - 1  # in one channel of one image, over all levels: the argmax is 32 bits
# As `min_cells`, this says that the first column of a RoI is `image * max_levels + level`.
LEVELS_GIVEN = -math.inf


@dataclass(frozen=True)
class Kind:
    """The shapes that an op takes."""

    columns: tuple[str, ...] = ("image", "x1", "y1", "x2", "y2")
    position_sensitive: bool = False  # each bin of each output channel reads a channel of its own


UPRIGHT = Kind()


@lru_cache(maxsize=256)
def _min_areas(min_cells: float, *scales: float) -> list[float]:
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
    if tensor.dtype not in native.FLOATS or tensor.layout is not torch.strided:
        checks.check_floats(name, tensor)


def _count_rois(
    rois: Tensor, name: str, values: Tensor, levels: int, scales: Sequence[float], kind: Kind
) -> int:
    shape = rois.shape
    if len(shape) != 2 or shape[1] != len(kind.columns):
        needed = f"[K, {len(kind.columns)}] as ({', '.join(kind.columns)})"
        raise ValueError(f"boxes must be {needed}, got {list(shape)}")
    checks.check_real("boxes", rois)
    checks.check_beside("boxes", rois, name, values)
    if len(scales) != levels:
        raise ValueError(f"scales must have an entry for each of the {levels} levels, got {scales}")
    return shape[0]


def _check_sizes(shapes: Sequence[Sequence[int]], roi_count: int) -> None:
    """What is left to check once no size is dynamic."""
    checks.check_at_most("the number of boxes", roi_count, checks.MAX_BOXES)
    for shape in shapes:
        checks.check_at_most("each dimension of input", max(shape), MAX_SIDE)
        if min(shape[0], shape[2], shape[3]) < (1 if roi_count else 0):
            raise ValueError(
                f"input must have at least one image and one cell to pool from, got {list(shape)}"
            )
    checks.check_at_most("the height times the width of input", sum(s[2] * s[3] for s in shapes), MAX_CELLS)


def _output_shape(
    features: list[Tensor], rois: Tensor, size: Sequence[int], scales: Sequence[float], kind: Kind
) -> tuple[int, int, int, int]:
    if not 1 <= len(features) <= native.core.max_levels:
        raise ValueError(f"features must be 1 to {native.core.max_levels} maps, got {len(features)}")
    first = features[0]
    _check_values("input" if len(features) == 1 else "features[0]", "[N, C, H, W]", first)
    for index in range(1, len(features)):
        name, level = f"features[{index}]", features[index]
        _check_values(name, "[N, C, H, W]", level)
        checks.check_beside(name, level, "features[0]", first)
        if level.dtype != first.dtype:
            raise TypeError(f"{name} must have the dtype of features[0] ({first.dtype}), got {level.dtype}")
        if level.shape[:2] != first.shape[:2]:
            needed = f"the images and channels of features[0] ({list(first.shape[:2])})"
            raise ValueError(f"{name} must have {needed}, got {list(level.shape[:2])}")
    count = _count_rois(rois, "the features", first, len(features), scales, kind)
    if len(size) != 2 or not (1 <= size[0] <= MAX_BINS and 1 <= size[1] <= MAX_BINS):
        raise ValueError(f"output_size must be a height and a width from 1 to {MAX_BINS:,}, got {size}")
    channels = first.shape[1]
    if kind.position_sensitive:
        if checks.differ(channels % (size[0] * size[1]), 0):
            needed = f"a multiple of output_size's {size[0]} x {size[1]} bins as its channels"
            raise ValueError(f"input must have {needed}, got {list(first.shape)}")
        channels //= size[0] * size[1]
    return count, channels, size[0], size[1]


def output(
    features: list[Tensor],
    rois: Tensor,
    size: Sequence[int],
    scales: Sequence[float],
    *_: Any,
    kind: Kind = UPRIGHT,
) -> Tensor:
    shape = _output_shape(features, rois, size, scales, kind)
    return features[0].new_empty(*shape)


def checked_output(
    features: list[Tensor], rois: Tensor, size: Sequence[int], scales: Sequence[float], kind: Kind = UPRIGHT
) -> Tensor:
    shape = _output_shape(features, rois, size, scales, kind)
    for level in features:
        if not 0 < level.numel() <= MAX_SIDE or shape[0] > MAX_SIDE:  # or else no limit is near
            _check_sizes([each.shape for each in features], shape[0])
            break
    return features[0].new_empty(*shape)


def _evenly_spaced(level: Tensor) -> Tensor:
    """`level` as the CUDA kernels read it: with one step, of less than 4 GB, from each cell to the next."""
    (_, _, height, width), (_, _, down, across) = level.shape, level.stride()
    even = (height == 1 or down == width * across) and across * level.itemsize < 2**32
    return level if even else level.clone(memory_format=torch.contiguous_format)


def _working_rois(rois: Tensor, values: Tensor) -> Tensor:
    if rois.dtype is values.dtype is torch.float32:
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
    scales: Sequence[float],
    min_cells: float,
    out: Tensor,
    **options: Any,
) -> Tensor:
    """Fills `out`, which comes from `checked_output`. `options` are the kernel's own arguments."""
    areas = _min_areas(min_cells, *scales)
    if out.numel():
        levels = [_evenly_spaced(level) for level in features] if native.uses_cuda(out) else features
        rois = _working_rois(rois, out)
        kernel(
            levels=levels, scales=scales, min_areas=areas, rois=rois, pooled=out, backward=False, **options
        )
    return out


def _gradient_shapes(
    grad: Tensor, rois: Tensor, sizes: Sequence[int], scales: Sequence[float], kind: Kind
) -> list[tuple[int, int, int, int]]:
    _check_values("grad", "[K, C, height, width]", grad)
    levels, odd = divmod(len(sizes), 2)
    if not odd or not 1 <= levels <= native.core.max_levels:
        raise ValueError(f"sizes must be the batch, then each level's height and width, got {sizes}")
    count, (rows, channels, down, across) = _count_rois(rois, "grad", grad, levels, scales, kind), grad.shape
    if checks.differ(rows, count):
        raise ValueError(f"grad must have a row for each of the {count} boxes, got {list(grad.shape)}")
    if kind.position_sensitive:
        channels *= down * across
    return [(sizes[0], channels, sizes[at], sizes[at + 1]) for at in range(1, len(sizes), 2)]


def gradients(
    grad: Tensor,
    rois: Tensor,
    sizes: Sequence[int],
    channels_last: bool,
    scales: Sequence[float],
    *_: Any,
    kind: Kind = UPRIGHT,
) -> list[Tensor]:
    """The outputs of a backward op."""
    return _allocate(grad, _gradient_shapes(grad, rois, sizes, scales, kind), channels_last)


def _allocate(like: Tensor, shapes: Sequence[Sequence[int]], channels_last: bool) -> list[Tensor]:
    if not channels_last:
        return [like.new_empty(*shape) for shape in shapes]
    layout = torch.channels_last
    return [
        torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout) for shape in shapes
    ]


def backward(
    kernel: Function,
    grad: Tensor,
    rois: Tensor,
    sizes: Sequence[int],
    channels_last: bool,
    scales: Sequence[float],
    min_cells: float,
    kind: Kind = UPRIGHT,
    **options: Any,
) -> list[Tensor]:
    """The gradient of each level. `options` are the kernel's own arguments."""
    shapes = _gradient_shapes(grad, rois, sizes, scales, kind)
    if min(sizes) < 1 or max(*sizes, grad.numel()) > MAX_BINS or not grad.numel():  # or else no limit is near
        _check_sizes(shapes, rois.shape[0])
        checks.check_at_most("the height and the width of grad", max(grad.shape[2:]), MAX_BINS)
    areas, levels = _min_areas(min_cells, *scales), _allocate(grad, shapes, channels_last)
    if not grad.numel():
        return [level.zero_() for level in levels]
    rois, grad = _working_rois(rois, grad), grad.contiguous()
    kernel(levels=levels, scales=scales, min_areas=areas, rois=rois, pooled=grad, backward=True, **options)
    return levels


def _onnx(
    node: Callable[..., Tensor],
    features: list[Tensor],
    rois: Tensor,
    size: Sequence[int],
    scales: Sequence[float],
    min_cells: float,
    *options: Any,
) -> Tensor:
    def on_level(index: int, rois: Tensor) -> Tensor:
        boxes = rois[:, 1:] * onnx.constant(scales[index], rois)
        finite = boxes.isfinite().all(dim=1, keepdim=True)
        pooled = node(features[index], rois[:, 0], torch.where(finite, boxes, 0.0), size, *options)
        return torch.where(finite[..., None, None], pooled, math.nan).to(features[0].dtype)

    min_areas, rois = _min_areas(min_cells, *scales), rois.to(work_dtype(features[0]))
    if len(features) == 1:
        return on_level(0, rois)
    area = (rois[:, 3] - rois[:, 1]) * (rois[:, 4] - rois[:, 2])
    steps = [(area >= onnx.constant(least, area)).long() for least in min_areas[1:]]
    chosen = sum(steps[1:], steps[0])
    members = [(chosen == index).nonzero()[:, 0] for index in range(len(features))]
    parts = [on_level(index, rois.index_select(0, rows)) for index, rows in enumerate(members)]
    return torch.cat(parts).index_select(0, onnx.ranking(torch.cat(members), rois.shape[0], largest=False))


def register_forward(
    name: str, options: str, kernel: Function, gradient: Function, node: Function | None, kind: Kind = UPRIGHT
) -> tuple[Function, Function]:
    """Defines `NAME` for one map, and `pyramid_NAME`, whose arguments the functions take.

    A position-sensitive op has no pyramid, so its second function only takes a pyramid of one level.

    Args:
        node: the ONNX node for one level, if there is one. It takes the level, images, scaled boxes, size and
            options.
    """

    def on_one_map(function: Function) -> Function:
        return lambda input, rois, size, scale, *rest: function([input], rois, size, [scale], 1.0, *rest)

    outputs = partial(output, kind=kind)
    single = register(
        f"{name}(Tensor input, Tensor rois, SymInt[2] output_size, float spatial_scale{options}) -> Tensor",
        kernel=on_one_map(kernel),
        outputs=on_one_map(outputs),
        onnx=on_one_map(partial(_onnx, node)) if node else None,
        gradient=lambda compute, input, rois, size, scale, *rest: gradient(
            compute, [input], rois, size, [scale], 1.0, *rest
        ),
        differentiable=["input"],
    )
    if kind.position_sensitive:
        return single, lambda maps, rois, size, scales, _, *rest: single(*maps, rois, size, *scales, *rest)
    return single, register(
        f"pyramid_{name}(Tensor[] features, Tensor rois, SymInt[2] output_size, float[] scales,"
        f" float min_cells{options}) -> Tensor",
        kernel=kernel,
        outputs=outputs,
        onnx=partial(_onnx, node) if node else None,
        gradient=gradient,
        differentiable=["features"],
    )
