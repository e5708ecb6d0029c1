"""A deformable convolution as our sampling kernels and torch's matrix products, one tile at a time.

The samples of a tile of output pixels form a matrix of *columns*, `[pixels, taps * channels]`. On a CPU a
tile stays in cache between the sampling and the product. On a GPU tiles only bound the memory.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from roiops._ops.deformable import shared
from roiops._runtime import checks, native, torch_private
from roiops._runtime.native import work_dtype

# The elements in a tile's columns: for each thread of a CPU, and on a GPU.
CPU_TILE, CUDA_TILE = 2**20, 2**26
_MIN_TILE_PIXELS = 256  # with fewer, reading the weights would take longer than the product
_ONEDNN_MIN_PRODUCTS = 2**22  # below this it does not repay its start-up


def _transposed(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """`[batch, rows, columns]` as contiguous `[batch, columns, rows]`."""
    (batch, rows, columns), same_precision = (
        matrices.shape,
        (matrices.dtype is torch.float64) == (dtype is torch.float64),
    )
    if 1 in (rows, columns) or not (matrices.is_contiguous() and same_precision):
        return native.dense(matrices.mT, dtype)
    out = matrices.new_empty((batch, columns, rows), dtype=dtype)
    native.core.transpose(source=matrices, out=out)
    return out


def _uses_onednn(left: Tensor, right: Tensor) -> bool:
    """A plain convolution does. `matmul` takes MKL for float32, which is half as fast on AMD's processors."""
    return (
        left.is_cpu
        and left.dtype is torch.float32
        and len(left) == 1
        and left.numel() * right.shape[1] >= _ONEDNN_MIN_PRODUCTS
        and torch_private.has_onednn_linear()
    )


