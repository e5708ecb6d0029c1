"""Sends torchvision's NMS and RoI pooling to our ops, in two layers.

Its Python functions get new code in place, so every reference to them follows. Whatever they pass on, and
every scripted, traced or exported graph, reaches its dispatcher kernels, which are overridden too. Both
layers hand what we do not serve to the original.
"""

import functools
import importlib
import inspect
import re
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from numbers import Integral
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.nn.modules.utils import _pair

from roiops import _checks, _native, _pooling
from roiops._roi_align import MAX_SAMPLING_RATIO
from roiops._roi_pool import _in_output_order

_OLDEST = (0, 26)
_FLOAT32 = torch.finfo(torch.float32)
_LOCK = threading.RLock()
_originals: dict[str, Callable[..., Tensor]] = {}


class TorchvisionPatch:
    """What `patch_torchvision` returns. Only the handle that applied the patch can take it off."""

    _owner: "TorchvisionPatch | None" = None

    def __init__(self) -> None:
        self._changes = ExitStack()
        self.__enter__()

    def __enter__(self) -> "TorchvisionPatch":
        with _LOCK:
            if TorchvisionPatch._owner is None:
                self._changes, TorchvisionPatch._owner = _apply(), self
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def undo(self) -> None:
        """Restore torchvision, unless it was patched already when this handle was made."""
        with _LOCK:
            if TorchvisionPatch._owner is self:
                TorchvisionPatch._owner = None
                self._changes.close()


def patch_torchvision() -> TorchvisionPatch:
    """Run torchvision's `nms`, `batched_nms`, `roi_pool`, `roi_align` and `MultiScaleRoIAlign` on our ops.

    It takes effect at once, in the whole process, also for earlier imports and existing models. It lasts
    until the end of a `with` block on the result, or until its `undo()`. See docs/switching.md.

    Raises:
        RuntimeError: if this torchvision cannot be patched. Nothing has changed then.
    """
    return TorchvisionPatch()


# What we serve. Input that is wrong for torchvision too, such as a bad image index, gets our errors.


def _on_our_devices(*tensors: Tensor) -> bool:
    cuda = _native.core.cuda is not None and not torch.version.hip
    return all(
        (tensor.is_cpu or (cuda and tensor.is_cuda)) and tensor.dtype in _checks.REAL_DTYPES
        for tensor in tensors
    )


def _plain(*values: Any) -> bool:
    """Whether these are ordinary tensors of ours, and no graph is being recorded to be saved."""
    return (
        all(type(value) in (Tensor, torch.nn.Parameter) for value in values)
        and not torch.jit.is_tracing()
        and not torch.compiler._is_exporting_flag  # torch 2.11's is_exporting() is true for compile too
        and _on_our_devices(*values)
    )


def _within_limits(size: Sequence[Any], scale: float, sampling_ratio: int = 0) -> bool:
    return (
        len(size) == 2
        and all(isinstance(side, (int, Integral)) and side <= _pooling.MAX_BINS for side in size)
        and _FLOAT32.tiny <= scale <= _FLOAT32.max
        and sampling_ratio <= MAX_SAMPLING_RATIO
    )


def _serves_pooling(input: Tensor, boxes: Any, output_size: Any, scale: float, ratio: int = 0) -> bool:
    parts = boxes if isinstance(boxes, (list, tuple)) else [boxes]
    return _plain(input, *parts) and _within_limits(_pair(output_size), scale, ratio)


def _serves_pyramid(levels: list[Tensor], scales: list[float] | None, mapper: Any) -> bool:
    """Whether our choice of level is `mapper`'s, which counts list positions as if the strides doubled."""
    from torchvision.ops.poolers import LevelMapper

    return (
        type(mapper) is LevelMapper
        and mapper.eps == 1e-6
        and scales is not None
        and 1 <= len(levels) == len(scales) <= _native.core.max_levels
        and list(scales) == [2.0**-level for level in range(mapper.k_min, mapper.k_max + 1)]
        and _plain(*levels)
        and all(level.dtype == levels[0].dtype and level.shape[:2] == levels[0].shape[:2] for level in levels)
    )


# Only the code of these five is used. It runs with the globals and the defaults of the function of the same
# name in torchvision, so each has to import what it needs.


def _nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    from roiops import _patch, nms

    ours = _patch._plain(boxes, scores) and iou_threshold >= 0
    return (nms if ours else _patch._originals["nms"])(boxes, scores, iou_threshold)


