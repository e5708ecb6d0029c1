"""Deformable convolution, plain and modulated."""

import math
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from roiops._ops.deformable.deform_conv2d import backward_op, forward_op


def _as_read(name: str, tensor: Tensor, shape: list[int]) -> Tensor:
    """The modulated form reads each image's first values, whatever their shape. DyHead depends on it."""
    if list(tensor.shape[1:]) == shape:
        return tensor
    if math.prod(tensor.shape[1:]) < math.prod(shape):
        raise ValueError(f"{name} must be {[len(tensor), *shape]}, got {list(tensor.shape)}")
    return tensor.flatten(1)[:, : math.prod(shape)].unflatten(1, shape)


def _write_as_read(grad: Tensor, found: Tensor) -> None:
    if grad.shape != found.shape:
        unread = math.prod(grad.shape[1:]) - math.prod(found.shape[1:])
        found = pad(found.flatten(1), (0, unread)).view(grad.shape)
    grad.copy_(found)


def _arguments(
    input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None,
    output: Tensor, offset_groups: int, window: tuple[list[int], ...],
) -> list[Any]:  # fmt: skip
    """Those of our op. In mmcv a sample exactly one cell before the map has no slope."""
    taps, size = offset_groups * math.prod(weight.shape[2:]), output.shape[2:]
    if mask is not None:
        offset, mask = _as_read("offset", offset, [2 * taps, *size]), _as_read("mask", mask, [taps, *size])
    elif offset.shape[1:] != (2 * taps, *size):
        raise ValueError(f"offset must be {[len(input), 2 * taps, *size]}, got {list(offset.shape)}")
    tensors = (each if each is None else each.detach() for each in (input, offset, weight, bias, mask))
    return [*tensors, *window, False]


def deform_conv_forward(
    input: Tensor, weight: Tensor, offset: Tensor, output: Tensor, columns: Tensor, ones: Tensor,
    kW: int, kH: int, dW: int, dH: int, padW: int, padH: int, dilationW: int, dilationH: int,
    group: int, deformable_group: int, im2col_step: int,
) -> None:  # fmt: skip
    window = [dH, dW], [padH, padW], [dilationH, dilationW]
    output.copy_(forward_op(*_arguments(input, offset, weight, None, None, output, deformable_group, window)))


def deform_conv_backward_input(
    input: Tensor, offset: Tensor, gradOutput: Tensor, gradInput: Tensor, gradOffset: Tensor,
    weight: Tensor, columns: Tensor,
    kW: int, kH: int, dW: int, dH: int, padW: int, padH: int, dilationW: int, dilationH: int,
    group: int, deformable_group: int, im2col_step: int,
) -> None:  # fmt: skip
    window = [dH, dW], [padH, padW], [dilationH, dilationW]
    arguments = _arguments(input, offset, weight, None, None, gradOutput, deformable_group, window)
    of_input, of_offset = backward_op(gradOutput.detach(), [True, True, False, False, False], *arguments)
    gradInput += of_input
    gradOffset.copy_(of_offset)


def deform_conv_backward_parameters(
    input: Tensor, offset: Tensor, gradOutput: Tensor, gradWeight: Tensor, columns: Tensor, ones: Tensor,
    kW: int, kH: int, dW: int, dH: int, padW: int, padH: int, dilationW: int, dilationH: int,
    group: int, deformable_group: int, scale: float, im2col_step: int,
) -> None:  # fmt: skip
    window = [dH, dW], [padH, padW], [dilationH, dilationW]
    # mmcv does not pass the weight, and its gradient depends only on its shape.
    arguments = _arguments(input, offset, gradWeight, None, None, gradOutput, deformable_group, window)
    (of_weight,) = backward_op(gradOutput.detach(), [False, False, True, False, False], *arguments)
    gradWeight.add_(of_weight, alpha=scale)


def modulated_deform_conv_forward(
    input: Tensor, weight: Tensor, bias: Tensor, ones: Tensor, offset: Tensor, mask: Tensor,
    output: Tensor, columns: Tensor,
    kernel_h: int, kernel_w: int, stride_h: int, stride_w: int, pad_h: int, pad_w: int,
    dilation_h: int, dilation_w: int, group: int, deformable_group: int, with_bias: bool,
) -> None:  # fmt: skip
    window = [stride_h, stride_w], [pad_h, pad_w], [dilation_h, dilation_w]
    inputs = input, offset, weight, bias if with_bias else None, mask
    output.copy_(forward_op(*_arguments(*inputs, output, deformable_group, window)))


def modulated_deform_conv_backward(
    input: Tensor, weight: Tensor, bias: Tensor, ones: Tensor, offset: Tensor, mask: Tensor, columns: Tensor,
    grad_input: Tensor, grad_weight: Tensor, grad_bias: Tensor, grad_offset: Tensor, grad_mask: Tensor,
    grad_output: Tensor,
    kernel_h: int, kernel_w: int, stride_h: int, stride_w: int, pad_h: int, pad_w: int,
    dilation_h: int, dilation_w: int, group: int, deformable_group: int, with_bias: bool,
) -> None:  # fmt: skip
    window = [stride_h, stride_w], [pad_h, pad_w], [dilation_h, dilation_w]
    inputs = input, offset, weight, bias if with_bias else None, mask
    arguments = _arguments(*inputs, grad_output, deformable_group, window)
    found = backward_op(grad_output.detach(), [True, True, True, bool(with_bias), True], *arguments)
    grad_input += found[0]
    _write_as_read(grad_offset, found[1])
    grad_weight += found[2]
    if with_bias:
        grad_bias += found[3]
    _write_as_read(grad_mask, found[-1])
