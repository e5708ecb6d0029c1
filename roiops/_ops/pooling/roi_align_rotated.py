"""RoIAlign in rotated boxes."""

import torch
from torch import Tensor

from roiops._ops.arguments import as_rois, int_pair
from roiops._ops.pooling.linear import register_linear
from roiops._ops.pooling.module import PoolingModule
from roiops._ops.pooling.roi_align import checked_ratio
from roiops._ops.pooling.shared import Kind

torch.fx.wrap("as_rois")
torch.fx.wrap("int_pair")


def roi_align_rotated(
    input: Tensor,
    boxes: Tensor | list[Tensor],
    output_size: int | tuple[int, int] | list[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
) -> Tensor:
    """`roi_align` with `aligned=True`, in each box's own frame.

    Args:
        input: `[N, C, H, W]` features.
        boxes: `[K, 6]` as `(image, cx, cy, w, h, angle)`, or a list with one `[L, 5]` tensor per image. The
            angle is in degrees, counter-clockwise on the screen.
        output_size: the bins along the box's `h` and `w`, as one number or `(height, width)`.
        spatial_scale: cells per unit of box coordinates: 1 / 16 for a map at stride 16.
        sampling_ratio: samples along each side of a bin. 0 or less means the bin's size in cells, rounded up.

    Returns:
        `[K, C, height, width]`, contiguous, in the dtype of `input`. A sample off the map adds 0.
    """
    rois, size = as_rois(boxes, input, 5), int_pair(output_size)
    if torch.jit.is_scripting():
        return torch.ops.roiops.roi_align_rotated(input, rois, size, spatial_scale, sampling_ratio)
    return _op(input, rois, size, spatial_scale, sampling_ratio)


class RoIAlignRotated(PoolingModule):
    """`roi_align_rotated` as a module."""

    def __init__(
        self, output_size: int | tuple[int, int] | list[int], spatial_scale: float, sampling_ratio: int
    ) -> None:
        super().__init__(output_size, spatial_scale)
        self.sampling_ratio = sampling_ratio

    def forward(self, input: Tensor, rois: Tensor | list[Tensor]) -> Tensor:
        return roi_align_rotated(input, rois, self.output_size, self.spatial_scale, self.sampling_ratio)


_op, pyramid_op = register_linear(
    "roi_align_rotated",
    ", int sampling_ratio",
    lambda ratio: {"sampling_ratio": checked_ratio(ratio)},
    node=None,
    kind=Kind(columns=("image", "cx", "cy", "w", "h", "angle")),
)
