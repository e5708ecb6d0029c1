"""Deformable convolution, plain and modulated. `convolution` does the work."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from roiops import reference
from roiops._ops.arguments import IntPair, int_pair
from roiops._ops.deformable import shared
from roiops._ops.deformable.convolution import Convolution
from roiops._runtime import checks
from roiops._runtime.registry import Function, register

torch.fx.wrap("int_pair")
torch.fx.wrap("for_products")


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntPair = 1,
    padding: IntPair = 0,
    dilation: IntPair = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """A convolution in which each tap reads a bilinear sample, at an offset from its usual place.

    Args:
        input: `[N, C, H, W]`.
        offset: `[N, G * kh * kw * 2, H', W']` in cells, by offset group, then tap, then `(dy, dx)`. Each of
            the `G` groups moves an equal share of the channels.
        weight: `[O, C / groups, kh, kw]`. Its groups are independent of the offset's.
        bias: `[O]`.
        mask: `[N, G * kh * kw, H', W']`, a factor for each sample.

    Returns:
        `[N, O, H', W']`, in the dtype of `input` or that of autocast. What lies off the map adds 0.
    """
    window = (int_pair(stride, "stride"), int_pair(padding, "padding"), int_pair(dilation, "dilation"))
    arguments = (for_products(input), offset, weight, bias, mask, *window, True)
    if torch.jit.is_scripting():
        return torch.ops.roiops.deform_conv2d(*arguments)
    return forward_op(*arguments)


def for_products(input: Tensor) -> Tensor:
    """Under autocast, `input` in its dtype. The op brings the weight to the dtype of its input."""
    if not torch.jit.is_scripting():
        checks.require_tensor("input", input)
        device = "cuda" if input.is_cuda else "cpu"
        if (
            torch.is_autocast_enabled(device)
            and input.is_floating_point()
            and input.dtype is not torch.float64
        ):
            checks.require_storage(input)
            return input.to(torch.get_autocast_dtype(device))
    return input


def _two(value: IntPair, name: str) -> tuple[int, int]:
    height, width = int_pair(value, name)
    return height, width


class DeformConv2d(nn.Module):
    """`deform_conv2d` as a module, with the arguments, state dict and initial values of torchvision's."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntPair,
        stride: IntPair = 1,
        padding: IntPair = 0,
        dilation: IntPair = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__()
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(f"groups must divide {in_channels} and {out_channels} channels, got {groups}")
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.stride = _two(kernel_size, "kernel_size"), _two(stride, "stride")
        self.padding, self.dilation = _two(padding, "padding"), _two(dilation, "dilation")
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels // groups, *self.kernel_size))
        self.bias: Tensor | None
        self.register_parameter("bias", nn.Parameter(torch.empty(out_channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.Conv2d.reset_parameters(self)  # type: ignore[arg-type]

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        return deform_conv2d(
            input, offset, self.weight, self.bias, self.stride, self.padding, self.dilation, mask
        )

    def extra_repr(self) -> str:
        names = ("kernel_size", "stride", "padding", "dilation", "groups")
        settings = ", ".join(f"{name}={getattr(self, name)}" for name in names)
        return f"{self.in_channels}, {self.out_channels}, {settings}, bias={self.bias is not None}"


def _output_shape(
    input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, *window: Any
) -> list[int]:
    checks.check_shape("input", input, ["N", "C", "H", "W"])
    checks.check_shape("weight", weight, ["O", "C / groups", "kh", "kw"])
    (images, channels, *size), (outputs, group_size, *kernel) = input.shape, weight.shape
    (stride, padding, dilation), pixels = window[:3], []
    for name, pair, least in (("stride", stride, 1), ("padding", padding, 0), ("dilation", dilation, 1)):
        if len(pair) != 2 or not (
            least <= pair[0] <= shared.MAX_SIDE and least <= pair[1] <= shared.MAX_SIDE
        ):
            raise ValueError(f"{name} must be two numbers from {least} to {shared.MAX_SIDE:,}, got {pair}")
    if 0 in (channels, *weight.shape) or channels % group_size or outputs % (channels // group_size):
        needed = (
            f"[O, C / groups, kh, kw], for groups that divide both O and the {channels} channels of input"
        )
        raise ValueError(f"weight must be {needed}, got {list(weight.shape)}")
    for axis, side in enumerate(size):
        if type(side) is int and side > shared.MAX_SIDE:
            checks.check_at_most("each side of input", side, shared.MAX_SIDE)
        pixels.append(
            (side + 2 * padding[axis] - dilation[axis] * (kernel[axis] - 1) - 1) // stride[axis] + 1
        )
        if side < 1 or pixels[axis] < 1:
            needed = f"as large as the kernel {kernel}"
            raise ValueError(f"input, with its padding, must be {needed}, got {list(input.shape)}")
    checks.check_shape("offset", offset, [images, "G * kh * kw * 2", *pixels], ", the size of the output")
    groups, extra = divmod(int(offset.shape[1]), 2 * int(math.prod(kernel)))
    if extra or not groups or channels % groups:
        needed = (
            f"{2 * math.prod(kernel)} channels for each of some groups that divide the {channels} of input"
        )
        raise ValueError(f"offset must have {needed}, got {list(offset.shape)}")
    if mask is not None:
        checks.check_shape("mask", mask, [images, offset.shape[1] // 2, *pixels])
    if bias is not None:
        checks.check_shape("bias", bias, [outputs])
    for name, tensor in (
        ("input", input),
        ("offset", offset),
        ("weight", weight),
        ("bias", bias),
        ("mask", mask),
    ):
        if tensor is not None and not (tensor.dtype is torch.float32 and tensor.is_cpu and input.is_cpu):
            checks.check_floats(name, tensor)
            checks.check_same_device(name, tensor, "input", input)
    return [images, outputs, *pixels]


def _convolve(input: Tensor, *rest: Any) -> Tensor:
    shape = _output_shape(input, *rest)
    return Convolution(shape, input, *rest).forward() if shape[0] else input.new_empty(shape)


def _gradients(grad: Tensor, wanted: Sequence[bool], *arguments: Any) -> list[Tensor]:
    _output_shape(*arguments)
    return shared.empty_gradients(wanted, *arguments[:5])


def _backward(grad: Tensor, wanted: Sequence[bool], *arguments: Any) -> list[Tensor]:
    shape, inputs = _output_shape(*arguments), arguments[:5]
    shared.check_grad(grad, shape, wanted, 5, inputs[0])
    if any(flag and each is None for flag, each in zip(wanted, inputs, strict=True)):
        raise ValueError(f"wanted must not flag a bias or mask that is None, got {wanted}")
    convolution = Convolution(shape, *arguments)
    if not grad.numel():
        return [each.zero_() for each in shared.empty_gradients(wanted, *inputs)]
    return shared.as_gradients(wanted, inputs, convolution.backward(grad, *wanted))


def _in_torch(input: Tensor, offset: Tensor, weight: Tensor, bias: Any, mask: Any, *rest: Any) -> Tensor:
    stride, padding, dilation, slope_at_edge = rest
    return reference.deform_conv2d(
        input, offset, weight, bias, stride, padding, dilation, mask, slope_at_edge=slope_at_edge
    )


# At exactly one cell before the map, where a fresh layer's border taps lie, torchvision gives the offset a
# gradient and mmcv does not. `slope_at_edge` chooses.
backward_op: Function = register(
    "deform_conv2d_backward(Tensor grad, bool[] wanted, Tensor input, Tensor offset, Tensor weight,"
    " Tensor? bias, Tensor? mask, int[2] stride, int[2] padding, int[2] dilation, bool slope_at_edge)"
    " -> Tensor[]",
    kernel=_backward,
    outputs=_gradients,
    gradient=shared.second_gradient(_in_torch),
    differentiable=["grad", "input", "offset", "weight", "bias", "mask"],
)
forward_op = register(
    "deform_conv2d(Tensor input, Tensor offset, Tensor weight, Tensor? bias, Tensor? mask, int[2] stride,"
    " int[2] padding, int[2] dilation, bool slope_at_edge) -> Tensor",
    kernel=_convolve,
    outputs=lambda input, *rest: input.new_empty(_output_shape(input, *rest)),
    gradient=shared.gradient(backward_op, 5),
    differentiable=["input", "offset", "weight", "bias", "mask"],
)
