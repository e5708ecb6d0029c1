"""Position-sensitive pooling, as in R-FCN and Light-Head R-CNN."""

from collections.abc import Sequence

import torch
from torch import Tensor

from roiops._ops.arguments import as_rois, int_pair
from roiops._ops.pooling import roi_align, roi_pool
from roiops._ops.pooling.linear import register_linear
from roiops._ops.pooling.module import PoolingModule
from roiops._ops.pooling.shared import Kind

torch.fx.wrap("as_rois")
torch.fx.wrap("int_pair")


def ps_roi_align(
    input: Tensor,
    boxes: Tensor | list[Tensor],
    output_size: int | tuple[int, int] | list[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
) -> Tensor:
    """`roi_align` with `aligned=True`, in which each bin reads channels of its own.

    Args:
        input: `[N, C * height * width, H, W]` features. Bin `(i, j)` of output channel `c` reads channel
            `(c * height + i) * width + j`.
        boxes: `[K, 5]` as `(image, x1, y1, x2, y2)`, or a list with one `[L, 4]` tensor per image.
        output_size: the bins, as one number or `(height, width)`.
        spatial_scale: cells per unit of box coordinates: 1 / 16 for a map at stride 16.
        sampling_ratio: samples along each side of a bin. 0 or less means the bin's size in cells, rounded up.

    Returns:
        `[K, C, height, width]`, contiguous, in the dtype of `input`. A sample off the map adds 0.
    """
    rois, size = as_rois(boxes, input), int_pair(output_size)
    if torch.jit.is_scripting():
        return torch.ops.roiops.ps_roi_align(input, rois, size, spatial_scale, sampling_ratio)
    return _align_op(input, rois, size, spatial_scale, sampling_ratio)


def ps_roi_pool(
    input: Tensor,
    boxes: Tensor | list[Tensor],
    output_size: int | tuple[int, int] | list[int],
    spatial_scale: float = 1.0,
) -> Tensor:
    """Cut each box into bins of whole cells, and take each bin's mean in channels of its own.

    The arguments and the result are `ps_roi_align`'s. As in torchvision, the map's last row and column are
    never read. A bin with no cell is 0.
    """
    rois, size = as_rois(boxes, input), int_pair(output_size)
    if torch.jit.is_scripting():
        return torch.ops.roiops.ps_roi_pool(input, rois, size, spatial_scale)
    return _pool_op(input, rois, size, spatial_scale)


class PSRoIAlign(PoolingModule):
    """`ps_roi_align` as a module."""

    def __init__(
        self, output_size: int | tuple[int, int] | list[int], spatial_scale: float, sampling_ratio: int
    ) -> None:
        super().__init__(output_size, spatial_scale)
        self.sampling_ratio = sampling_ratio

    def forward(self, input: Tensor, rois: Tensor | list[Tensor]) -> Tensor:
        return ps_roi_align(input, rois, self.output_size, self.spatial_scale, self.sampling_ratio)


class PSRoIPool(PoolingModule):
    """`ps_roi_pool` as a module."""

    def forward(self, input: Tensor, rois: Tensor | list[Tensor]) -> Tensor:
        return ps_roi_pool(input, rois, self.output_size, self.spatial_scale)


def _onnx_each_bin(level: Tensor, images: Tensor, down: Tensor, across: Tensor, ratio: int) -> Tensor:
    """Each bin goes to RoiAlign as a RoI, on an image made of its own channels. Edges are `[K, bins, 2]`."""
    size = (down.shape[1], across.shape[1])
    bins = size[0] * size[1]
    maps = level.unflatten(1, (-1, bins)).transpose(1, 2).flatten(0, 1)
    owners = images.long()[:, None] * bins + torch.arange(bins, device=level.device)
    edges = [across[:, None].expand(-1, *size, 2), down[:, :, None].expand(-1, *size, 2)]
    boxes = torch.stack(edges, dim=4).reshape(-1, 4)
    pooled = roi_align.onnx_node(maps, owners.flatten(), boxes, (1, 1), ratio, True)
    return pooled.reshape(-1, *size, maps.shape[1]).permute(0, 3, 1, 2)


def _onnx_steps(extents: Tensor, bins: int) -> Tensor:
    """`[K, bins, 2]`: how far from the RoI's start each bin begins and ends."""
    steps = torch.arange(bins, device=extents.device)[:, None] + torch.arange(2, device=extents.device)
    return steps.to(extents.dtype) * (extents / bins)[:, None, None]


def _onnx_align(level: Tensor, images: Tensor, boxes: Tensor, size: Sequence[int], ratio: int) -> Tensor:
    if ratio <= 0:  # rounding a bin's edges could change its number of samples
        bins = size[0] * size[1]
        every = roi_align.onnx_node(level, images, boxes, size, ratio, True)
        own = torch.arange(bins, device=level.device) * (bins + 1)
        return every.unflatten(1, (-1, bins)).flatten(2).index_select(2, own).unflatten(2, size)
    down, across = (
        boxes[:, axis, None, None] + _onnx_steps(boxes[:, axis + 2] - boxes[:, axis], size[1 - axis])
        for axis in (1, 0)
    )
    return _onnx_each_bin(level, images, down, across, ratio)


def _onnx_pool(level: Tensor, images: Tensor, boxes: Tensor, size: Sequence[int]) -> Tensor:
    """Adaptive samples of a box of whole cells fall on each of them once."""
    cells = roi_pool.onnx_rounded(boxes).to(boxes.dtype)

    def edges(axis: int) -> Tensor:
        steps = _onnx_steps((cells[:, axis + 2] - cells[:, axis]).clamp(min=1), size[1 - axis])
        whole = torch.stack([steps[..., 0].floor(), steps[..., 1].ceil()], dim=2)
        return (cells[:, axis, None, None] + whole).clamp(min=0).clamp(max=level.shape[3 - axis] - 1)

    return _onnx_each_bin(level, images, edges(1), edges(0), 0)


_KIND = Kind(position_sensitive=True)
_align_op, _ = register_linear(
    "ps_roi_align",
    ", int sampling_ratio",
    lambda ratio: {"sampling_ratio": roi_align.checked_ratio(ratio)},
    _onnx_align,
    _KIND,
)
_pool_op, _ = register_linear("ps_roi_pool", "", dict, _onnx_pool, _KIND)
