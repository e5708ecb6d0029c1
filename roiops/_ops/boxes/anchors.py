"""Anchors: the base boxes of one cell, and their copies over a feature map."""

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from roiops import reference
from roiops._ops.arguments import FloatPair, IntPair, checked_pair, float_pair, int_pair
from roiops._runtime import checks, native
from roiops._runtime.registry import register

torch.fx.wrap("int_pair")
torch.fx.wrap("float_pair")
torch.fx.wrap("anchors_over")

_CAFFE_CELL = 16


def base_anchors(
    sizes: Sequence[float], aspect_ratios: Sequence[float], convention: str = "torchvision"
) -> Tensor:
    """One float32 anchor for each size and ratio (height over width), as `[A, 4]` on the CPU.

    Args:
        convention: `"torchvision"` is ratio-major, centred on 0, with corners rounded half to even.
            `"detectron2"` is size-major, centred on 0 and not rounded. `"caffe"` is the paper's: ratio-major,
            grown from a 16 px cell with inclusive corners, with sides rounded before scaling.
    """
    dtype = torch.float32 if convention == "torchvision" else torch.float64
    size = torch.tensor(_positives("sizes", sizes), dtype=dtype, device="cpu")
    ratio = torch.tensor(_positives("aspect_ratios", aspect_ratios), dtype=dtype, device="cpu")
    centre = 0.0
    if convention == "torchvision":
        stretch = ratio.sqrt()[:, None]
        half_width, half_height = (1 / stretch * size / 2).round(), (stretch * size / 2).round()
    elif convention == "detectron2":
        half_width = (size[:, None] ** 2 / ratio).sqrt() / 2
        half_height = half_width * ratio
    elif convention == "caffe":
        width = (_CAFFE_CELL**2 / ratio).sqrt().round()
        height = (width * ratio).round()
        half_width, half_height = ((side[:, None] * size / _CAFFE_CELL - 1) / 2 for side in (width, height))
        centre = (_CAFFE_CELL - 1) / 2
    else:
        raise ValueError(f"convention must be 'torchvision', 'detectron2' or 'caffe', got {convention!r}")
    return (
        torch.stack([-half_width, -half_height, half_width, half_height], dim=-1).reshape(-1, 4) + centre
    ).float()


def grid_anchors(base: Tensor, grid_size: IntPair, stride: FloatPair, offset: float = 0.0) -> Tensor:
    """Copy `base`, which is `[A, 4]`, to every cell of a grid.

    Args:
        grid_size: `(height, width)` in cells.
        stride: pixels from cell to cell, as one number or `(y, x)`.
        offset: where in a cell the anchors' origin lies, as a fraction of the stride. 0.5 is its centre.

    Returns:
        `[height * width * A, 4]` float32 on the device of `base`, by row, then column, then base anchor.
    """
    if torch.jit.is_scripting():
        return torch.ops.roiops.grid_anchors(base, int_pair(grid_size), float_pair(stride), offset)
    if torch.jit.is_tracing():  # the tracer cannot record a list of dynamic sizes as an op's argument
        checks.check_boxes("base", base)
        return grid_anchors_in_torch(
            base, checked_pair("grid_size", grid_size, checks.require_integer), float_pair(stride), offset
        )
    return _op(base, int_pair(grid_size, "grid_size"), float_pair(stride), offset)


class AnchorGenerator(nn.Module):
    """Anchors for one feature map or for a pyramid. They are float32 whatever the module is cast to.

    Args:
        sizes: for one level, its sizes. For several, a size or a list of sizes for each.
        aspect_ratios: one list for all levels, or a list for each. Here and in `sizes`, a list that holds
            one list serves every level.
        strides: each level's stride in pixels. A plain number means one level.
        offset: as for `grid_anchors`.
        convention: as for `base_anchors`.

    Attributes:
        num_anchors: the anchors per cell on each level.
    """

    base: Tensor

    def __init__(
        self,
        sizes: Sequence[float] | Sequence[Sequence[float]],
        aspect_ratios: Sequence[float] | Sequence[Sequence[float]],
        strides: float | Sequence[float],
        offset: float = 0.0,
        convention: str = "torchvision",
    ) -> None:
        super().__init__()
        self.strides = _positives("strides", strides)
        checks.require_number("offset", offset)
        self.offset = float(offset)
        levels = len(self.strides)
        level_sizes = _per_level("sizes", sizes, levels, flat_is_shared=levels == 1)
        level_ratios = _per_level("aspect_ratios", aspect_ratios, levels, flat_is_shared=True)
        bases = [base_anchors(*pair, convention) for pair in zip(level_sizes, level_ratios, strict=True)]
        self.num_anchors = [len(base) for base in bases]
        self._exact = torch.cat(bases).tolist()
        self.register_buffer("base", self._base_on(torch.get_default_device()), persistent=False)

    def forward(self, features: Tensor | list[Tensor]) -> Tensor | list[Tensor]:
        """`[H * W * A, 4]` anchors for a `[..., H, W]` map, or a list of them for a list of maps."""
        return anchors_over(features, self.base, self.num_anchors, self.strides, self.offset)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "AnchorGenerator":
        super()._apply(fn, recurse)  # follow the module to its device, but undo any cast
        self.base = self._base_on(self.base.device)
        return self

    def _base_on(self, device: torch.device) -> Tensor:
        """Never on the meta device, since no state dict would bring the values back."""
        return torch.tensor(
            self._exact, dtype=torch.float32, device="cpu" if device.type == "meta" else device
        )

    def extra_repr(self) -> str:
        return f"strides={self.strides}, num_anchors={self.num_anchors}, offset={self.offset}"


