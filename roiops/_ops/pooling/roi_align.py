"""RoIAlign, as in Mask R-CNN."""

import torch
from torch import Tensor

from roiops._ops.arguments import IntPair, RoIs, as_rois, int_pair
from roiops._ops.pooling.linear import register_linear
from roiops._ops.pooling.module import SamplingModule
from roiops._ops.pooling.shared import Options
from roiops._runtime import checks

torch.fx.wrap("as_rois")
torch.fx.wrap("int_pair")

MAX_SAMPLING_RATIO = 1024


def roi_align(
    input: Tensor,
    boxes: RoIs,
    output_size: IntPair,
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


class RoIAlign(SamplingModule):
    """`roi_align` as a module."""

    def __init__(
        self, output_size: IntPair, spatial_scale: float, sampling_ratio: int, aligned: bool = False
    ) -> None:
        super().__init__(output_size, spatial_scale, sampling_ratio)
        self.aligned = aligned

    def forward(self, input: Tensor, rois: RoIs) -> Tensor:
        return roi_align(input, rois, self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned)


def check_sampling(options: Options) -> None:
    """The core and ONNX both take 0 for an adaptive ratio, so this also replaces a negative one."""
    if (ratio := options["sampling_ratio"]) < 0:
        options["sampling_ratio"] = 0
    elif ratio > MAX_SAMPLING_RATIO:
        checks.check_at_most("sampling_ratio", ratio, MAX_SAMPLING_RATIO)


_op, pyramid_op = register_linear(
    "roi_align(Tensor input, Tensor rois, SymInt[2] output_size, float spatial_scale, int sampling_ratio,"
    " bool aligned) -> Tensor",
    "pyramid_roi_align(Tensor[] features, Tensor rois, SymInt[2] output_size, float[] scales,"
    " float min_cells, int sampling_ratio, bool aligned) -> Tensor",
    "roi_align_backward(Tensor grad, Tensor rois, SymInt[] sizes, bool channels_last, float[] scales,"
    " float min_cells, int sampling_ratio, bool aligned) -> Tensor[]",
    check=check_sampling,
)
