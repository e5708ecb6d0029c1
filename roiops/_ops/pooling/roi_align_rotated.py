"""RoIAlign in rotated boxes."""

import torch
from torch import Tensor

from roiops._ops.arguments import IntPair, RoIs, as_rois, int_pair
from roiops._ops.pooling.linear import register_linear
from roiops._ops.pooling.module import SamplingModule
from roiops._ops.pooling.roi_align import check_sampling
from roiops._ops.pooling.shared import Kind

torch.fx.wrap("as_rois")
torch.fx.wrap("int_pair")


def roi_align_rotated(
    input: Tensor, boxes: RoIs, output_size: IntPair, spatial_scale: float = 1.0, sampling_ratio: int = -1
) -> Tensor:
    """`roi_align` with `aligned=True`, in each box's own frame. Two of its arguments differ.

    Args:
        boxes: `[K, 6]` as `(image, cx, cy, w, h, angle)`, or a list with one `[L, 5]` tensor per image. The
            angle is in degrees, counter-clockwise on the screen.
        output_size: the bins along the box's `h` and `w`, as one number or `(height, width)`.
    """
    rois, size = as_rois(boxes, input, 5), int_pair(output_size)
    if torch.jit.is_scripting():
        return torch.ops.roiops.roi_align_rotated(input, rois, size, spatial_scale, sampling_ratio)
    return _op(input, rois, size, spatial_scale, sampling_ratio)


class RoIAlignRotated(SamplingModule):
    """`roi_align_rotated` as a module."""

    def forward(self, input: Tensor, rois: RoIs) -> Tensor:
        return roi_align_rotated(input, rois, self.output_size, self.spatial_scale, self.sampling_ratio)


_op, pyramid_op = register_linear(
    "roi_align_rotated(Tensor input, Tensor rois, SymInt[2] output_size, float spatial_scale,"
    " int sampling_ratio) -> Tensor",
    "pyramid_roi_align_rotated(Tensor[] features, Tensor rois, SymInt[2] output_size, float[] scales,"
    " float min_cells, int sampling_ratio) -> Tensor",
    "roi_align_rotated_backward(Tensor grad, Tensor rois, SymInt[] sizes, bool channels_last,"
    " float[] scales, float min_cells, int sampling_ratio) -> Tensor[]",
    check=check_sampling,
    kind=Kind(columns=("image", "cx", "cy", "w", "h", "angle")),
)