def _batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    from roiops import _patch, batched_nms

    # torchvision also takes `torch.empty(0)` for no boxes, and class ids from another device.
    if _patch._plain(boxes, scores, idxs) and iou_threshold >= 0 and boxes.dim() == 2 and idxs.dim() == 1:
        return batched_nms(boxes, scores, idxs.to(boxes.device), iou_threshold)
    return _patch._originals["batched_nms"](boxes, scores, idxs, iou_threshold)


def _roi_pool(input: Tensor, boxes: Any, output_size: Any, spatial_scale: float) -> Tensor:
    from roiops import _patch, roi_pool

    if _patch._serves_pooling(input, boxes, output_size, spatial_scale):
        return roi_pool(input, boxes, _patch._pair(output_size), spatial_scale)
    return _patch._originals["roi_pool"](input, boxes, output_size, spatial_scale)


def _roi_align(
    input: Tensor, boxes: Any, output_size: Any, spatial_scale: float, sampling_ratio: int, aligned: bool
) -> Tensor:
    from roiops import _patch, roi_align

    if _patch._serves_pooling(input, boxes, output_size, spatial_scale, sampling_ratio):
        size = _patch._pair(output_size)
        return roi_align(input, boxes, size, spatial_scale, sampling_ratio, bool(aligned))
    return _patch._originals["roi_align"](input, boxes, output_size, spatial_scale, sampling_ratio, aligned)


def _multiscale_roi_align(
    x_filtered: list[Tensor], boxes: Any, output_size: Any, sampling_ratio: int, scales: Any, mapper: Any
) -> Tensor:
    """The work of `MultiScaleRoIAlign.forward`. The module keeps its own choice of maps and scales."""
    from roiops import _patch, pyramid_roi_align

    if _patch._serves_pyramid(x_filtered, scales, mapper) and _patch._serves_pooling(
        x_filtered[0], boxes, output_size, scales[0], sampling_ratio
    ):
        return pyramid_roi_align(
            x_filtered, boxes, output_size, scales, sampling_ratio, False, mapper.s0, mapper.lvl0
        )
    original = _patch._originals["_multiscale_roi_align"]
    return original(x_filtered, boxes, output_size, sampling_ratio, scales, mapper)


_FUNCTIONS: dict[tuple[str, str], Callable[..., Tensor]] = {
    ("boxes", "nms"): _nms,
    ("boxes", "batched_nms"): _batched_nms,
    ("roi_pool", "roi_pool"): _roi_pool,
    ("roi_align", "roi_align"): _roi_align,
    ("poolers", "_multiscale_roi_align"): _multiscale_roi_align,
}


# The dispatcher's kernels, with the argument names of torchvision's schemas. None means "not ours".


def _nms_kernel(dets: Tensor, scores: Tensor, iou_threshold: float) -> Tensor | None:
    return torch.ops.roiops.nms(dets, scores, iou_threshold) if iou_threshold >= 0 else None


def _roi_pool_kernel(
    input: Tensor, rois: Tensor, spatial_scale: float, pooled_height: int, pooled_width: int
) -> tuple[Tensor, Tensor] | None:
    size = (pooled_height, pooled_width)
    if not _within_limits(size, spatial_scale):
        return None
    out, argmax = torch.ops.roiops.roi_pool_with_argmax([input], rois, size, False, [spatial_scale], 1.0)
    return out, _in_output_order(argmax).contiguous()


