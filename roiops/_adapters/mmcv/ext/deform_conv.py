"""Deformable convolution, plain and modulated, by torchvision's."""

import math
import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from roiops._adapters.mmcv.ext import formula

Pair = tuple[int, int]


@dataclass(frozen=True)
class _Convolution:
    kernel: Pair
    stride: Pair
    padding: Pair
    dilation: Pair
    offset_groups: int
    size: torch.Size  # of the output

    def __call__(self, input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        try:
            from torchvision.ops import deform_conv2d
        except ImportError as error:
            raise ImportError("roiops needs torchvision for mmcv's deformable convolution") from error

        taps = self.offset_groups * math.prod(self.kernel)
        if mask is not None:
            offset, mask = self._as_read("offset", offset, 2 * taps), self._as_read("mask", mask, taps)
        elif offset.shape[1:] != (2 * taps, *self.size):
            raise ValueError(f"offset must be {[len(input), 2 * taps, *self.size]}, got {list(offset.shape)}")
        if offset.requires_grad:
            offset = torch.where(self._before_the_map(offset), offset.detach(), offset)
        return deform_conv2d(input, offset, weight, None, self.stride, self.padding, self.dilation, mask)

    def _as_read(self, name: str, tensor: Tensor, channels: int) -> Tensor:
        """The modulated form reads each image's first values, whatever their shape. DyHead depends on it."""
        shape, values = (channels, *self.size), tensor.flatten(1)
        if values.shape[1] < math.prod(shape):
            raise ValueError(f"{name} must be {[len(tensor), *shape]}, got {list(tensor.shape)}")
        return values[:, : math.prod(shape)].unflatten(1, shape)

    def _before_the_map(self, offset: Tensor) -> Tensor:
        """A sample exactly one cell before the map, where padding starts out, has no slope in mmcv."""
        moves = offset.detach().unflatten(1, (self.offset_groups, *self.kernel, 2))
        rows, columns = (
            torch.arange(taps, device=offset.device)[:, None] * dilation
            + torch.arange(cells, device=offset.device) * stride
            - padding
            for taps, cells, stride, padding, dilation in zip(
                self.kernel, self.size, self.stride, self.padding, self.dilation, strict=True
            )
        )
        y, x = moves[..., 0, :, :] + rows[:, None, :, None], moves[..., 1, :, :] + columns[:, None, :]
        return (torch.minimum(y, x) <= -1).unsqueeze(-3).expand_as(moves).flatten(1, 4)


def deform_conv_forward(
    input: Tensor, weight: Tensor, offset: Tensor, output: Tensor, columns: Tensor, ones: Tensor,
    kW: int, kH: int, dW: int, dH: int, padW: int, padH: int, dilationW: int, dilationH: int,
    group: int, deformable_group: int, im2col_step: int,
) -> None:  # fmt: skip
    window = (kH, kW), (dH, dW), (padH, padW), (dilationH, dilationW)
    convolve = _Convolution(*window, deformable_group, output.shape[2:])
    output.copy_(formula.value(convolve, [input, weight, offset]))


def deform_conv_backward_input(
    input: Tensor, offset: Tensor, gradOutput: Tensor, gradInput: Tensor, gradOffset: Tensor,
    weight: Tensor, columns: Tensor,
    kW: int, kH: int, dW: int, dH: int, padW: int, padH: int, dilationW: int, dilationH: int,
    group: int, deformable_group: int, im2col_step: int,
) -> None:  # fmt: skip
    window = (kH, kW), (dH, dW), (padH, padW), (dilationH, dilationW)
    convolve = _Convolution(*window, deformable_group, gradOutput.shape[2:])
    by_input, by_weight, by_offset = formula.gradients(convolve, [input, weight, offset], gradOutput)
    gradInput += by_input
    gradOffset.copy_(by_offset)
    # torchvision gives every gradient at once. mmcv asks for the weight's next, with the same scratch tensor.
    vars(columns)["left"] = weakref.ref(gradOutput), by_weight


def deform_conv_backward_parameters(
    input: Tensor, offset: Tensor, gradOutput: Tensor, gradWeight: Tensor, columns: Tensor, ones: Tensor,
    kW: int, kH: int, dW: int, dH: int, padW: int, padH: int, dilationW: int, dilationH: int,
    group: int, deformable_group: int, scale: float, im2col_step: int,
) -> None:  # fmt: skip
    source, by_weight = vars(columns).pop("left", (None, None))
    if source is None or source() is not gradOutput:
        window = (kH, kW), (dH, dW), (padH, padW), (dilationH, dilationW)
        convolve = _Convolution(*window, deformable_group, gradOutput.shape[2:])
        by_weight = formula.gradients(convolve, [input, torch.zeros_like(gradWeight), offset], gradOutput)[1]
    gradWeight.add_(by_weight, alpha=scale)


def modulated_deform_conv_forward(
    input: Tensor, weight: Tensor, bias: Tensor, ones: Tensor, offset: Tensor, mask: Tensor,
    output: Tensor, columns: Tensor,
    kernel_h: int, kernel_w: int, stride_h: int, stride_w: int, pad_h: int, pad_w: int,
    dilation_h: int, dilation_w: int, group: int, deformable_group: int, with_bias: bool,
) -> None:  # fmt: skip
    window = (kernel_h, kernel_w), (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w)
    convolve = _Convolution(*window, deformable_group, output.shape[2:])
    found = formula.value(convolve, [input, weight, offset, mask])
    output.copy_(found.add_(bias.detach()[:, None, None]) if with_bias else found)


def modulated_deform_conv_backward(
    input: Tensor, weight: Tensor, bias: Tensor, ones: Tensor, offset: Tensor, mask: Tensor, columns: Tensor,
    grad_input: Tensor, grad_weight: Tensor, grad_bias: Tensor, grad_offset: Tensor, grad_mask: Tensor,
    grad_output: Tensor,
    kernel_h: int, kernel_w: int, stride_h: int, stride_w: int, pad_h: int, pad_w: int,
    dilation_h: int, dilation_w: int, group: int, deformable_group: int, with_bias: bool,
) -> None:  # fmt: skip
    window = (kernel_h, kernel_w), (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w)
    convolve = _Convolution(*window, deformable_group, grad_output.shape[2:])
    found = formula.gradients(convolve, [input, weight, offset, mask], grad_output)
    grad_input += found[0]
    grad_weight += found[1]
    grad_offset.copy_(found[2])
    grad_mask.copy_(found[3])
    if with_bias:
        grad_bias += grad_output.sum(dim=(0, 2, 3), dtype=found[0].dtype)
