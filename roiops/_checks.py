"""Argument checks. Each error names the argument, what it needs and what it got.

The `require_*` checks of Python types run in the public functions, because the dispatcher's own errors
name no argument. The `check_*` checks of shapes and values run inside the registered ops.
"""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Proxy

from roiops._native import DTYPES

REAL_DTYPES = frozenset(
    [
        *DTYPES,
        torch.uint8,
        torch.int8,
        torch.int16,
        torch.int32,
        torch.int64,
        torch.uint16,
        torch.uint32,
        torch.uint64,
    ]
)
_FLOAT32_TINY, _FLOAT32_MAX = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max
MAX_BOXES = 2**31 - 64


def require_tensor(name: str, value: Any) -> None:
    if not isinstance(value, (Tensor, Proxy)):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")


def require_number(name: str, value: Any) -> None:
    if not isinstance(value, (float, int, torch.SymFloat, torch.SymInt, Proxy, Real)) and not (
        isinstance(value, Tensor) and value.dim() == 0
    ):
        raise TypeError(f"{name} must be a number, got {value!r}")


def require_integer(name: str, value: Any) -> None:
    if type(value) is int:
        if not torch.compiler.is_compiling() and not -(2**63) <= value < 2**63:
            raise ValueError(f"{name} must fit in 64 bits, got {value}")
        return
    if isinstance(value, Tensor):  # what a size is while torch.jit traces
        whole = value.dim() == 0 and not value.is_floating_point()
    else:
        whole = isinstance(value, (int, torch.SymInt, Proxy, Integral)) and not isinstance(value, bool)
    if not whole:
        raise TypeError(f"{name} must be an integer, got {value!r}")


def require_pair(name: str, value: Any, whole: bool) -> None:
    """One number for both axes, or (height, width)."""
    paired = isinstance(value, (tuple, list))
    if paired and len(value) != 2:
        raise ValueError(f"{name} must be one number or (height, width), got {value!r}")
    for item in value if paired else [value]:
        (require_integer if whole else require_number)(name, item)


def require_numbers(name: str, values: Any) -> None:
    if not isinstance(values, (tuple, list, Proxy)):
        raise TypeError(f"{name} must be a list or tuple of numbers, got {values!r}")
    for value in [] if isinstance(values, Proxy) else values:
        require_number(f"each of {name}", value)


def require_flag(name: str, value: Any) -> None:
    if not isinstance(value, (bool, int, np.bool_, Proxy)):
        raise TypeError(f"{name} must be True or False, got {value!r}")


def differ(size: Any, other: Any) -> bool:
    """Whether two sizes are known to differ. Dynamic ones are left for the kernel to compare."""
    unequal = size != other
    if type(unequal) is bool:
        return unequal
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow: it imports sympy

    return statically_known_true(unequal)


def check_real(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in REAL_DTYPES:
        raise TypeError(f"{name} must hold floats or integers, got {tensor.dtype}")
    if tensor.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got {tensor.layout}")


def check_boxes(name: str, boxes: Tensor) -> None:
    if boxes.dim() != 2 or boxes.shape[1] != 4:
        raise ValueError(f"{name} must be [N, 4] as (x1, y1, x2, y2), got {list(boxes.shape)}")
    check_real(name, boxes)


def check_shape(name: str, tensor: Tensor, shape: Sequence[int | str], meaning: str = "") -> None:
    """A dense tensor of numbers. A name in `shape` stands for any size."""
    fits = tensor.dim() == len(shape)
    for size, needed in zip(tensor.shape, shape, strict=False):
        fits = fits and (isinstance(needed, str) or not differ(size, needed))
    if not fits:
        raise ValueError(f"{name} must be [{', '.join(map(str, shape))}]{meaning}, got {list(tensor.shape)}")
    check_real(name, tensor)


def check_beside(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    if not (tensor.is_cpu and other.is_cpu) and tensor.device != other.device:
        raise ValueError(
            f"{name} must be on the device of {other_name} ({other.device}), got {tensor.device}"
        )


def check_positive(name: str, values: Sequence[float]) -> None:
    for value in values:
        if not _FLOAT32_TINY <= value <= _FLOAT32_MAX:
            raise ValueError(f"{name} must be positive and finite as a float32, got {value}")


def check_nms_limits(iou_threshold: float, max_output: int | None) -> None:
    if not iou_threshold >= 0:
        raise ValueError(f"iou_threshold must be 0 or more, got {iou_threshold}")
    if type(max_output) is int and max_output < 0:
        raise ValueError(f"max_output must be 0 or more, got {max_output}")


def check_grid_steps(stride: Sequence[float], offset: float) -> None:
    check_positive("stride", stride)
    if not math.isfinite(offset):
        raise ValueError(f"offset must be finite, got {offset}")


def check_at_most(what: str, value: int, limit: int) -> None:
    if value > limit:
        raise ValueError(f"{what} must be at most {limit:,}, got {value:,}")
