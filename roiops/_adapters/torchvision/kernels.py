"""Overrides of torchvision's dispatcher kernels.

The dispatcher cannot take a kernel away while another thread calls the op. So ours are registered once and
for good, and pass every call on while the patch is off.
"""

import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import DispatchKey, Tensor

from roiops._adapters import counting, reasons, serving
from roiops._adapters.replacement import Replacement
from roiops._adapters.torchvision import deform_conv
from roiops._adapters.torchvision.conventions import (
    BAD_THRESHOLD,
    PAST_LIMITS,
    nms_threshold,
    with_their_errors,
    within_limits,
)
from roiops._ops.boxes.box_iou_rotated import box_iou_rotated
from roiops._ops.pooling.roi_pool import in_output_order
from roiops._runtime import torch_private
from roiops._startup.roiops_report import SERVED

_OURS = torch.ops.roiops

# Each takes the arguments of torchvision's op, and passes a call on by returning the reason.


def _nms(dets: Tensor, scores: Tensor, threshold: float) -> Tensor | str:
    return _OURS.nms(dets, scores, nms_threshold(dets, threshold)) if threshold >= 0 else BAD_THRESHOLD


def _pooling(ours: Callable[..., Any]) -> Callable[..., Any]:
    def pool(input: Tensor, rois: Tensor, scale: float, height: int, width: int, *sampling: Any) -> Any:
        fits = within_limits((height, width), scale, *sampling[:1])
        return ours(input, rois, (height, width), scale, *sampling) if fits else PAST_LIMITS

    return pool


def _roi_pool(input: Tensor, rois: Tensor, size: tuple[int, int], scale: float) -> tuple[Tensor, Tensor]:
    out, argmax = _OURS.roi_pool_with_argmax([input], rois, size, False, [scale], 1.0)
    return out, in_output_order(argmax).contiguous()


def _roi_align_backward(grad: Tensor, rois: Tensor, scale: float, *settings: Any) -> Tensor | str:
    *size, images, channels, height, width, ratio, aligned = settings
    if grad.shape[1:] != (channels, *size) or not within_limits(size, scale, ratio):
        return "the gradient's shape is wrong, or the bins are outside our limits"
    return _OURS.roi_align_backward(grad, rois, (images, height, width), False, [scale], 1.0, ratio, aligned)[
        0
    ]


def _with_channels(op: Callable[..., Tensor], *arguments: Any) -> tuple[Tensor, Tensor]:
    """torchvision's position-sensitive ops also give the channel that each value was read from."""
    out = op(*arguments)
    channels = torch.arange(out.shape[1:].numel(), dtype=torch.int32, device=out.device)
    return out, channels.view(out.shape[1:]).expand_as(out).contiguous()


def _box_iou_rotated(boxes1: Tensor, boxes2: Tensor) -> Tensor | str:
    if boxes1.dim() != 2 or boxes2.dim() != 2:
        return "the boxes are batched"
    return box_iou_rotated(boxes1.detach(), boxes2.detach()).float()  # as torchvision's, whatever the input


_DEVICE_KEYS = ("CPU", "CUDA")
_ALL_KEYS = (*_DEVICE_KEYS, "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA")
# Fake tensors, dispatch modes and tracers must see torchvision's op, or what they record would need ours.
_RECORDING_KEYS = (DispatchKey.Python, DispatchKey.Functionalize, DispatchKey.PreDispatch)


