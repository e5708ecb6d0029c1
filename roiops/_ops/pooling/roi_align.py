"""RoIAlign, as in Mask R-CNN."""

from collections.abc import Sequence

import torch
from torch import Tensor

from roiops._ops.arguments import as_rois, int_pair
from roiops._ops.pooling.linear import register_linear
from roiops._ops.pooling.module import PoolingModule
from roiops._runtime import checks, onnx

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
    rois, size = as_rois(boxes, input), int_pair(output_size)
    if torch.jit.is_scripting():
        return torch.ops.roiops.roi_align(input, rois, size, spatial_scale, sampling_ratio, aligned)
    return _op(input, rois, size, spatial_scale, sampling_ratio, aligned)


class RoIAlign(PoolingModule):
    """`roi_align` as a module."""

    def __init__(
        self,
        output_size: int | tuple[int, int] | list[int],
        spatial_scale: float,
        sampling_ratio: int,
        aligned: bool = False,
    ) -> None:
        super().__init__(output_size, spatial_scale)
        self.sampling_ratio = sampling_ratio
        self.aligned = aligned

    def forward(self, input: Tensor, rois: Tensor | list[Tensor]) -> Tensor:
        return roi_align(input, rois, self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned)


def checked_ratio(sampling_ratio: int) -> int:
    checks.check_at_most("sampling_ratio", sampling_ratio, MAX_SAMPLING_RATIO)
    return sampling_ratio if sampling_ratio > 0 else 0


def onnx_node(
    level: Tensor, images: Tensor, boxes: Tensor, size: Sequence[int], ratio: int, aligned: bool
) -> Tensor:
    if ratio <= 0:  # or an inverted box would ask for a negative number of samples
        boxes = torch.cat([boxes[:, :2], torch.maximum(boxes[:, :2], boxes[:, 2:])], dim=1)
    return onnx.node(
        "RoiAlign",
        level.to(boxes.dtype),
        boxes,
        images.long(),
        shape=(boxes.shape[0], level.shape[1], *size),
        dtype=boxes.dtype,
        output_height=size[0],
        output_width=size[1],
        sampling_ratio=checked_ratio(ratio),
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
    )


_op, pyramid_op = register_linear(
    "roi_align",
    ", int sampling_ratio, bool aligned",
    lambda ratio, aligned: {"sampling_ratio": checked_ratio(ratio), "aligned": aligned},
    onnx_node,
)
