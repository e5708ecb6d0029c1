"""RoIAlign, as in Mask R-CNN."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from roiops import _checks, _pooling
from roiops._arguments import as_rois, int_pair
from roiops._library import register
from roiops._pooling import Layout, Pyramid

torch.fx.wrap("as_rois")
torch.fx.wrap("int_pair")

MAX_SAMPLING_RATIO = 1024


def roi_align(
    input: Tensor,
    boxes: Tensor | list[Tensor],
    output_size: int | tuple[int, int] | list[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """Cut each box into bins, and average bilinear samples on a regular grid in each.

    Args:
        input: `[N, C, H, W]` features.
        boxes: `[K, 5]` as `(image, x1, y1, x2, y2)`, or a list with one `[L, 4]` tensor per image.
        output_size: the bins, as one number or `(height, width)`.
        spatial_scale: cells per unit of box coordinates: 1 / 16 for a map at stride 16.
        sampling_ratio: samples along each side of a bin. 0 or less means the bin's size in cells, rounded up.
        aligned: put a cell's value at its centre, as detectron2 does, and not at its top-left corner.

    Returns:
        `[K, C, height, width]`, contiguous, in the dtype of `input`. A sample off the map adds 0.
    """
    if not torch.jit.is_scripting():
        _checks.require_tensor("input", input)
        _checks.require_pair("output_size", output_size, whole=True)
        _checks.require_number("spatial_scale", spatial_scale)
        _checks.require_integer("sampling_ratio", sampling_ratio)
        _checks.require_flag("aligned", aligned)
    rois = as_rois(boxes, input)
    return torch.ops.roiops.roi_align(
        input, rois, int_pair(output_size), spatial_scale, sampling_ratio, aligned
    )


class RoIAlign(nn.Module):
    """`roi_align` as a module."""

    def __init__(
        self,
        output_size: int | tuple[int, int] | list[int],
        spatial_scale: float,
        sampling_ratio: int,
        aligned: bool = False,
    ) -> None:
        super().__init__()
        _checks.require_number("spatial_scale", spatial_scale)
        self.output_size = output_size
        self.spatial_scale = float(spatial_scale)
        self.sampling_ratio = sampling_ratio
        self.aligned = aligned

    def forward(self, input: Tensor, rois: Tensor | list[Tensor]) -> Tensor:
        return roi_align(input, rois, self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned)

    def extra_repr(self) -> str:
        names = ("output_size", "spatial_scale", "sampling_ratio", "aligned")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


def checked_ratio(sampling_ratio: int) -> int:
    _checks.check_at_most("sampling_ratio", sampling_ratio, MAX_SAMPLING_RATIO)
    return max(sampling_ratio, 0)


def _pyramid_roi_align(
    features: list[Tensor],
    rois: Tensor,
    output_size: Sequence[int],
    scales: Sequence[float],
    min_cells: float,
    ratio: int,
    aligned: bool,
) -> Tensor:
    pyramid, ratio = Pyramid(scales, min_cells), checked_ratio(ratio)
    out = _pooling.checked_output(features, rois, output_size, pyramid)
    return _pooling.forward("roi_align_forward", features, rois, pyramid, out, ratio, aligned)


def _backward(
    grad: Tensor, rois: Tensor, sizes: Sequence[int], channels_last: bool, *rest: Any
) -> list[Tensor]:
    *levels, ratio, aligned = rest
    layout, pyramid = Layout(sizes, channels_last), Pyramid(*levels)
    return _pooling.backward("roi_align_backward", grad, rois, layout, pyramid, checked_ratio(ratio), aligned)


def _fake_backward(
    grad: Tensor, rois: Tensor, sizes: Sequence[int], channels_last: bool, *rest: Any
) -> list[Tensor]:
    return _pooling.fake_gradients(grad, rois, Layout(sizes, channels_last), Pyramid(*rest[:2]))


# The op is linear in the features, so each pass is the other's derivative. `options` are the scales,
# min_cells, sampling_ratio and aligned.
class _Align(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rois: Tensor, output_size: Sequence[int], options: tuple[Any, ...], *features: Tensor
    ) -> Tensor:
        out = torch.ops.roiops.pyramid_roi_align.default(features, rois, output_size, *options)
        ctx.save_for_backward(rois)
        ctx.layout, ctx.options = Layout.of(features), options
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        levels = torch.ops.roiops.roi_align_backward.default(
            grad, *ctx.saved_tensors, *ctx.layout, *ctx.options
        )
        return None, None, None, *levels


class _AlignBackward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, grad: Tensor, rois: Tensor, layout: Layout, options: tuple[Any, ...]
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(rois)
        ctx.output_size, ctx.options = grad.shape[2:], options
        return tuple(torch.ops.roiops.roi_align_backward.default(grad, rois, *layout, *options))

    @staticmethod
    def backward(ctx: Any, *levels: Tensor) -> tuple[Tensor | None, ...]:
        pooled = torch.ops.roiops.pyramid_roi_align.default(
            levels, *ctx.saved_tensors, ctx.output_size, *ctx.options
        )
        return pooled, None, None, None


_pooling.register_forward(
    "roi_align",
    ", int sampling_ratio, bool aligned",
    _pyramid_roi_align,
    lambda features, rois, size, *options: _Align.apply(rois, size, options, *features),
)
register(
    "roi_align_backward(Tensor grad, Tensor rois, SymInt[] sizes, bool channels_last, float[] scales,"
    " float min_cells, int sampling_ratio, bool aligned) -> Tensor[]",
    _backward,
    _fake_backward,
    lambda grad, rois, sizes, last, *options: list(
        _AlignBackward.apply(grad, rois, Layout(sizes, last), options)
    ),
)
