"""A deformable convolution as our sampling kernels and torch's matrix products, one tile at a time.

The samples of a tile of output pixels form a matrix of *columns*, `[pixels, taps * channels]`. On a CPU a
tile stays in cache between the sampling and the product. On a GPU tiles only bound the memory.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, float64

from roiops._ops.deformable import shared
from roiops._runtime import checks, native, torch_private
from roiops._runtime.native import dense, work_dtype

# The elements in a tile's columns: for each thread of a CPU, and on a GPU.
CPU_TILE, CUDA_TILE = 2**19, 2**26
_MIN_TILE_PIXELS = 256  # with fewer, reading the weights would take longer than the product
_ONEDNN_MIN_PRODUCTS = 2**22  # below this it does not repay its start-up


class _Tile(NamedTuple):
    """Some whole images, or a run of one image's pixels."""

    images: slice | None  # None for all
    pixels: slice
    columns: tuple[int, int, int, int]  # their shape for the core: images, queries, heads and channels


@lru_cache(maxsize=256)
def _tiles(
    input: torch.Size, offset: torch.Size, weight: torch.Size, padding: int, elements: int, least: int
) -> list[_Tile]:
    """Also checks the limits."""
    images, channels, pixels, taps = input[0], input[1], offset[2] * offset[3], weight[2] * weight[3]
    sizes = {"input": input, "offset": offset, "weight": weight, "the output": (images, weight[0], pixels)}
    for name, shape in sizes.items():
        shared.check_elements(name, shape)
    checks.check_at_most("each side of input, with its padding", padding, shared.MAX_SIDE)
    checks.check_at_most("the channels of input times the taps", depth := channels * taps, shared.MAX_SIDE)
    most, heads = (
        min(max(elements // depth, least), shared.MAX_ELEMENTS // max(depth, weight[0])),
        offset[1] // (2 * taps),
    )
    step, run = max(most // pixels, 1), -(-pixels // -(-pixels // most))
    return [
        _Tile(
            slice(image, image + step) if images > step else None,
            slice(first, first + run),
            (min(step, images - image), min(run, pixels - first) * taps, heads, channels // heads),
        )
        for image in range(0, images, step)
        for first in range(0, pixels, run)
    ]


def _transposed(source: Tensor, batch: int, rows: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Takes `source` as `[batch, rows, columns]`. The result is contiguous, and has this shape."""
    columns, same_precision = (
        source.numel() // (batch * rows),
        (source.dtype is float64) == (dtype is float64),
    )
    if rows > 1 and columns > 1 and same_precision and source.is_contiguous():
        out = source.new_empty(shape, dtype=dtype)
        native.core.transpose(source=source, out=out, rows=rows, columns=columns)
        return out
    if source.dtype is dtype and 1 in (rows, columns) and source.is_contiguous():
        return source.detach().view(shape)
    return dense(source.detach().reshape(batch, rows, -1).mT, dtype).view(shape)


def _uses_onednn(left: Tensor, outputs: int) -> bool:
    """A plain convolution does. `matmul` takes MKL for float32, which is half as fast on AMD's processors."""
    return (
        left.numel() * outputs >= _ONEDNN_MIN_PRODUCTS
        and left.is_cpu
        and left.dtype is torch.float32
        and len(left) == 1
        and torch_private.has_onednn_linear()
    )


def _product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for each group."""
    if _uses_onednn(left, right.shape[2]):
        return torch_private.onednn_linear(left[0], right[0].T, None)[None]
    return torch.bmm(left, right, out=left.new_empty(0))  # with `out`, autocast leaves it alone


def _of(tensor: Tensor | None, images: slice | None) -> Tensor | None:
    return tensor if images is None or tensor is None else tensor[images]


class Convolution:
    """One call, whose shapes have been checked. `shape` is that of its output.

    A direct call comes here with autograd on, so whatever goes into a product is new or detached.
    """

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
        self.shape, self.input, self.bias, self.slope_at_edge = shape, input, bias, slope_at_edge
        images, channels, height, width = sizes = input.shape
        outputs, self.group_size, *kernel = weight_sizes = weight.shape
        self.y, self.x = zip((height, width), shape[2:], kernel, stride, padding, dilation, strict=True)
        self.groups, self.taps = channels // self.group_size, kernel[0] * kernel[1]
        dtype = input.dtype
        self.on_cuda = native.uses_cuda(input)
        self.columns: Tensor | None = None
        if self.on_cuda:
            elements = CUDA_TILE
        else:
            elements = CPU_TILE * torch.get_num_threads()
            if dtype.itemsize == 2 and not (
                dtype is torch.bfloat16 and torch_private.cpu_multiplies_bfloat16()
            ):
                dtype = torch.float32
        padded = max(height + 2 * padding[0], width + 2 * padding[1])
        self.dtype, self.tiles = (
            dtype,
            _tiles(sizes, offset.shape, weight_sizes, padded, elements, _MIN_TILE_PIXELS),
        )
        if images:
            heads = self.tiles[0].columns[2:]
            self.value = _transposed(input, images, channels, (images, height * width, *heads), dtype)
            by_group = (self.groups, outputs // self.groups, self.taps * self.group_size)
            self.weights = _transposed(weight, outputs, self.group_size, by_group, dtype)
            self.offset = shared.as_points(offset, dtype).flatten(2)
            self.mask = None if mask is None else shared.as_points(mask, dtype).flatten(2)

    def forward(self) -> Tensor:
        out, weights, dtype = self.input.new_empty(self.shape), self.weights, self.dtype
        groups, outputs, _ = weights.shape
        bias = None if self.bias is None else dense(self.bias.detach(), dtype)
        if len(self.tiles) > 1:
            native.core.will_fill(out=out)
        for tile in self.tiles:
            columns = self._sampled(tile)
            if not self.on_cuda and _uses_onednn(columns, outputs):
                found = torch_private.onednn_linear(columns[0], weights[0], bias)  # it repacks the weights
                part = self._part(out, tile).transpose(0, 1)
                native.core.transpose(source=found, out=part, rows=part.shape[2], columns=outputs)
                continue
            in_place = len(self.tiles) == self.shape[0] == 1 and out.dtype is dtype
            found = out.view(groups, outputs, -1) if in_place else columns.new_empty(0)
            if bias is None:
                torch.bmm(weights, columns.mT, out=found)
            else:
                torch.baddbmm(bias.view(groups, outputs, 1), weights, columns.mT, out=found)
            if not in_place:
                (part := self._part(out, tile)).copy_(found.view(part.shape))
        return out

    def backward(self, grad: Tensor, *wanted: bool) -> list[Tensor | None]:
        """The gradients of input, offset, weight, bias and mask, or None, in any shape and dtype."""
        grad, work, of_points = grad.detach(), work_dtype(self.input), wanted[1] or wanted[4]
        of_value = self.value.new_empty(self.value.shape, dtype=work) if wanted[0] else None
        of_offset = self.offset.new_empty(self.offset.shape) if of_points else None
        of_mask = self.mask.new_empty(self.mask.shape) if of_points and self.mask is not None else None
        of_weights: Any = None
        groups, outputs, depth = self.weights.shape
        for tile in self.tiles:
            part = dense(self._part(grad, tile), self.dtype).view(groups, outputs, -1)
            if wanted[2]:
                found = _product(part, self._sampled(tile))
                of_weights = dense(found, work) if of_weights is None else of_weights.add_(found)
            if wanted[0] or of_points:
                rows, onednn = part.shape[2], _uses_onednn(part, depth)
                by_pixel = (
                    _transposed(part, 1, outputs, (1, rows, outputs), self.dtype) if onednn else part.mT
                )
                of_columns = _product(by_pixel, self.weights)
                if groups > 1:
                    of_columns = of_columns.unflatten(2, (self.taps, -1)).permute(1, 2, 0, 3).contiguous()
                self._run(
                    tile,
                    of_columns.view(tile.columns),
                    backward=True,
                    slope_at_edge=self.slope_at_edge,
                    grad_value=_of(of_value, tile.images),
                    grad_offset=_of(of_offset, tile.images),
                    grad_mask=_of(of_mask, tile.images),
                )
        if of_value is not None:
            of_value = _transposed(
                of_value, len(of_value), of_value.shape[1], self.input.shape, self.input.dtype
            )
        if of_weights is not None:
            of_weights = _transposed(of_weights, groups * outputs, self.taps, of_weights.shape, work)
        return [
            of_value,
            of_offset,
            of_weights,
            grad.sum(dim=(0, 2, 3), dtype=work) if wanted[3] else None,
            of_mask,
        ]

    def _part(self, output: Tensor, tile: _Tile) -> Tensor:
        """A tile of the output or of its gradient, as `[channels, images, pixels]`."""
        output = output.flatten(2)
        return (
            output if len(self.tiles) == 1 else output[tile.images or slice(None), :, tile.pixels]
        ).transpose(0, 1)

    def _run(self, tile: _Tile, columns: Tensor, **options: Any) -> None:
        images = tile.images
        native.core.deform_conv2d(
            value=_of(self.value, images),
            offset=_of(self.offset, images),
            mask=_of(self.mask, images),
            y=self.y,
            x=self.x,
            first_pixel=tile.pixels.start,
            out=columns,
            **options,
        )

    def _sampled(self, tile: _Tile) -> Tensor:
        """The columns, as `[groups, pixels, taps * a group's channels]`."""
        if self.columns is None:
            self.columns = self.value.new_empty(tile.columns)  # the first tile is the largest
        self._run(
            tile, columns := self.columns if len(self.tiles) == 1 else self.columns.resize_(tile.columns)
        )
        if self.groups == 1:
            return columns.view(1, -1, self.taps * self.group_size)
        return columns.view(-1, self.taps, self.groups, self.group_size).permute(2, 0, 1, 3).flatten(2)
