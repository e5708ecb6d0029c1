"""The two functions of Deformable DETR's compiled module, which many repositories have copied."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from roiops._adapters import serving
from roiops._adapters.replacement import NotServed
from roiops._ops.deformable.ms_deform_attn import backward_op, forward_op


def forward(value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    return forward_op(value.detach(), locations.detach(), weights.detach(), shapes, starts, [], None, False)


def backward(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor, grad: Tensor
) -> list[Tensor]:
    """The gradients of value, locations and weights."""
    inputs = value.detach(), locations.detach(), weights.detach()
    return backward_op(grad.detach(), [True, True, True], *inputs, shapes, starts, [], None, False)


def _forward(
    value: Tensor, shapes: Tensor, starts: Tensor, at: Tensor, weights: Tensor, _step: int
) -> Tensor:
    if serving.is_recording():  # Mask2Former and MaskDINO catch this, and record their Python function
        raise NotServed(
            "the compiled deformable attention cannot be traced or exported, nor can roiops in its place. "
            "Make the layer call the repository's own PyTorch function for that"
        )
    return forward(value, shapes, starts, at, weights)


def _backward(
    value: Tensor, shapes: Tensor, starts: Tensor, at: Tensor, weights: Tensor, grad: Tensor, _step: int
) -> list[Tensor]:
    return backward(value, shapes, starts, at, weights, grad)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "ms_deform_attn_forward": _forward,
    "ms_deform_attn_backward": _backward,
}


def find(name: str) -> Callable[..., Any]:
    if name not in FUNCTIONS:
        raise AttributeError(f"roiops stands in for this compiled module, and does not have {name!r}")
    return FUNCTIONS[name]
