"""Brings the forms that the public functions accept to the one form that each op takes.

TorchScript compiles these, which is why they tell types apart as they do.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from roiops._runtime import checks

# One number for both axes, or (height, width).
IntPair = int | tuple[int, int] | list[int]
FloatPair = int | float | tuple[float, float] | list[float]
RoIs = Tensor | list[Tensor]  # rows that begin with an image index, or each image's boxes


def int_pair(value: IntPair, name: str = "output_size") -> list[int]:
    if not torch.jit.is_scripting():
        if type(value) is int:
            return [value, value]
        if type(value) is tuple and len(value) == 2 and type(value[0]) is type(value[1]) is int:
            return list(value)
        pair = checked_pair(name, value, checks.require_integer)
        return [int(side) for side in pair] if torch.jit.is_tracing() else pair
    if isinstance(value, tuple):
        return [value[0], value[1]]
    if isinstance(value, list):
        return value
    return [value, value]


def float_pair(value: FloatPair) -> list[float]:
    if not torch.jit.is_scripting():
        return checked_pair("stride", value, checks.require_number)
    if isinstance(value, int):
        return [float(value), float(value)]
    if isinstance(value, tuple):
        return [value[0], value[1]]
    if isinstance(value, list):
        return value
    return [value, value]


def checked_pair(name: str, value: Any, require: Callable[[str, Any], None]) -> list[Any]:
    if isinstance(value, (np.ndarray, Tensor)) and value.ndim == 1:
        value = value.tolist()
    if not isinstance(value, (tuple, list)):
        require(name, value)
        return [value, value]
    if len(value) != 2:
        raise ValueError(f"{name} must be one number or (height, width), got {value!r}")
    for side in value:
        require(name, side)
    return list(value)


def as_rois(boxes: RoIs, features: Tensor, columns: int = 4) -> Tensor:
    """`boxes` as `[K, 1 + columns]`, numbering the images of a list."""
    if isinstance(boxes, Tensor):
        return boxes
    if not torch.jit.is_scripting():
        _check_box_list(boxes, features, columns)
    # The boxes' own dtype may be too narrow to hold an image index.
    dtype = torch.float64 if features.dtype == torch.float64 else torch.float32
    rois = [
        torch.constant_pad_nd(part if part.dtype == dtype else part.to(dtype), [1, 0], image)
        for image, part in enumerate(boxes)
    ]
    if len(rois) == 0:
        return features.new_empty([0, 1 + columns], dtype=dtype)
    return rois[0] if len(rois) == 1 else torch.cat(rois)


def _check_box_list(boxes: list[Tensor], features: Tensor, columns: int) -> None:
    if not isinstance(boxes, (list, tuple)):
        needed = f"a [K, {1 + columns}] tensor or a list of [L, {columns}] tensors"
        raise TypeError(f"boxes must be {needed}, got {type(boxes).__name__}")
    checks.require_tensor("input", features)
    if features.dim() == 4 and len(boxes) > features.shape[0]:
        raise IndexError(f"boxes must list at most the batch's {features.shape[0]} images, got {len(boxes)}")
    count = 0
    for image, part in enumerate(boxes):
        name = f"boxes[{image}]"
        checks.require_tensor(name, part)
        checks.check_boxes(name, part, rotated=columns == 5)
        checks.check_same_device(name, part, "the features", features)
        checks.require_storage(part)
        count += part.shape[0]
    checks.check_count("boxes", count)
