"""RoI max pooling, as in Fast R-CNN."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from roiops import _checks, _native, _pooling
from roiops._arguments import as_rois, int_pair
from roiops._library import register
from roiops._pooling import Layout, Pyramid

torch.fx.wrap("as_rois")
torch.fx.wrap("int_pair")


def roi_pool(
    input: Tensor,
    boxes: Tensor | list[Tensor],
    output_size: int | tuple[int, int] | list[int],
    spatial_scale: float = 1.0,
) -> Tensor:
    """Cut each box into bins of whole cells, and take each bin's maximum.

    Args:
        input: `[N, C, H, W]` features.
        boxes: `[K, 5]` as `(image, x1, y1, x2, y2)`, or a list with one `[L, 4]` tensor per image.
        output_size: the bins, as one number or `(height, width)`.
        spatial_scale: cells per unit of box coordinates: 1 / 16 for a map at stride 16.

    Returns:
        `[K, C, height, width]`, contiguous, in the dtype of `input`. A bin off the map is 0.
    """
    if not torch.jit.is_scripting():
        _checks.require_tensor("input", input)
        _checks.require_pair("output_size", output_size, whole=True)
        _checks.require_number("spatial_scale", spatial_scale)
    return torch.ops.roiops.roi_pool(input, as_rois(boxes, input), int_pair(output_size), spatial_scale)


class RoIPool(nn.Module):
    """`roi_pool` as a module."""

    def __init__(self, output_size: int | tuple[int, int] | list[int], spatial_scale: float) -> None:
        super().__init__()
        _checks.require_number("spatial_scale", spatial_scale)
        self.output_size = output_size
        self.spatial_scale = float(spatial_scale)

    def forward(self, input: Tensor, rois: Tensor | list[Tensor]) -> Tensor:
        return roi_pool(input, rois, self.output_size, self.spatial_scale)

    def extra_repr(self) -> str:
        return f"output_size={self.output_size}, spatial_scale={self.spatial_scale}"


def _pyramid_roi_pool(
    features: list[Tensor], rois: Tensor, output_size: Sequence[int], *levels: Any
) -> Tensor:
    pyramid = Pyramid(*levels)
    out = _pooling.checked_output(features, rois, output_size, pyramid)
    return _pooling.forward("roi_pool_forward", features, rois, pyramid, out, 0, False)


def _fits_narrow(features: Sequence[Tensor]) -> bool:
    """Whether 16 bits can number the cells. A dynamic size counts as large, so that it stays dynamic."""
    cells = sum(level.shape[-2] * level.shape[-1] for level in features if level.dim() == 4)
    return isinstance(cells, int) and cells < 2**16


def _with_argmax(
    features: list[Tensor], rois: Tensor, output_size: Sequence[int], narrow: bool, *levels: Any
) -> tuple[Tensor, Tensor]:
    pyramid = Pyramid(*levels)
    out = _pooling.checked_output(features, rois, output_size, pyramid)
    if narrow and not _fits_narrow(features):
        raise ValueError(f"narrow needs fewer than 65,536 cells, got {[list(f.shape[2:]) for f in features]}")
    argmax = _native.output(out.shape, torch.int16 if narrow else torch.int32, out.device)
    _pooling.forward("roi_pool_forward", features, rois, pyramid, out, _native.address(argmax), narrow)
    return out, argmax


def _fake_with_argmax(
    features: list[Tensor], rois: Tensor, output_size: Sequence[int], narrow: bool, *levels: Any
) -> tuple[Tensor, Tensor]:
    shape = _pooling.output_shape(features, rois, output_size, Pyramid(*levels))
    return features[0].new_empty(shape), rois.new_empty(shape, dtype=torch.int16 if narrow else torch.int32)


def _backward(
    grad: Tensor, rois: Tensor, argmax: Tensor, sizes: Sequence[int], channels_last: bool, *levels: Any
) -> list[Tensor]:
    if argmax.shape != grad.shape or argmax.dtype not in (torch.int16, torch.int32):
        got = f"{argmax.dtype} {list(argmax.shape)}"
        raise ValueError(f"argmax must be int16 or int32 in the shape of grad, {list(grad.shape)}, got {got}")
    _checks.check_real("argmax", argmax)
    _checks.check_beside("argmax", argmax, "grad", grad)
    argmax, layout = argmax.contiguous(), Layout(sizes, channels_last)
    options = (_native.address(argmax), argmax.dtype == torch.int16)
    return _pooling.backward("roi_pool_backward", grad, rois, layout, Pyramid(*levels), *options)


def _fake_backward(
    grad: Tensor, rois: Tensor, argmax: Tensor, sizes: Sequence[int], channels_last: bool, *levels: Any
) -> list[Tensor]:
    return _pooling.fake_gradients(grad, rois, Layout(sizes, channels_last), Pyramid(*levels))


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rois: Tensor, output_size: Sequence[int], narrow: bool, pyramid: Pyramid, *features: Tensor
    ) -> tuple[Tensor, Tensor]:
        out, argmax = torch.ops.roiops.roi_pool_with_argmax.default(
            features, rois, output_size, narrow, *pyramid
        )
        ctx.save_for_backward(rois, argmax)
        ctx.mark_non_differentiable(argmax)
        ctx.set_materialize_grads(False)  # or autograd would make an argmax-sized gradient of zeros
        ctx.layout, ctx.pyramid = Layout.of(features), pyramid
        return out, argmax

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        levels = torch.ops.roiops.roi_pool_backward.default(
            grad, *ctx.saved_tensors, *ctx.layout, *ctx.pyramid
        )
        return None, None, None, None, *levels


def _in_output_order(argmax: Tensor) -> Tensor:
    """The argmax has the output's shape but the kernels' own order: see csrc/common/roi_pool.h."""
    count, _, height, width = argmax.shape
    groups = [group.reshape(count, height, width, group.shape[1]) for group in argmax.split(16, dim=1)]
    return torch.cat(groups, dim=3).permute(0, 3, 1, 2)


class _MaxPoolBackward(torch.autograd.Function):
    """The backward pass sends each bin to its winner, so its own backward pass reads each winner."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor, rois: Tensor, argmax: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        ctx.save_for_backward(rois, argmax)
        ctx.unused = (None,) * (2 + len(rest))
        return tuple(torch.ops.roiops.roi_pool_backward.default(grad, rois, argmax, *rest))

    @staticmethod
    def backward(ctx: Any, *levels: Tensor) -> tuple[Tensor | None, ...]:
        rois, argmax = ctx.saved_tensors
        maps = torch.cat([level.flatten(2) for level in levels], dim=2)
        winners = _in_output_order(argmax)
        images = rois[:, 0].long()[:, None, None, None]
        channels = torch.arange(maps.shape[1], device=maps.device)[:, None, None]
        cells = torch.where(winners == -1, 0, winners.long() % 256**argmax.itemsize)
        return torch.where(winners == -1, 0, maps[images, channels, cells]), *ctx.unused


def _pool_with_grad(features: list[Tensor], rois: Tensor, output_size: Sequence[int], *levels: Any) -> Tensor:
    return _MaxPool.apply(rois, output_size, _fits_narrow(features), Pyramid(*levels), *features)[0]


_pooling.register_forward("roi_pool", "", _pyramid_roi_pool, _pool_with_grad)
register(
    "roi_pool_with_argmax(Tensor[] features, Tensor rois, int[2] output_size, bool narrow, float[] scales,"
    " float min_cells) -> (Tensor, Tensor)",
    _with_argmax,
    _fake_with_argmax,
    lambda features, rois, size, narrow, *levels: _MaxPool.apply(
        rois, size, narrow, Pyramid(*levels), *features
    ),
)
register(
    "roi_pool_backward(Tensor grad, Tensor rois, Tensor argmax, SymInt[] sizes, bool channels_last,"
    " float[] scales, float min_cells) -> Tensor[]",
    _backward,
    _fake_backward,
    lambda *arguments: list(_MaxPoolBackward.apply(*arguments)),
)