def _product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.mT` for each group."""
    if _uses_onednn(left, right):
        return torch_private.onednn_linear(left[0], right[0])[None]
    return torch.bmm(left, right.mT, out=left.new_empty(0))  # with `out`, autocast leaves it alone


class Convolution:
    """One call, whose shapes have been checked. `shape` is that of its output."""

    def __init__(
        self,
        shape: Sequence[int],
        input: Tensor,
        offset: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        mask: Tensor | None,
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        slope_at_edge: bool,
    ) -> None:
        # A direct call comes here with autograd on, which must not record the products.
        input, weight, bias = input.detach(), weight.detach(), None if bias is None else bias.detach()
        self.shape, self.input, self.bias, self.slope_at_edge = shape, input, bias, slope_at_edge
        axes = zip(input.shape[2:], shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
        self.y, self.x = axes
        for name, sizes in (
            ("input", input.shape),
            ("offset", offset.shape),
            ("weight", weight.shape),
            ("the output", shape),
        ):
            shared.check_elements(name, sizes)
        padded = max(side + 2 * border for side, border in zip(input.shape[2:], padding, strict=True))
        checks.check_at_most("each side of input, with its padding", padded, shared.MAX_SIDE)
        self.channels, self.taps = input.shape[1], weight.shape[2] * weight.shape[3]
        checks.check_at_most(
            "the channels of input times the taps", self.channels * self.taps, shared.MAX_SIDE
        )
        self.groups, self.heads = self.channels // weight.shape[1], offset.shape[1] // (2 * self.taps)
        self.on_cuda = native.uses_cuda(input)
        fast = self.on_cuda or (input.dtype is torch.bfloat16 and torch_private.cpu_multiplies_bfloat16())
        self.dtype = input.dtype if fast else work_dtype(input)
        if shape[0]:
            self.value = _transposed(input.flatten(2), self.dtype).unflatten(2, (self.heads, -1))
            self.weights = _transposed(weight.flatten(2), self.dtype).view(
                self.groups, shape[1] // self.groups, -1
            )
            self.offset = shared.as_points(offset, self.dtype).flatten(2)
            self.mask = None if mask is None else shared.as_points(mask, self.dtype).flatten(2)

    def forward(self) -> Tensor:
        out = self.input.new_empty(self.shape)
        bias = None if self.bias is None else self.bias.view(self.groups, -1, 1)
        for images, pixels, columns in self._tiles():
            columns = self._sampled(images, pixels, columns)
            onednn = _uses_onednn(columns, self.weights)  # it repacks its second operand
            found = _product(columns, self.weights).mT if onednn else _product(self.weights, columns)
            part = out.flatten(2)[images, :, pixels].unflatten(1, (self.groups, -1))
            found = found.unflatten(2, (len(part), -1)).permute(2, 0, 1, 3)
            part.copy_(found) if bias is None else torch.add(found, bias, out=part)
        return out

    def backward(self, grad: Tensor, *wanted: bool) -> list[Tensor | None]:
        """The gradients of input, offset, weight, bias and mask, or None, in any shape and dtype."""
        grad, work, of_points = grad.detach(), work_dtype(self.input), wanted[1] or wanted[4]
        of_value = self.value.new_empty(self.value.shape, dtype=work) if wanted[0] else None
        of_offset = self.offset.new_empty(self.offset.shape) if of_points else None
        of_mask = self.mask.new_empty(self.mask.shape) if of_points and self.mask is not None else None
        of_weights: Any = None
        for images, pixels, columns in self._tiles():
            part = grad.flatten(2)[images, :, pixels].transpose(0, 1)
            part = native.dense(part, self.dtype).view(self.groups, self.weights.shape[1], -1)
            if wanted[2]:
                found = _product(part, self._sampled(images, pixels, columns).mT)
                of_weights = found.to(work) if of_weights is None else of_weights.add_(found)
            if wanted[0] or of_points:
                rows = _transposed(part, self.dtype) if _uses_onednn(part, self.weights.mT) else part.mT
                of_columns = _product(rows, self.weights.mT).unflatten(2, (self.taps, -1))
                self._run(
                    images,
                    pixels,
                    of_columns.permute(1, 2, 0, 3).contiguous().view(columns.shape),
                    backward=True,
                    slope_at_edge=self.slope_at_edge,
                    grad_value=None if of_value is None else of_value[images],
                    grad_offset=None if of_offset is None else of_offset[images],
                    grad_mask=None if of_mask is None else of_mask[images],
                )
        return [
            None if of_value is None else _transposed(of_value.flatten(2), self.input.dtype),
            of_offset,
            None if of_weights is None else _transposed(of_weights.view(self.shape[1], self.taps, -1), work),
            grad.sum(dim=(0, 2, 3), dtype=work) if wanted[3] else None,
            of_mask,
        ]

    def _tiles(self) -> Iterator[tuple[slice, slice, Tensor]]:
        """Each tile's images and pixels, and room for its columns. A tile is whole images, or part of one."""
        images, pixels, depth = self.shape[0], self.shape[2] * self.shape[3], self.taps * self.channels
        elements = CUDA_TILE if self.on_cuda else CPU_TILE * torch.get_num_threads()
        most = min(max(elements // depth, _MIN_TILE_PIXELS), shared.MAX_ELEMENTS // depth)
        step, length = max(min(most // pixels, images), 1), -(-pixels // -(-pixels // most))
        room = self.input.new_empty(step * length * depth, dtype=self.dtype)
        for image in range(0, images, step):
            for first in range(0, pixels, length):
                count, run = min(step, images - image), min(length, pixels - first)
                columns = room[: count * run * depth].view(count, run * self.taps, self.heads, -1)
                yield slice(image, image + count), slice(first, first + run), columns

    def _run(self, images: slice, pixels: slice, columns: Tensor, **options: Any) -> None:
        native.core.deform_conv2d(
            value=self.value[images],
            offset=self.offset[images],
            mask=None if self.mask is None else self.mask[images],
            y=self.y,
            x=self.x,
            first_pixel=pixels.start,
            out=columns,
            **options,
        )

    def _sampled(self, images: slice, pixels: slice, columns: Tensor) -> Tensor:
        """`[groups, pixels, taps * a group's channels]`. With one group that is `columns` itself."""
        self._run(images, pixels, columns)
        by_group = columns.view(-1, self.taps, self.groups, self.channels // self.groups)
        return by_group.permute(2, 0, 1, 3).flatten(2)
