"""torchvision's errors and thresholds in our terms, and the settings that we take."""

from collections.abc import Callable, Iterable, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from roiops._adapters.serving import plain
from roiops._ops.pooling.roi_align import MAX_SAMPLING_RATIO
from roiops._ops.pooling.shared import MAX_BINS

_FLOAT32 = torch.finfo(torch.float32)
BAD_THRESHOLD = "the IoU threshold is negative or NaN"
PAST_LIMITS = "the output size, the scale or the sampling ratio is outside our limits"


# Each is also what torchvision raises for such input, so that the handlers around its calls still work.
class BadValue(ValueError, RuntimeError, AssertionError):
    pass


class BadType(TypeError, NotImplementedError, AssertionError):
    pass


class BadIndex(IndexError, RuntimeError):
    pass


def with_their_errors(ours: Callable[..., Any]) -> Callable[..., Any]:
    """Input that is wrong for torchvision too gets our message."""

    def call(*arguments: Any) -> Any:
        try:
            return ours(*arguments)
        except (ValueError, TypeError, IndexError) as error:
            kind = next(
                each for each in (BadValue, BadType, BadIndex) if isinstance(error, each.__bases__[0])
            )
            raise kind(*error.args).with_traceback(error.__traceback__) from None

    return call


def nms_threshold(boxes: Tensor, threshold: float) -> float:
    """On a CPU torchvision compares a float32 IoU with a double, which is to round the threshold down."""
    if not boxes.is_cpu or boxes.dtype is torch.float64:
        return threshold
    exact = float(threshold)
    scaled = exact * (2**29 + 1)
    nearest = scaled - (scaled - exact)  # to float32's 24 bits, in arithmetic that torch.compile can follow
    return nearest * (1 - 2**-24) if nearest > exact else exact


def within_limits(size: Sequence[Any], scale: float, sampling_ratio: int = 0) -> bool:
    return (
        len(size) == 2
        and all(isinstance(side, (int, Integral)) and side <= MAX_BINS for side in size)
        and _FLOAT32.tiny <= scale <= _FLOAT32.max
        and sampling_ratio <= MAX_SAMPLING_RATIO
    )


def can_pool(input: Tensor, boxes: Any, size: Any, scale: float, ratio: int = 0) -> bool:
    parts = boxes if isinstance(boxes, (list, tuple)) else [boxes]
    sides = list(size) if isinstance(size, Iterable) else [size, size]
    return (
        plain(input, *parts) and all(part.dim() > 1 for part in parts) and within_limits(sides, scale, ratio)
    )
