"""Argument checks. Each error names the argument, what it needs and what it got.

The `require_*` checks of Python types run before the dispatcher. The `check_*` checks of shapes and values
run inside the registered ops.
"""

import math
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, strided
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.fx import Proxy

from roiops._runtime.native import FLOATS

REAL_DTYPES = FLOATS | {
    getattr(torch, f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)
}
_FLOAT32_TINY, _FLOAT32_MAX = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max
MAX_BOXES = 2**31 - 64


def require_tensor(name: str, value: Any) -> None:
    if not isinstance(value, (Tensor, Proxy)):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")


def _is_scalar(value: Any, whole: bool) -> bool:
    if isinstance(value, Tensor):  # also what a size is while torch.jit traces
        return math.prod(map(int, value.shape)) == 1 and not (whole and value.is_floating_point())
    if isinstance(value, np.ndarray):
        return value.ndim == 0 and value.dtype.kind in ("iu" if whole else "iuf")
    if whole:
        return isinstance(value, (int, torch.SymInt, Proxy, Integral)) and not isinstance(value, bool)
    return isinstance(value, (float, int, torch.SymFloat, torch.SymInt, Proxy, Real))


def require_number(name: str, value: Any) -> None:
    if type(value) is not float and not _is_scalar(value, whole=False):
        raise TypeError(f"{name} must be a number, got {value!r}")


def require_integer(name: str, value: Any) -> None:
    if type(value) is not int:
        if not _is_scalar(value, whole=True):
            raise TypeError(f"{name} must be an integer, got {value!r}")
    elif not is_compiling() and not -(2**63) <= value < 2**63:
        raise ValueError(f"{name} must fit in 64 bits, got {value}")


def require_list(name: str, values: Any, require: Callable[[str, Any], None] = require_number) -> None:
    if not isinstance(values, (tuple, list, Proxy)):
        raise TypeError(f"{name} must be a list or tuple, got {values!r}")
    for value in [] if isinstance(values, Proxy) else values:
        require(f"each of {name}", value)


def require_flag(name: str, value: Any) -> None:
    if not isinstance(value, (bool, int, np.bool_, Proxy)):
        raise TypeError(f"{name} must be True or False, got {value!r}")


def require_text(name: str, value: Any) -> None:
    if not isinstance(value, (str, Proxy)):
        raise TypeError(f"{name} must be a string, got {value!r}")


def is_plain(value: Any) -> bool:
    """Whether this is a tensor that leaves running ops to torch, as a fake or distributed one does not."""
    return type(value) is Tensor or (
        isinstance(value, Tensor) and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
    )


def require_storage(tensor: Any) -> None:
    """`check_storage`, for what a public function hands to torch's own ops."""
    if not is_compiling() and not torch.jit.is_tracing() and is_plain(tensor):
        check_storage(torch.func.debug_unwrap(tensor))


def check_storage(tensor: Tensor) -> None:
    """A storage can be shrunk under its tensors, as FSDP does to free them. Even a copy would then crash."""
    if tensor.layout is not strided or not (span := tensor.numel()):
        return
    if not tensor.is_contiguous():
        span = 1
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
            span += (size - 1) * stride
    if (tensor.storage_offset() + span) * tensor.itemsize > tensor.untyped_storage().nbytes():
        raise ValueError(
            f"a tensor of shape {list(tensor.shape)} has outgrown its storage, which was resized"
        )


def sizes_differ(size: Any, other: Any) -> bool:
    """Whether two sizes are known to differ. Dynamic ones are left for the kernel to compare."""
    unequal = size != other
    if type(unequal) is bool:
        return unequal
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow: it imports sympy

    return statically_known_true(unequal)


def check_real(name: str, tensor: Tensor, dtypes: frozenset[torch.dtype] = REAL_DTYPES) -> None:
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must hold floats or integers, got {tensor.dtype}")
    if tensor.layout is not strided:
        raise TypeError(f"{name} must be a dense tensor, got {tensor.layout}")


def check_floats(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {tensor.dtype}")
    check_real(name, tensor)


def check_count(name: str, count: Any, what: str = "boxes") -> None:
    """Call this before allocating anything for the boxes. A dynamic size is left for the kernel."""
    if type(count) is int and not is_dynamo_compiling() and count > MAX_BOXES:
        check_at_most(f"{name}: the number of {what}", count, MAX_BOXES)


def check_boxes(name: str, boxes: Tensor, rotated: bool = False) -> None:
    shape = boxes.shape
    if len(shape) != 2 or shape[1] != (5 if rotated else 4):
        form = "[N, 5] as (cx, cy, w, h, angle)" if rotated else "[N, 4] as (x1, y1, x2, y2)"
        raise ValueError(f"{name} must be {form}, got {list(shape)}")
    check_real(name, boxes)
    check_count(name, shape[0])


def check_shape(
    name: str,
    tensor: Tensor,
    shape: Sequence[int | str],
    meaning: str = "",
    dtypes: frozenset[torch.dtype] = REAL_DTYPES,
) -> None:
    """A dense tensor of numbers. A name in `shape` stands for any size."""
    found = tensor.shape
    fits = len(found) == len(shape)
    for dim, needed in enumerate(shape if fits else ()):
        fits = fits and (type(needed) is str or not sizes_differ(found[dim], needed))
    if not fits:
        raise ValueError(f"{name} must be [{', '.join(map(str, shape))}]{meaning}, got {list(tensor.shape)}")
    check_real(name, tensor, dtypes)


def check_same_device(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    if not (tensor.is_cpu and other.is_cpu) and tensor.device != other.device:
        raise ValueError(
            f"{name} must be on the device of {other_name} ({other.device}), got {tensor.device}"
        )


def check_positive(name: str, values: Sequence[float]) -> None:
    for value in values:
        if not _FLOAT32_TINY <= value <= _FLOAT32_MAX:
            raise ValueError(f"{name} must be positive and finite as a float32, got {value}")


def check_at_most(what: str, value: int, limit: int) -> None:
    if value > limit:
        raise ValueError(f"{what} must be at most {limit:,}, got {value:,}")