def anchors_over(
    features: Tensor | list[Tensor], bases: Tensor, counts: list[int], strides: list[float], offset: float
) -> Tensor | list[Tensor]:
    """A leaf for torch.fx, whose proxies do not tell a map from a list of maps."""
    if isinstance(features, Tensor):
        return _level_anchors([features], bases.split(counts), strides, offset)[0]
    return _level_anchors(features, bases.split(counts), strides, offset)


def _level_anchors(
    features: list[Tensor], bases: list[Tensor], strides: list[float], offset: float
) -> list[Tensor]:
    if not torch.jit.is_scripting():
        _require_maps(features)
    if len(features) != len(strides):
        raise ValueError(f"features must be {len(strides)} maps, one for each stride, got {len(features)}")
    anchors = []
    for level, base in enumerate(bases):
        feature = features[level]
        here = base.to(feature.device, non_blocking=not base.is_cuda)  # if the module was never moved
        anchors.append(grid_anchors(here, (feature.shape[-2], feature.shape[-1]), strides[level], offset))
    return anchors


def _require_maps(features: list[Tensor]) -> None:
    if not isinstance(features, (list, tuple)):
        raise TypeError(f"features must be a tensor or a list of tensors, got {type(features).__name__}")
    for feature in features:
        checks.require_tensor("each of features", feature)
        if isinstance(feature, Tensor) and feature.dim() < 2:
            raise ValueError(f"each of features must be [..., H, W], got {list(feature.shape)}")


def _as_list(name: str, values: Any) -> list[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, Real):
        return [values]
    if isinstance(values, str) or not isinstance(values, Sequence):
        raise TypeError(f"{name} must be a list of numbers, got {values!r}")
    return list(values)


def _positives(name: str, values: Any) -> list[float]:
    numbers = _as_list(name, values)
    checks.require_list(name, numbers)
    if not numbers:
        raise ValueError(f"{name} must hold at least one number, got none")
    checks.check_positive(name, numbers)
    return [float(number) for number in numbers]


def _per_level(name: str, values: Any, levels: int, flat_is_shared: bool) -> list[Any]:
    entries = _as_list(name, values)
    if flat_is_shared and all(isinstance(entry, Real) for entry in entries):
        return [entries] * levels
    if len(entries) == 1 and not isinstance(entries[0], Real):
        return entries * levels
    if len(entries) != levels:
        raise ValueError(f"{name} must have an entry for each of the {levels} strides, got {len(entries)}")
    return entries


def _output(base: Tensor, grid_size: Sequence[int], stride: Sequence[float], offset: float) -> Tensor:
    checks.check_boxes("base", base)
    if len(grid_size) != 2 or len(stride) != 2:
        raise ValueError(f"grid_size and stride must be (height, width), got {grid_size} and {stride}")
    return base.new_empty((grid_size[0] * grid_size[1] * base.shape[0], 4), dtype=torch.float32)


def _grid_anchors(base: Tensor, grid_size: Sequence[int], stride: Sequence[float], offset: float) -> Tensor:
    if grid_size and min(grid_size) < 0:
        raise ValueError(f"grid_size must not be negative, got {grid_size}")
    checks.check_at_most(
        "grid_size times the base anchors", math.prod(grid_size) * (base.numel() // 4), checks.MAX_BOXES
    )
    _check_steps(stride, offset)
    out = _output(base, grid_size, stride, offset)
    if out.numel():
        (rows, columns), (step_y, step_x), base = grid_size, stride, native.dense(base, torch.float32)
        native.core.grid_anchors(
            base=base, rows=rows, columns=columns, stride_y=step_y, stride_x=step_x, offset=offset, out=out
        )
    return out


def grid_anchors_in_torch(
    base: Tensor, grid_size: Sequence[int], stride: Sequence[float], offset: float
) -> Tensor:
    _check_steps(stride, offset)
    return reference.grid_anchors(base, grid_size, stride, offset)


def _check_steps(stride: Sequence[float], offset: float) -> None:
    checks.check_positive("stride", stride)
    if not math.isfinite(offset):
        raise ValueError(f"offset must be finite, got {offset}")


_op = register(
    "grid_anchors(Tensor base, SymInt[2] grid_size, float[] stride, float offset) -> Tensor",
    kernel=_grid_anchors,
    outputs=_output,
)
