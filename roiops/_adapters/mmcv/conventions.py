"""mmcv's boxes and thresholds in our terms, and which calls we take."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from roiops._runtime import checks, native, torch_private
from roiops._runtime.native import work_dtype


class NotServed(NotImplementedError):
    """An op of mmcv, or an option of one, that we do not have. It is raised before anything is written."""

    @classmethod
    def naming(cls, what: str) -> "NotServed":
        return cls(
            f"roiops stands in for mmcv's compiled ops, and does not have {what}. That needs an mmcv with "
            "its own compiled ops, which roiops.patch_mmcv() can still speed up"
        )


def plain(*values: Any) -> bool:
    """Whether these are ordinary tensors on one of our devices, and no graph is being recorded."""
    return (
        all(checks.is_plain(value) and value.device == values[0].device for value in values)
        and (values[0].is_cpu or (values[0].is_cuda and native.has_cuda()))
        and not torch.jit.is_tracing()
        and not torch_private.is_exporting()
    )


def working(tensor: Tensor) -> Tensor:
    """`tensor` as a constant, in float32 or float64."""
    return tensor.detach().to(work_dtype(tensor))


def continuous(boxes: Tensor, offset: int) -> Tensor:
    """With an `offset` of 1, mmcv counts both end pixels of a box."""
    if not offset:
        return boxes
    boxes = working(boxes)
    return torch.cat([boxes[:, :2], boxes[:, 2:] + offset], dim=1)


def in_degrees(boxes: Tensor, clockwise: bool = True) -> Tensor:
    """Boxes or RoIs whose last column is in radians, as ours: in degrees counter-clockwise."""
    boxes = working(boxes)
    degrees = boxes[:, -1:].rad2deg()
    return torch.cat([boxes[:, :-1], -degrees if clockwise else degrees], dim=1)


def just_below(threshold: float, dtype: torch.dtype) -> float:
    """A value of `dtype` is above this if and only if it is `threshold` or more."""
    kind = np.float64 if dtype is torch.float64 else np.float32
    return float(np.nextafter(kind(threshold), kind(-np.inf)))