def _roi_align_kernel(
    input: Tensor,
    rois: Tensor,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor | None:
    size = (pooled_height, pooled_width)
    if not _within_limits(size, spatial_scale, sampling_ratio):
        return None
    return torch.ops.roiops.roi_align(input, rois, size, spatial_scale, sampling_ratio, aligned)


def _roi_align_backward_kernel(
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
    if grad.shape[1:] != (channels, *size) or not _within_limits(size, spatial_scale, sampling_ratio):
        return None
    return torch.ops.roiops.roi_align_backward(
        grad, rois, (batch_size, height, width), False, [spatial_scale], 1.0, sampling_ratio, aligned
    )[0]


_DEVICE_KEYS = ("CPU", "CUDA")
_ALL_KEYS = (*_DEVICE_KEYS, "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA")
_KERNELS: dict[str, tuple[Callable[..., Any], tuple[str, ...]]] = {
    "nms": (_nms_kernel, _DEVICE_KEYS),
    "roi_pool": (_roi_pool_kernel, _ALL_KEYS),
    "roi_align": (_roi_align_kernel, _ALL_KEYS),
    "_roi_align_backward": (_roi_align_backward_kernel, _DEVICE_KEYS),
}
# Fake tensors, dispatch modes and tracers must see torchvision's op, or what they record would need ours.
_RECORDING_KEYS = (DispatchKey.Python, DispatchKey.Functionalize, DispatchKey.PreDispatch)


def _routed(ours: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    @torch.compiler.disable
    def kernel(keys: DispatchKeySet, *arguments: Any) -> Any:
        recording = torch.jit.is_tracing() or any(keys.has(key) for key in _RECORDING_KEYS)
        result = ours(*arguments) if not recording and _on_our_devices(*arguments[:2]) else None
        return original(keys, *arguments) if result is None else result

    return kernel


def _parameters(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function, follow_wrapped=False).parameters)


def _find_function(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(f"torchvision.ops.{module}"), name, None)
    except ImportError:
        return None


def _mismatch(version: str) -> str | None:
    """The first way in which torchvision is not built as this module expects."""
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
        return "it is too old"
    for (module, name), ours in _FUNCTIONS.items():
        theirs = _find_function(module, name)
        if type(theirs) is not FunctionType or theirs.__closure__ or _parameters(theirs) != _parameters(ours):
            return f"torchvision.ops.{module}.{name} is not a plain function of {_parameters(ours)}"
    pooler = _find_function("poolers", "MultiScaleRoIAlign")
    if not pooler or not _find_function("poolers", "LevelMapper"):
        return "torchvision.ops.poolers lacks MultiScaleRoIAlign or LevelMapper"
    if "_multiscale_roi_align" not in inspect.unwrap(pooler.forward).__code__.co_names:
        return "MultiScaleRoIAlign.forward does not call _multiscale_roi_align"
    for name, (kernel, _) in _KERNELS.items():
        op = getattr(torch.ops.torchvision, name, None)
        if op is None or [argument.name for argument in op.default._schema.arguments] != _parameters(kernel):
            return f"it has no op torchvision::{name} of {_parameters(kernel)}"
    return None


def _replace_code(name: str, function: Any, ours: Callable[..., Any], changes: ExitStack) -> None:
    original = FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
    _originals[name] = functools.update_wrapper(original, function)
    del original.__dict__["__wrapped__"]
    changes.callback(setattr, function, "__code__", function.__code__)
    changes.callback(function.__dict__.pop, "__wrapped__", None)
    function.__wrapped__ = original  # so `inspect`, and with it TorchScript, still reads torchvision's source
    function.__code__ = ours.__code__


def _register(library: torch.library.Library, name: str, key: str, kernel: Any, with_keyset: bool) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl(name, kernel, key, with_keyset=with_keyset, allow_override=True)


def _override_kernel(name: str, key: str, ours: Callable[..., Any], changes: ExitStack) -> None:
    op = getattr(torch.ops.torchvision, name).default
    theirs = "Autograd" if key.startswith("Autograd") else key  # one kernel for all devices
    if not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), theirs):
        return
    # Under a dispatch mode torch finds a Python kernel by its op and key alone, in a table that keeps the
    # last one registered. So such a kernel can be overridden only if we can call it and register it again.
    in_python = sys.modules.get("torchvision._autograd_registrations") if "Autocast" in key else None
    function = getattr(in_python, f"_autocast_{name}", None)
    if function is None and f"torchvision/{name}/{key}" in torch.library._impls:
        return
    original = (
        (lambda _, *rest: function(*rest)) if function else torch.library.get_kernel(op, key).call_boxed
    )
    library = torch.library.Library("torchvision", "IMPL")
    changes.callback(op._dispatch_cache.clear)  # the Python dispatcher's memory of which keys have kernels
    changes.callback(library._destroy)
    if function:
        changes.callback(_register, library, name, key, function, False)
    _register(library, name, key, _routed(ours, original), True)
    op._dispatch_cache.clear()


def _apply() -> ExitStack:
    """Patches all or nothing. Closing the result undoes it."""
    import torchvision

    if mismatch := _mismatch(torchvision.__version__):
        raise RuntimeError(
            f"roiops cannot patch torchvision {torchvision.__version__}: {mismatch}. It is tested with "
            "0.26 and 0.29. Nothing was changed, and roiops' own functions still work"
        )
    with ExitStack() as changes:
        for name, (kernel, keys) in _KERNELS.items():
            for key in keys:
                _override_kernel(name, key, kernel, changes)
        for (module, name), ours in _FUNCTIONS.items():
            _replace_code(name, _find_function(module, name), ours, changes)
        return changes.pop_all()
