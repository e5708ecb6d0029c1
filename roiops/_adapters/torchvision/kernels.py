"""Overrides of torchvision's dispatcher kernels.

The dispatcher cannot take a kernel away while another thread calls the op. So ours are registered once and
for good, and pass every call on while the patch is off.
"""

import functools
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import DispatchKey, Tensor

from roiops._adapters.torchvision import serving
from roiops._ops.boxes.box_iou_rotated import box_iou_rotated
from roiops._ops.pooling.roi_pool import in_output_order
from roiops._runtime import torch_private

_ON = threading.Event()

# These have the argument names of torchvision's schemas. None means "not ours".


def _nms(dets: Tensor, scores: Tensor, iou_threshold: float) -> Tensor | None:
    return torch.ops.roiops.nms(dets, scores, iou_threshold) if iou_threshold >= 0 else None


def _roi_pool(
    input: Tensor, rois: Tensor, spatial_scale: float, pooled_height: int, pooled_width: int
) -> tuple[Tensor, Tensor] | None:
    size = (pooled_height, pooled_width)
    if not serving.within_limits(size, spatial_scale):
        return None
    out, argmax = torch.ops.roiops.roi_pool_with_argmax([input], rois, size, False, [spatial_scale], 1.0)
    return out, in_output_order(argmax).contiguous()


def _roi_align(
    input: Tensor,
    rois: Tensor,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor | None:
    size = (pooled_height, pooled_width)
    if not serving.within_limits(size, spatial_scale, sampling_ratio):
        return None
    return torch.ops.roiops.roi_align(input, rois, size, spatial_scale, sampling_ratio, aligned)


def _roi_align_backward(
    grad: Tensor,
    rois: Tensor,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    batch_size: int,
    channels: int,
    height: int,
    width: int,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor | None:
    size = (pooled_height, pooled_width)
    if grad.shape[1:] != (channels, *size) or not serving.within_limits(size, spatial_scale, sampling_ratio):
        return None
    return torch.ops.roiops.roi_align_backward(
        grad, rois, (batch_size, height, width), False, [spatial_scale], 1.0, sampling_ratio, aligned
    )[0]


def _with_channels(out: Tensor) -> tuple[Tensor, Tensor]:
    """torchvision's position-sensitive ops also give the channel that each value was read from."""
    channels = torch.arange(out.shape[1:].numel(), dtype=torch.int32, device=out.device)
    return out, channels.view(out.shape[1:]).expand_as(out).contiguous()


def _ps_roi_pool(
    input: Tensor, rois: Tensor, spatial_scale: float, pooled_height: int, pooled_width: int
) -> tuple[Tensor, Tensor] | None:
    size = (pooled_height, pooled_width)
    if not serving.within_limits(size, spatial_scale):
        return None
    return _with_channels(torch.ops.roiops.ps_roi_pool(input, rois, size, spatial_scale))


def _ps_roi_align(
    input: Tensor,
    rois: Tensor,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    sampling_ratio: int,
) -> tuple[Tensor, Tensor] | None:
    size = (pooled_height, pooled_width)
    if not serving.within_limits(size, spatial_scale, sampling_ratio):
        return None
    return _with_channels(torch.ops.roiops.ps_roi_align(input, rois, size, spatial_scale, sampling_ratio))


def _box_iou_rotated(boxes1: Tensor, boxes2: Tensor) -> Tensor | None:
    if boxes1.dim() != 2 or boxes2.dim() != 2:
        return None
    return box_iou_rotated(boxes1.detach(), boxes2.detach()).float()  # as torchvision's, whatever the input


_DEVICE_KEYS = ("CPU", "CUDA")
_ALL_KEYS = (*_DEVICE_KEYS, "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA")
_KERNELS: dict[str, tuple[Callable[..., Any], tuple[str, ...]]] = {
    "nms": (_nms, _DEVICE_KEYS),
    "roi_pool": (_roi_pool, _ALL_KEYS),
    "roi_align": (_roi_align, _ALL_KEYS),
    "_roi_align_backward": (_roi_align_backward, _DEVICE_KEYS),
    "ps_roi_pool": (_ps_roi_pool, _ALL_KEYS),
    "ps_roi_align": (_ps_roi_align, _ALL_KEYS),
    "box_iou_rotated": (_box_iou_rotated, _DEVICE_KEYS),
}
_RECENT = {"box_iou_rotated"}  # an older torchvision may lack these
# Fake tensors, dispatch modes and tracers must see torchvision's op, or what they record would need ours.
_RECORDING_KEYS = (DispatchKey.Python, DispatchKey.Functionalize, DispatchKey.PreDispatch)


def _routed(ours: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(keys: Any, *arguments: Any) -> Any:
        live = _ON.is_set() and not torch.jit.is_tracing() and not any(map(keys.has, _RECORDING_KEYS))
        result = serving.serve(ours, *arguments) if live and serving.on_our_devices(*arguments[:2]) else None
        return original(keys, *arguments) if result is None else result

    return torch_private.hidden_from_dynamo(kernel)


def _wanted() -> list[str]:
    return [name for name in _KERNELS if name not in _RECENT or hasattr(torch.ops.torchvision, name)]


def mismatch() -> str | None:
    """The first way in which torchvision is not built as this module expects."""
    for name in _wanted():
        kernel, op = _KERNELS[name][0], getattr(torch.ops.torchvision, name, None)
        if op is None or torch_private.argument_names(op.default) != serving.parameters(kernel):
            return f"it has no op torchvision::{name} of {serving.parameters(kernel)}"
    return None


@functools.cache
def _override(name: str, key: str) -> torch.library.Library | None:
    """The override lasts as long as the result, which the cache holds."""
    op = getattr(torch.ops.torchvision, name).default
    if not torch_private.has_kernel(op, "Autograd" if key.startswith("Autograd") else key):
        return None
    # Under a dispatch mode torch finds a Python kernel by its op and key alone, in a table that keeps the
    # last one registered. So such a kernel can be overridden only if we can call it directly.
    in_python = sys.modules.get("torchvision._autograd_registrations") if "Autocast" in key else None
    function = getattr(in_python, f"_autocast_{name}", None)
    if function is None and torch_private.has_python_kernel(op, key):
        return None
    original = (
        (lambda _, *rest: function(*rest)) if function else torch.library.get_kernel(op, key).call_boxed
    )
    library = torch.library.Library("torchvision", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl(name, _routed(_KERNELS[name][0], original), key, with_keyset=True, allow_override=True)
    torch_private.forget_kernels(op)
    return library


def switch_on(changes: ExitStack) -> None:
    for name in _wanted():
        for key in _KERNELS[name][1]:
            _override(name, key)
    changes.callback(_ON.clear)
    _ON.set()
