"""Replacements for the deformable attention that libraries have written around `grid_sample`."""

from typing import Any

import torch
from torch import Tensor

from roiops._adapters.serving import together
from roiops._ops.deformable.ms_deform_attn import ms_deform_attn


def _their_dtype(value: Tensor, weights: Tensor, discrete: bool) -> torch.dtype:
    """Autocast runs `grid_sample` in float32 on a CPU, and the sum of the samples on CUDA."""
    dtype = torch.promote_types(value.dtype, weights.dtype)
    widened = torch.is_autocast_enabled("cuda") if value.is_cuda else torch.is_autocast_enabled("cpu")
    return torch.promote_types(dtype, torch.float32) if widened and (value.is_cuda or not discrete) else dtype


def attend(
    value: Tensor, shapes: Any, locations: Tensor, weights: Tensor, points: Any = None, discrete: bool = False
) -> Tensor | str:
    """Input that we refuse is passed on: the library either takes it or raises its own error."""
    if not together(value, locations, weights):
        return "the tensors are on different devices"
    dtype = _their_dtype(value, weights, discrete)
    try:
        out = ms_deform_attn(
            value.double() if dtype is torch.float64 else value, shapes, locations, weights, points, discrete
        )
    except (TypeError, ValueError) as error:
        return f"our op refuses the input: {error}"
    return out if out.dtype is dtype else out.to(dtype)


def attend_by_method(
    value: Tensor, shapes: Any, locations: Tensor, weights: Tensor, points: Any, method: str
) -> Tensor | str:
    """RT-DETRv2's form. Its discrete points are outside the graph, so their layer's gradient stays None."""
    if method == "discrete":
        return attend(value, shapes, locations.detach(), weights, points, discrete=True)
    if method == "default":
        return attend(value, shapes, locations, weights, points)
    return f"roiops does not have the method {method!r}"


def attend_in_module(
    _self: Any,
    value: Tensor,
    _tensor: Any,
    shapes: Any,
    _starts: Any,
    locations: Any,
    weights: Any,
    _step: Any,
) -> Tensor | str:
    """transformers passes the shapes both as a tensor and as a list, and reads the list."""
    return attend(value, shapes, locations, weights)
