"""torchvision's deformable convolution: its Python function, and the two ops below that."""

import math
from typing import Any

import torch
from torch import Tensor

from roiops._adapters import serving
from roiops._ops.arguments import int_pair
from roiops._ops.deformable.deform_conv2d import backward_op, forward_op
from roiops._ops.deformable.shared import MAX_ELEMENTS
from roiops._runtime import checks
from roiops._runtime.native import work_dtype

_PAST_LIMITS = "a tensor is empty, not 4-dimensional or larger than our limit"


def _within_limits(input: Tensor, offset: Tensor, weight: Tensor) -> bool:
    """Whole batches are held to our limit for one image, which is quicker to check."""
    sizes = input.numel(), offset.numel(), weight.numel()
    if not (
        input.dim() == offset.dim() == weight.dim() == 4 and 0 < min(sizes) <= max(sizes) <= MAX_ELEMENTS
    ):
        return False
    return sizes[1] // offset.shape[1] * weight.shape[0] <= MAX_ELEMENTS


def _convolve(input: Tensor, *rest: Any) -> Tensor:
    """Under autocast torchvision multiplies in float32, and returns the dtype of its input."""
    if not torch.is_autocast_enabled("cuda" if input.is_cuda else "cpu"):
        return forward_op(input, *rest)
    checks.require_storage(input)
    return forward_op(input.to(work_dtype(input)), *rest).to(input.dtype)


def function(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    mask: Any,
) -> Tensor | str:
    given = [each for each in (bias, mask) if each is not None]
    if not (serving.plain(input, offset, weight, *given) and _within_limits(input, offset, weight)):
        return _PAST_LIMITS
    window = int_pair(stride, "stride"), int_pair(padding, "padding"), int_pair(dilation, "dilation")
    return _convolve(input, offset, weight, bias, mask, *window, True)


def _arguments(input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *rest: Any) -> Any:
    """Those of our op from those of torchvision's, or why not. Ours finds the groups from the shapes."""
    *sides, groups, offset_groups, use_mask = rest
    if not _within_limits(input, offset, weight):
        return _PAST_LIMITS
    needed = groups * weight.shape[1], 2 * offset_groups * math.prod(weight.shape[2:])
    if needed != (input.shape[1], offset.shape[1]):
        return "the groups do not match the shapes"
    return input, offset, weight, bias, mask if use_mask else None, sides[:2], sides[2:4], sides[4:], True


def forward(*theirs: Any) -> Tensor | str:
    arguments = _arguments(*theirs)
    return arguments if isinstance(arguments, str) else _convolve(*arguments)


def backward(grad: Tensor, *theirs: Any) -> tuple[Tensor, ...] | str:
    if isinstance(arguments := _arguments(*theirs), str):
        return arguments
    mask, use_mask = theirs[3], theirs[-1]
    of_input, of_offset, of_weight, of_bias, *of_mask = backward_op(grad, [*[True] * 4, use_mask], *arguments)
    return of_input, of_weight, of_offset, of_mask[0] if use_mask else torch.zeros_like(mask), of_bias
