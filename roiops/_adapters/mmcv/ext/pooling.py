"""RoIAlign, upright and rotated."""

import torch
from torch import Tensor

from roiops._adapters.mmcv.conventions import lacking, rotated_rois
from roiops._ops.pooling.roi_align import roi_align
from roiops._ops.pooling.roi_align_rotated import roi_align_rotated
from roiops._ops.pooling.shared import layout_of


def _require_average(pool_mode: int) -> None:
    if pool_mode != 1:
        raise lacking('roi_align with pool_mode="max"')


def roi_align_forward(
    input: Tensor, rois: Tensor, output: Tensor, argmax_y: Tensor, argmax_x: Tensor,
    aligned_height: int, aligned_width: int, spatial_scale: float, sampling_ratio: int,
    pool_mode: int, aligned: bool,
) -> None:  # fmt: skip
    _require_average(pool_mode)
    size = (aligned_height, aligned_width)
    output.copy_(roi_align(input.detach(), rois, size, spatial_scale, sampling_ratio, bool(aligned)))


def roi_align_backward(
    grad_output: Tensor, rois: Tensor, argmax_y: Tensor, argmax_x: Tensor, grad_input: Tensor,
    aligned_height: int, aligned_width: int, spatial_scale: float, sampling_ratio: int,
    pool_mode: int, aligned: bool,
) -> None:  # fmt: skip
    _require_average(pool_mode)
    grad_input += torch.ops.roiops.roi_align_backward(
        grad_output, rois, *layout_of([grad_input]), [spatial_scale], 1.0, sampling_ratio, bool(aligned)
    )[0]


def _in_cells(rois: Tensor, scale: float, aligned: bool, clockwise: bool) -> Tensor:
    """Ours is always aligned. mmcv's other form is half a cell further on, and at least a cell across."""
    cells = rotated_rois(rois, clockwise)
    cells[:, 1:5] *= scale
    if not aligned:
        cells[:, 1:3] += 0.5
        cells[:, 3:5].clamp_(min=1)
    return cells


def roi_align_rotated_forward(
    input: Tensor, rois: Tensor, output: Tensor,
    pooled_height: int, pooled_width: int, spatial_scale: float, sampling_ratio: int,
    aligned: bool, clockwise: bool,
) -> None:  # fmt: skip
    cells = _in_cells(rois, spatial_scale, aligned, clockwise)
    output.copy_(roi_align_rotated(input.detach(), cells, (pooled_height, pooled_width), 1.0, sampling_ratio))


def roi_align_rotated_backward(
    grad_output: Tensor, rois: Tensor, grad_input: Tensor, /,  # mmcv's binding mixes up these three names
    pooled_height: int, pooled_width: int, spatial_scale: float, sampling_ratio: int,
    aligned: bool, clockwise: bool,
) -> None:  # fmt: skip
    cells = _in_cells(rois, spatial_scale, aligned, clockwise)
    grad_input += torch.ops.roiops.roi_align_rotated_backward(
        grad_output, cells, *layout_of([grad_input]), [1.0], 1.0, sampling_ratio
    )[0]
