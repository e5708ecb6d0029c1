"""mmcv's boxes and thresholds in our terms."""

import numpy as np
import torch
from torch import Tensor

from roiops._adapters.replacement import NotServed
from roiops._runtime.native import work_dtype


def lacking(what: str) -> NotServed:
    return NotServed(
        f"roiops stands in for mmcv's compiled ops, and does not have {what}. That needs an mmcv with "
        "its own compiled ops, which roiops.patch_mmcv() can still speed up"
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


def rotated_rois(rois: Tensor, clockwise: bool) -> Tensor:
    """Our angles are in degrees counter-clockwise, and mmcv's in radians."""
    rois = working(rois)
    degrees = rois[:, -1:].rad2deg()
    return torch.cat([rois[:, :-1], -degrees if clockwise else degrees], dim=1)


def rotated_boxes(boxes: Tensor, clockwise: bool = True) -> Tensor:
    """`[..., 5]` boxes as our IoU takes them, with their gradient. For mmcv two negative sides cancel."""
    centres, sides, radians = boxes.to(work_dtype(boxes)).split([2, 2, 1], dim=-1)
    degrees = radians.rad2deg()
    return torch.cat([centres, sides * sides[..., :1].sign(), -degrees if clockwise else degrees], dim=-1)


def just_below(threshold: float, dtype: torch.dtype) -> float:
    """A value of `dtype` is above this if and only if it is `threshold` or more."""
    kind = np.float64 if dtype is torch.float64 else np.float32
    return float(np.nextafter(kind(threshold), kind(-np.inf)))
