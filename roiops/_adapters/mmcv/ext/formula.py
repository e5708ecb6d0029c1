"""Runs a formula of torch ops as a kernel: in float32 or float64, even under autocast, and with no graph."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from roiops._runtime.native import work_dtype


def value(formula: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
    dtype = work_dtype(*inputs)
    with torch.autocast(inputs[0].device.type, enabled=False):
        return formula(*(each.detach().to(dtype) for each in inputs))


def gradients(formula: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor) -> tuple[Tensor, ...]:
    """mmcv keeps only the inputs for its backward pass, so this works the value out again."""
    dtype = work_dtype(*inputs)
    with torch.autocast(grad.device.type, enabled=False), torch.enable_grad():
        leaves = [each.detach().to(dtype).requires_grad_() for each in inputs]
        return torch.autograd.grad(formula(*leaves), leaves, grad.to(dtype))