class Kernel(Replacement):
    """Overrides the op `torchvision::name` at these dispatch keys, if it has these parameters."""

    def __init__(self, name: str, parameters: str, ours: Callable[..., Any], keys: tuple[str, ...]) -> None:
        super().__init__(f"torchvision:{name}", with_their_errors(ours))
        self.name, self._keys, self._on = f"torch.ops.torchvision.{name}", keys, False
        self._parameters = parameters.split()
        self._library: torch.library.Library | None = None  # the overrides last as long as this does

    def apply(self, module: ModuleType, changes: ExitStack) -> None:
        packet = getattr(torch.ops.torchvision, self.attribute, None)
        if not torch_private.is_op(packet):
            return
        if not self.can_replace(
            torch_private.argument_names(packet) == self._parameters, "its schema differs"
        ):
            return
        if self._library is None:
            self._library = torch.library.Library("torchvision", "IMPL")
            for key in self._keys:
                self._override(packet, key, self._library)
        changes.callback(setattr, self, "_on", False)
        self._on = True

    def _override(self, packet: Any, key: str, library: torch.library.Library) -> None:
        op, users = packet.default, torch_private.PythonKernels(packet)
        if not torch_private.has_kernel(op, "Autograd" if key.startswith("Autograd") else key):
            return
        # Under a dispatch mode torch finds a Python kernel by its op and key alone, in a table that keeps the
        # last one registered. So such a kernel can be overridden only if we can call it directly.
        in_python = sys.modules.get("torchvision._autograd_registrations") if "Autocast" in key else None
        function = getattr(in_python, f"_autocast_{self.attribute}", None)
        if function is None and torch_private.PythonKernels(packet, [key]).exist:
            return
        theirs = (
            (lambda _, *rest: function(*rest)) if function else torch.library.get_kernel(op, key).call_boxed
        )

        @torch_private.hidden_from_dynamo
        def kernel(keys: Any, *arguments: Any) -> Any:
            if not self._on:
                return theirs(keys, *arguments)
            if users.exist:
                result = "another kernel is registered for it"
            elif torch.jit.is_tracing() or any(map(keys.has, _RECORDING_KEYS)):
                result = reasons.of_mode(eager=False) or "it ran on fake tensors or under a dispatch mode"
            elif not serving.on_our_devices(*arguments[:2]):
                result = reasons.of_tensors(arguments)
            elif not isinstance(result := self.ours(*arguments), str):
                counting.add(self.name, SERVED)
                return result
            if key in _DEVICE_KEYS:  # a call that is passed on at another key comes by again
                counting.add(self.name, result)
            return theirs(keys, *arguments)

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            library.impl(self.attribute, kernel, key, with_keyset=True, allow_override=True)
        torch_private.hide_python_kernel(packet, key)


_BINS = "rois spatial_scale pooled_height pooled_width"
_BACKWARD = f"grad {_BINS} batch_size channels height width sampling_ratio aligned"
_CONVOLUTION = (
    "input weight offset mask bias stride_h stride_w pad_h pad_w dilation_h dilation_w groups offset_groups"
    " use_mask"
)
_ps_roi_pool, _ps_roi_align = (partial(_with_channels, op) for op in (_OURS.ps_roi_pool, _OURS.ps_roi_align))
TABLE = [
    Kernel("nms", "dets scores iou_threshold", _nms, _DEVICE_KEYS),
    Kernel("roi_pool", f"input {_BINS}", _pooling(_roi_pool), _ALL_KEYS),
    Kernel("roi_align", f"input {_BINS} sampling_ratio aligned", _pooling(_OURS.roi_align), _ALL_KEYS),
    Kernel("_roi_align_backward", _BACKWARD, _roi_align_backward, _DEVICE_KEYS),
    Kernel("ps_roi_pool", f"input {_BINS}", _pooling(_ps_roi_pool), _ALL_KEYS),
    Kernel("ps_roi_align", f"input {_BINS} sampling_ratio", _pooling(_ps_roi_align), _ALL_KEYS),
    Kernel("box_iou_rotated", "boxes1 boxes2", _box_iou_rotated, _DEVICE_KEYS),
    Kernel("deform_conv2d", _CONVOLUTION, deform_conv.forward, _ALL_KEYS),
    Kernel("_deform_conv2d_backward", f"grad {_CONVOLUTION}", deform_conv.backward, _DEVICE_KEYS),
]
