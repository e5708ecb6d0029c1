"""The functions of `mmcv._ext`, with its names for them and for their arguments.

Most fill tensors that the caller made. As in mmcv, a forward pass overwrites its output, and a backward pass
adds to the gradients of features and weights. Scratch tensors and step sizes are taken and ignored.
"""

from collections.abc import Callable
from typing import Any, NoReturn

from roiops._adapters import MMCV_OPS
from roiops._adapters.mmcv.conventions import lacking
from roiops._adapters.mmcv.ext import (
    attention,
    deform_conv,
    focal_loss,
    masked_conv,
    overlaps,
    pooling,
    suppression,
    sync_bn,
)
from roiops._adapters.replacement import Compiled, StandIn


def get_compiler_version() -> str:
    """mmcv puts this in its report on the environment."""
    return "none: roiops stands in"


def _by_name(*functions: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return {function.__name__: function for function in functions}


KERNELS = _by_name(
    suppression.nms,
    suppression.softnms,
    suppression.nms_rotated,
    overlaps.box_iou_rotated,
    pooling.roi_align_forward,
    pooling.roi_align_backward,
    pooling.roi_align_rotated_forward,
    pooling.roi_align_rotated_backward,
)
# These are made of torch's and torchvision's ops.
_FORMULAS = _by_name(
    attention.ms_deform_attn_forward,
    attention.ms_deform_attn_backward,
    deform_conv.deform_conv_forward,
    deform_conv.deform_conv_backward_input,
    deform_conv.deform_conv_backward_parameters,
    deform_conv.modulated_deform_conv_forward,
    deform_conv.modulated_deform_conv_backward,
    focal_loss.sigmoid_focal_loss_forward,
    focal_loss.sigmoid_focal_loss_backward,
    focal_loss.softmax_focal_loss_forward,
    focal_loss.softmax_focal_loss_backward,
    masked_conv.masked_im2col_forward,
    masked_conv.masked_col2im_forward,
    overlaps.diff_iou_rotated_sort_vertices_forward,
    sync_bn.sync_bn_forward_mean,
    sync_bn.sync_bn_forward_var,
    sync_bn.sync_bn_forward_output,
    sync_bn.sync_bn_backward_param,
    sync_bn.sync_bn_backward_data,
)
_SERVED = {
    **KERNELS,
    **_FORMULAS,
    **dict.fromkeys(["get_compiler_version", "get_compiling_cuda_version"], get_compiler_version),
}


def _find(name: str) -> Callable[..., Any]:
    """mmcv checks on import that all its ops exist, so one that we lack fails only when it is called."""
    if name in _SERVED:
        return _SERVED[name]
    if name.startswith("_"):
        raise AttributeError(f"module 'mmcv._ext' has no attribute {name!r}")

    def missing(*_: Any, **__: Any) -> NoReturn:
        raise lacking(f"mmcv._ext.{name}")

    return missing


def find(name: str) -> Callable[..., Any]:
    """The `__getattr__` of the linked module. Installed links import this, so it keeps its name and place."""
    MMCV_OPS.keep_on()
    return _find(name)


# Where mmcv has compiled ops, they keep all that we have no kernel for.
TABLE = [
    StandIn("mmcv._ext", _find),
    *(Compiled(f"mmcv._ext:{name}", ours) for name, ours in KERNELS.items()),
]
