"""Position-sensitive pooling, as in R-FCN and Light-Head R-CNN."""

import torch
from torch import Tensor

from roiops._ops.arguments import IntPair, RoIs, as_rois, int_pair
from roiops._ops.pooling.linear import register_linear
from roiops._ops.pooling.module import PoolingModule, SamplingModule
from roiops._ops.pooling.roi_align import check_sampling
from roiops._ops.pooling.shared import Kind

torch.fx.wrap("as_rois")
torch.fx.wrap("int_pair")


def ps_roi_align(
    input: Tensor, boxes: RoIs, output_size: IntPair, spatial_scale: float = 1.0, sampling_ratio: int = -1
) -> Tensor:
    """`roi_align` with `aligned=True`, in which each bin reads channels of its own.

    `input` is `[N, C * height * width, H, W]`, and the result `[K, C, height, width]`. Bin `(i, j)` of output
    channel `c` reads channel `(c * height + i) * width + j`. The other arguments are `roi_align`'s.
    """
    rois, size = as_rois(boxes, input), int_pair(output_size)
    if torch.jit.is_scripting():
        return torch.ops.roiops.ps_roi_align(input, rois, size, spatial_scale, sampling_ratio)
    return _align_op(input, rois, size, spatial_scale, sampling_ratio)


def ps_roi_pool(input: Tensor, boxes: RoIs, output_size: IntPair, spatial_scale: float = 1.0) -> Tensor:
    """Cut each box into bins of whole cells, and take each bin's mean in channels of its own.

    The arguments and the result are `ps_roi_align`'s. As in torchvision, the map's last row and column are
    never read. A bin with no cell is 0.
    """
    rois, size = as_rois(boxes, input), int_pair(output_size)
    if torch.jit.is_scripting():
        return torch.ops.roiops.ps_roi_pool(input, rois, size, spatial_scale)
    return _pool_op(input, rois, size, spatial_scale)


class PSRoIAlign(SamplingModule):
    """`ps_roi_align` as a module."""

    def forward(self, input: Tensor, rois: RoIs) -> Tensor:
        return ps_roi_align(input, rois, self.output_size, self.spatial_scale, self.sampling_ratio)


class PSRoIPool(PoolingModule):
    """`ps_roi_pool` as a module."""

    def forward(self, input: Tensor, rois: RoIs) -> Tensor:
        return ps_roi_pool(input, rois, self.output_size, self.spatial_scale)


(_align_op,) = register_linear(
    "ps_roi_align(Tensor input, Tensor rois, SymInt[2] output_size, float spatial_scale,"
    " int sampling_ratio) -> Tensor",
    "ps_roi_align_backward(Tensor grad, Tensor rois, SymInt[] sizes, bool channels_last, float[] scales,"
    " float min_cells, int sampling_ratio) -> Tensor[]",
    check=check_sampling,
    kind=Kind(position_sensitive=True),
)
(_pool_op,) = register_linear(
    "ps_roi_pool(Tensor input, Tensor rois, SymInt[2] output_size, float spatial_scale) -> Tensor",
    "ps_roi_pool_backward(Tensor grad, Tensor rois, SymInt[] sizes, bool channels_last, float[] scales,"
    " float min_cells) -> Tensor[]",
    kind=Kind(position_sensitive=True),
)
