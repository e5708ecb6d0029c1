"""Valid calls of every public op and module, for `python -m roiops` and the tests that all ops share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import roiops
from roiops._runtime.transforms import each_tensor, tensors_in
from roiops.reference import _boxes, _deformable, _nms, _pooling
from roiops.reference._shared import SampleInputs

Samples = dict[str, tuple[Callable[..., Any], list[tuple[Any, ...]]]]


def samples(count: int = 20, channels: int = 3, seed: int = 0) -> Samples:
    """By public name: the function or module, and arguments in each form that it takes.

    Args:
        count: the boxes in a call, of which a tenth or so are pooled.
    """
    given, table = SampleInputs(count, channels, seed), Samples()
    for family in (_pooling, _nms, _boxes, _deformable):
        for op, calls in family._sample_calls(roiops, given).items():
            name = op if isinstance(op, str) else type(op).__name__
            table[name] = (getattr(roiops, op) if isinstance(op, str) else op, calls)
    return table


def results(op: Callable[..., Any], arguments: tuple[Any, ...]) -> list[Tensor]:
    """The outputs, and then the gradient of each argument that gets one."""
    arguments = each_tensor(
        lambda tensor: tensor.detach().requires_grad_(tensor.is_floating_point()), arguments
    )
    outputs = tensors_in(op(*arguments))
    if ends := [output for output in outputs if output.requires_grad]:
        weights = [
            (torch.arange(end.numel(), device=end.device) % 5 - 2).view_as(end).to(end) for end in ends
        ]
        sources = [tensor for tensor in tensors_in(arguments) if tensor.requires_grad]
        outputs += tensors_in(torch.autograd.grad(ends, sources, weights, allow_unused=True))
    return [output.detach() for output in outputs]
