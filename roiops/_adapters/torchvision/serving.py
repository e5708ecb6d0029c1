"""Which calls we take. Input that is wrong for torchvision too gets our errors."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from roiops._ops.pooling import shared as _pooling
from roiops._ops.pooling.roi_align import MAX_SAMPLING_RATIO
from roiops._runtime import checks, native, torch_private

_FLOAT32 = torch.finfo(torch.float32)


# Each is also what torchvision raises for such input, so that the handlers around its calls still work.
class BadValue(ValueError, RuntimeError, AssertionError):
    pass


class BadType(TypeError, NotImplementedError, AssertionError):
    pass


class BadIndex(IndexError, RuntimeError):
    pass


def serve(ours: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return ours(*arguments)
    except (ValueError, TypeError, IndexError) as error:
        kind = (
            BadValue
            if isinstance(error, ValueError)
            else BadType
            if isinstance(error, TypeError)
            else BadIndex
        )
        raise kind(*error.args).with_traceback(error.__traceback__) from None


def parameters(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function, follow_wrapped=False).parameters)


def on_our_devices(*tensors: Tensor) -> bool:
    for tensor in tensors:
        if not (tensor.is_cpu or (tensor.is_cuda and native.has_cuda())) or tensor.is_quantized:
            return False
    return True


def plain(*values: Any) -> bool:
    """Whether these are ordinary tensors of ours, and no graph is being recorded to be saved."""
    return (
        all(map(checks.is_plain, values))
        and not torch.jit.is_tracing()
        and not torch_private.is_exporting()
        and on_our_devices(*values)
    )


def eager() -> bool:
    """Whether this runs op by op: not compiled, traced or exported, nor transformed by torch.func."""
    return not (torch.compiler.is_compiling() or torch.jit.is_tracing() or torch_private.is_transformed())


def within_limits(size: Sequence[Any], scale: float, sampling_ratio: int = 0) -> bool:
    return (
        len(size) == 2
        and all(isinstance(side, (int, Integral)) and side <= _pooling.MAX_BINS for side in size)
        and _FLOAT32.tiny <= scale <= _FLOAT32.max
        and sampling_ratio <= MAX_SAMPLING_RATIO
    )


def pooling(input: Tensor, boxes: Any, size: Any, scale: float, ratio: int = 0) -> bool:
    parts = boxes if isinstance(boxes, (list, tuple)) else [boxes]
    sides = list(size) if isinstance(size, Iterable) else [size, size]
    return (
        plain(input, *parts) and all(part.dim() > 1 for part in parts) and within_limits(sides, scale, ratio)
    )


def pyramid(levels: list[Tensor], scales: list[float] | None, mapper: Any) -> bool:
    """Whether our choice of level is `mapper`'s, which counts list positions as if the strides doubled."""
    from torchvision.ops.poolers import LevelMapper

    return (
        type(mapper) is LevelMapper
        and mapper.eps == 1e-6
        and scales is not None
        and 1 <= len(levels) == len(scales) <= native.core.max_levels
        and 1 <= (used := mapper.k_max - mapper.k_min + 1) <= len(scales)
        and list(scales[:used]) == [2.0**-level for level in range(mapper.k_min, mapper.k_max + 1)]
        and plain(*levels)
        and all(level.dtype == levels[0].dtype and level.shape[:2] == levels[0].shape[:2] for level in levels)
    )
