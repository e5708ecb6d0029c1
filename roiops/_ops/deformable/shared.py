"""The limits, layouts and gradient rules that the deformable ops share.

A backward op takes the output's gradient, a flag for each differentiable input, and the forward op's
arguments. It returns the gradient of each flagged input.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from roiops._runtime import checks, native
from roiops._runtime.native import dense, work_dtype
from roiops._runtime.registry import Function
from roiops._runtime.transforms import attach

MAX_SIDE = 2**24  # images, rows or columns: float32 counts exactly up to here
MAX_ELEMENTS = 2**31 - 1  # in one image's part of a tensor


def check_elements(name: str, shape: Sequence[int]) -> None:
    if shape[0] > MAX_SIDE or math.prod(shape[1:]) > MAX_ELEMENTS:
        needed = f"at most {MAX_SIDE:,} images of at most {MAX_ELEMENTS:,} elements"
        raise ValueError(f"{name} must have {needed}, got {list(shape)}")


def check_grad(
    grad: Tensor, shape: Sequence[int], wanted: Sequence[bool], inputs: int, first: Tensor
) -> None:
    checks.check_shape("grad", grad, shape)
    checks.check_same_device("grad", grad, "the input", first)
    if len(wanted) != inputs:
        raise ValueError(f"wanted must have a flag for each of the {inputs} inputs, got {wanted}")


def with_adjacent_channels(value: Tensor) -> Tensor:
    """`[B, S, M, D]` as the core reads it."""
    if value.is_contiguous():
        return value
    (_, cells, heads, channels), (_, cell_stride, head_stride, stride) = value.shape, value.stride()
    if value.movedim(1, 3).is_contiguous() and channels > 1:  # torch's own transposition is slow
        out = value.new_empty(value.shape)
        native.core.transpose(source=value.movedim(1, 3), out=out, rows=heads * channels, columns=cells)
        return out
    span = cell_stride * (cells - 1) + head_stride * (heads - 1) + channels
    return value if 1 in (stride, channels) and span <= MAX_ELEMENTS else value.contiguous()


def as_points(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Coordinates or weights for maps of `dtype`. The core takes that dtype, or its working precision."""
    wide = torch.float64 if dtype is torch.float64 else torch.float32
    return tensor if tensor.dtype is wide or tensor.dtype is dtype else tensor.to(wide)


def empty_gradients(wanted: Sequence[bool], *inputs: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each, flag in zip(inputs, wanted, strict=True) if flag]


def as_gradients(wanted: Sequence[bool], inputs: Sequence[Any], found: Sequence[Any]) -> list[Tensor]:
    """The wanted ones of `found`, each in the shape and dtype of its input."""
    chosen = ((each, grad) for each, grad, flag in zip(inputs, found, wanted, strict=True) if flag)
    return [grad.view(each.shape).to(each.dtype) for each, grad in chosen]


def _without_tensors(arguments: Sequence[Any]) -> tuple[list[Tensor], Function]:
    """The tensors among `arguments`, for autograd to save, and a function that puts them back."""
    places = [place for place, each in enumerate(arguments) if isinstance(each, Tensor)]
    others = [None if place in places else each for place, each in enumerate(arguments)]

    def restored(tensors: Sequence[Tensor]) -> list[Any]:
        given = dict(zip(places, tensors, strict=True))
        return [given.get(place, each) for place, each in enumerate(others)]

    return [arguments[place] for place in places], restored


def gradient(backward_op: Function, inputs: int) -> Function:
    """The rule for a forward op whose first `inputs` arguments are differentiable, or None."""

    def rule(compute: Function, *arguments: Any) -> Tensor:
        wanted = [each is not None and each.requires_grad for each in arguments[:inputs]]
        saved, restored = _without_tensors(arguments)
        sources = [each for each, flag in zip(arguments, wanted, strict=False) if flag]
        return attach([compute()], sources, saved, lambda grad, *x: backward_op(grad, wanted, *restored(x)))[
            0
        ]

    return rule


def second_gradient(in_torch: Function) -> Function:
    """The rule for a backward op. The kernels have no second derivative, so this takes that of `in_torch`."""

    def rule(compute: Function, grad: Tensor, wanted: Sequence[bool], *arguments: Any) -> list[Tensor]:
        saved, restored = _without_tensors(arguments)
        flags = [flag for each, flag in zip(arguments, wanted, strict=False) if each is not None]

        def pull_back(*tensors: Tensor) -> Sequence[Tensor]:
            outer, (grad, *saved) = tensors[: sum(flags)], tensors[sum(flags) :]
            sources, constants, dtype = saved[: len(flags)], saved[len(flags) :], work_dtype(saved[0])

            def backward(grad: Tensor, *sources: Tensor) -> list[Tensor]:
                found = torch.func.vjp(lambda *x: in_torch(*restored([*x, *constants])), *sources)[1](grad)
                return [each for each, flag in zip(found, flags, strict=True) if flag]

            # A matrix product's bits depend on its operands' strides, and autocast would narrow it.
            with torch.autocast(grad.device.type, enabled=False):
                second = torch.func.vjp(backward, *(dense(each, dtype) for each in (grad, *sources)))[1]
                return second([dense(each, dtype) for each in outer])

        return attach(compute(), [grad, *saved[: len(flags)]], [grad, *saved], pull_back)

    return rule
