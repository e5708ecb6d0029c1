"""New code for torchvision's Python functions."""

import functools
import inspect
import pkgutil
from collections.abc import Callable
from contextlib import ExitStack
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from roiops._adapters import detours
from roiops._adapters.torchvision import serving, tensors
from roiops._ops.boxes.box_iou import box_iou
from roiops._ops.nms.nms import batched_nms, nms
from roiops._ops.pooling.ps_roi import ps_roi_align, ps_roi_pool
from roiops._ops.pooling.pyramid import pyramid_roi_align
from roiops._ops.pooling.roi_align import roi_align
from roiops._ops.pooling.roi_pool import roi_pool
from roiops._runtime import checks

_originals: dict[str, Callable[..., Any]] = {}
_patched: dict[str, Callable[..., Any]] = {}

# Each of these has the parameters of torchvision's function. None means "not ours".


def _nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor | None:
    return nms(boxes, scores, iou_threshold) if serving.plain(boxes, scores) and iou_threshold >= 0 else None


def _batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor | None:
    # torchvision also takes any empty tensor for no boxes, and class ids from another device.
    if not (
        serving.plain(boxes, scores, idxs) and iou_threshold >= 0 and boxes.dim() == 2 and idxs.dim() == 1
    ):
        return None
    from torchvision.ops import boxes as theirs

    if theirs.nms is not _patched["ops.boxes:nms"]:  # torchvision would call the user's own
        return None
    if idxs.device != boxes.device:
        checks.require_storage(idxs)
        idxs = idxs.to(boxes.device)
    return batched_nms(boxes, scores, idxs, iou_threshold)


def _box_iou(boxes1: Tensor, boxes2: Tensor, fmt: str) -> Tensor | None:
    if fmt not in ("cxcywhr", "xywhr", "xyxyxyxy") or not serving.plain(boxes1, boxes2):
        return None
    return box_iou(boxes1, boxes2, fmt).float()  # as torchvision's, whatever the input


def _roi_pool(input: Tensor, boxes: Any, output_size: Any, spatial_scale: float) -> Tensor | None:
    if not serving.pooling(input, boxes, output_size, spatial_scale):
        return None
    return roi_pool(input, boxes, output_size, spatial_scale)


def _roi_align(
    input: Tensor, boxes: Any, output_size: Any, spatial_scale: float, sampling_ratio: int, aligned: bool
) -> Tensor | None:
    if not serving.pooling(input, boxes, output_size, spatial_scale, sampling_ratio):
        return None
    return roi_align(input, boxes, output_size, spatial_scale, sampling_ratio, bool(aligned))


def _ps_roi_pool(input: Tensor, boxes: Any, output_size: Any, spatial_scale: float) -> Tensor | None:
    if not serving.pooling(input, boxes, output_size, spatial_scale):
        return None
    return ps_roi_pool(input, boxes, output_size, spatial_scale)


def _ps_roi_align(
    input: Tensor, boxes: Any, output_size: Any, spatial_scale: float, sampling_ratio: int
) -> Tensor | None:
    if not serving.pooling(input, boxes, output_size, spatial_scale, sampling_ratio):
        return None
    return ps_roi_align(input, boxes, output_size, spatial_scale, sampling_ratio)


def _numbered(boxes: Any, features: Tensor) -> Any:
    """A long list of boxes as RoIs, in three ops. The pooling ops would take one for each image."""
    long = serving.eager() and isinstance(boxes, list) and 2 < len(boxes) <= len(features)
    if not (long and tensors.are_boxes(*boxes) and tensors.together(features, *boxes)):
        return boxes
    for each in boxes:
        checks.require_storage(each)
    images = np.repeat(np.arange(len(boxes)), [len(each) for each in boxes])[:, None]
    return torch.cat([tensors.upload(images, features.device, torch.float32), torch.cat(boxes)], dim=1)


def _multiscale_roi_align(
    x_filtered: list[Tensor], boxes: Any, output_size: Any, sampling_ratio: int, scales: Any, mapper: Any
) -> Tensor | None:
    """The work of `MultiScaleRoIAlign.forward`. The module keeps its own choice of maps and scales."""
    if not serving.pyramid(x_filtered, scales, mapper):
        return None
    if not serving.pooling(x_filtered[0], boxes, output_size, scales[0], sampling_ratio):
        return None
    # Maps past the mapper's last level get no RoIs, such as MobileNet's second one of stride 32.
    used = mapper.k_max - mapper.k_min + 1
    scales = [*scales[:used], *(2.0 ** -(40 + level) for level in range(used, len(scales)))]
    return pyramid_roi_align(
        x_filtered,
        _numbered(boxes, x_filtered[0]),
        output_size,
        scales,
        sampling_ratio,
        False,
        mapper.s0,
        mapper.lvl0,
    )


# By their paths in torchvision.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "ops.boxes:nms": _nms,
    "ops.boxes:batched_nms": _batched_nms,
    "ops.boxes:box_iou": _box_iou,
    "ops.roi_pool:roi_pool": _roi_pool,
    "ops.roi_align:roi_align": _roi_align,
    "ops.ps_roi_pool:ps_roi_pool": _ps_roi_pool,
    "ops.ps_roi_align:ps_roi_align": _ps_roi_align,
    "ops.poolers:_multiscale_roi_align": _multiscale_roi_align,
}


def call(path: str, *arguments: Any) -> Any:
    """Where every patched function goes."""
    result = serving.serve(_FUNCTIONS[path], *arguments)
    return _originals[path](*arguments) if result is None else result


def _find(path: str) -> Any:
    try:
        return pkgutil.resolve_name(f"torchvision.{path}")
    except (ImportError, AttributeError):
        return None


def mismatch() -> str | None:
    """The first way in which torchvision is not built as this module expects."""
    for path, ours in _FUNCTIONS.items():
        theirs, needed = _find(path), serving.parameters(ours)
        if type(theirs) is not FunctionType or theirs.__closure__ or serving.parameters(theirs) != needed:
            return f"torchvision.{path.replace(':', '.')} is not a plain function of {needed}"
    forward = _find("ops.poolers:MultiScaleRoIAlign.forward")
    if not forward or not _find("ops.poolers:LevelMapper"):
        return "torchvision.ops.poolers lacks MultiScaleRoIAlign or LevelMapper"
    if "_multiscale_roi_align" not in inspect.unwrap(forward).__code__.co_names:
        return "MultiScaleRoIAlign.forward does not call _multiscale_roi_align"
    return None


@functools.cache
def _detour(path: str, theirs: CodeType) -> CodeType:
    names = ", ".join(serving.parameters(_FUNCTIONS[path]))
    return detours.in_place_of(theirs, names, f"from {__name__} import call; return call({path!r}, {names})")


def switch_on(changes: ExitStack) -> None:
    from roiops._adapters.torchvision import detection

    for path in _FUNCTIONS:
        function = _patched[path] = _find(path)
        _originals[path] = detours.copy_of(function)
        detours.swap(function, _detour(path, function.__code__), changes)
    detection.switch_on(changes)
