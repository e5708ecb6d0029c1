"""Replacements for the functions in `torchvision.ops`. Each has the parameters of the original."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from roiops._adapters import serving
from roiops._adapters.replacement import Function
from roiops._adapters.torchvision import deform_conv, kernels
from roiops._adapters.torchvision.conventions import (
    BAD_THRESHOLD,
    PAST_LIMITS,
    can_pool,
    nms_threshold,
    with_their_errors,
)
from roiops._ops.boxes.box_iou import box_iou
from roiops._ops.nms.nms import batched_nms, nms
from roiops._ops.pooling.ps_roi import ps_roi_align, ps_roi_pool
from roiops._ops.pooling.pyramid import pyramid_roi_align
from roiops._ops.pooling.roi_align import roi_align
from roiops._ops.pooling.roi_pool import roi_pool
from roiops._runtime import checks, native

_CANNOT_POOL = f"{PAST_LIMITS}, or the boxes are not a matrix"


def _nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor | str:
    if not (serving.plain(boxes, scores) and iou_threshold >= 0):
        return BAD_THRESHOLD
    return nms(boxes, scores, nms_threshold(boxes, iou_threshold))


def _batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor | str:
    # torchvision also takes any empty tensor for no boxes, and class ids from another device.
    if not (
        serving.plain(boxes, scores, idxs) and iou_threshold >= 0 and boxes.dim() == 2 and idxs.dim() == 1
    ):
        return f"{BAD_THRESHOLD}, or the boxes are not [N, 4] with [N] classes"
    if idxs.device != boxes.device:
        checks.require_storage(idxs)
        idxs = idxs.to(boxes.device)
    return batched_nms(boxes, scores, idxs, nms_threshold(boxes, iou_threshold))


def _box_iou(boxes1: Tensor, boxes2: Tensor, fmt: str) -> Tensor | str:
    if fmt not in ("cxcywhr", "xywhr", "xyxyxyxy") or not serving.plain(boxes1, boxes2):
        return "only the rotated formats are replaced"
    return box_iou(boxes1, boxes2, fmt).float()  # as torchvision's, whatever the input


def _pooling(ours: Callable[..., Tensor]) -> Callable[..., Tensor | str]:
    def pool(
        input: Tensor, boxes: Any, output_size: Any, spatial_scale: float, *sampling: Any
    ) -> Tensor | str:
        if not can_pool(input, boxes, output_size, spatial_scale, *sampling[:1]):
            return _CANNOT_POOL
        return ours(input, boxes, output_size, spatial_scale, *sampling[:1], *map(bool, sampling[1:]))

    return pool


def _chooses_our_levels(mapper: Any, levels: list[Tensor], scales: list[float] | None) -> bool:
    """The mapper counts positions in the list, as if the strides doubled."""
    return (
        mapper.eps == 1e-6
        and scales is not None
        and 1 <= len(levels) == len(scales) <= native.core.max_levels
        and 1 <= (used := mapper.k_max - mapper.k_min + 1) <= len(scales)
        and list(scales[:used]) == [2.0**-level for level in range(mapper.k_min, mapper.k_max + 1)]
        and serving.plain(*levels)
        and all(level.dtype == levels[0].dtype and level.shape[:2] == levels[0].shape[:2] for level in levels)
    )


def _numbered(boxes: Any, features: Tensor) -> Any:
    """A long list of boxes as RoIs, in three ops. The pooling ops would take one for each image."""
    long = serving.is_eager() and isinstance(boxes, list) and 2 < len(boxes) <= len(features)
    if not (long and serving.are_boxes(*boxes) and serving.together(features, *boxes)):
        return boxes
    for each in boxes:
        checks.require_storage(each)
    images = np.repeat(np.arange(len(boxes)), [len(each) for each in boxes])[:, None]
    return torch.cat([serving.upload(images, features.device, torch.float32), torch.cat(boxes)], dim=1)


def _multiscale_roi_align(
    x_filtered: list[Tensor], boxes: Any, output_size: Any, sampling_ratio: int, scales: Any, mapper: Any
) -> Tensor | str:
    """The work of `MultiScaleRoIAlign.forward`. The module keeps its own choice of maps and scales."""
    if not _chooses_our_levels(mapper, x_filtered, scales):
        return "the levels' strides do not double, their dtypes differ, or the level mapper was changed"
    if not can_pool(x_filtered[0], boxes, output_size, scales[0], sampling_ratio):
        return _CANNOT_POOL
    # Maps past the mapper's last level get no RoIs, such as MobileNet's second one of stride 32.
    used = mapper.k_max - mapper.k_min + 1
    scales = [*scales[:used], *(2.0 ** -(40 + level) for level in range(used, len(scales)))]
    rois = _numbered(boxes, x_filtered[0])
    return pyramid_roi_align(
        x_filtered, rois, output_size, scales, sampling_ratio, False, mapper.s0, mapper.lvl0
    )


def _row(name: str, ours: Callable[..., Any], **options: Any) -> Function:
    return Function(f"torchvision.ops.{name}", with_their_errors(ours), **options)


TABLE = [
    _row("boxes:nms", _nms),
    _row("boxes:batched_nms", _batched_nms),
    _row("boxes:box_iou", _box_iou, leaves=("_box_inter_union",)),
    _row("roi_pool:roi_pool", _pooling(roi_pool)),
    _row("roi_align:roi_align", _pooling(roi_align)),
    _row("ps_roi_pool:ps_roi_pool", _pooling(ps_roi_pool)),
    _row("ps_roi_align:ps_roi_align", _pooling(ps_roi_align)),
    _row(
        "poolers:_multiscale_roi_align",
        _multiscale_roi_align,
        absorbs={"mapper.__call__": "torchvision.ops.poolers:LevelMapper.__call__"},
    ),
    _row("deform_conv:deform_conv2d", deform_conv.function),
    *kernels.TABLE,
]
