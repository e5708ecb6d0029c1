"""The two functions of Deformable DETR's compiled module, which many repositories have copied."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from roiops._adapters import serving
from roiops._adapters.cpu_fallback import with_cpu_fallback
from roiops._ops.deformable.ms_deform_attn import backward_op, forward_op, ms_deform_attn_in_torch


def forward(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor, _step: int
) -> Tensor:
    rest = shapes, starts, (), None, False
    if serving.is_recording():  # the ONNX exporter takes the ops that it finds inside an autograd function
        return ms_deform_attn_in_torch(value, locations, weights, *rest)
    return forward_op(value.detach(), locations.detach(), weights.detach(), *rest)


def backward(
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    grad: Tensor,
    _step: int,
) -> list[Tensor]:
    """The gradients of value, locations and weights."""
    inputs = value.detach(), locations.detach(), weights.detach()
    return backward_op(grad.detach(), [True, True, True], *inputs, shapes, starts, [], None, False)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "ms_deform_attn_forward": forward,
    "ms_deform_attn_backward": backward,
}
_STANDING_IN = {name: with_cpu_fallback(ours) for name, ours in FUNCTIONS.items()}


def find(name: str) -> Callable[..., Any]:
    if name not in FUNCTIONS:
        raise AttributeError(f"roiops stands in for this compiled module, and does not have {name!r}")
    return _STANDING_IN[name]
