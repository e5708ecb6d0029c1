"""Greedy non-maximum suppression of rotated boxes."""

from functools import partial

import torch
from torch import Tensor

from roiops._ops.nms.nms import DYNAMIC_LENGTH, greedy_nms, greedy_output, without_classes
from roiops._runtime.registry import register


def nms_rotated(boxes: Tensor, scores: Tensor, iou_threshold: float, max_output: int | None = None) -> Tensor:
    """`nms` by the IoU that `box_iou_rotated` gives.

    `boxes` is `[N, 5]` as `(cx, cy, w, h, angle)`, in degrees counter-clockwise on the screen.
    """
    if torch.jit.is_scripting():
        return torch.ops.roiops.nms_rotated(boxes, scores, iou_threshold, max_output)
    return _nms_op(boxes, scores, iou_threshold, max_output)


def batched_nms_rotated(
    boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float, max_output: int | None = None
) -> Tensor:
    """As `nms_rotated`, but a box can only drop boxes with the same class id in `idxs`, which is `[N]`.

    `max_output` counts all classes together.
    """
    if torch.jit.is_scripting():
        return torch.ops.roiops.batched_nms_rotated(boxes, scores, idxs, iou_threshold, max_output)
    return _batched_op(boxes, scores, idxs, iou_threshold, max_output)


_kernel, _output = partial(greedy_nms, rotated=True), partial(greedy_output, rotated=True)
_nms_op = register(
    "nms_rotated(Tensor boxes, Tensor scores, float iou_threshold, SymInt? max_output=None) -> Tensor",
    kernel=without_classes(_kernel),
    outputs=without_classes(_output),
    tags=DYNAMIC_LENGTH,
)
_batched_op = register(
    "batched_nms_rotated(Tensor boxes, Tensor scores, Tensor idxs, float iou_threshold,"
    " SymInt? max_output=None) -> Tensor",
    kernel=_kernel,
    outputs=_output,
    tags=DYNAMIC_LENGTH,
)
