"""Replacements for the ops that mmcv has written in Python."""

import torch
from torch import Tensor

from roiops._adapters.detr.functions import attend
from roiops._adapters.mmcv.conventions import rotated_boxes
from roiops._adapters.replacement import Function
from roiops._adapters.serving import together
from roiops._ops.boxes.box_iou_rotated import box_iou_rotated
from roiops._runtime.native import work_dtype


def _are_pairs(box1: Tensor, box2: Tensor, columns: int) -> bool:
    return (
        together(box1, box2)
        and box1.dim() == 3
        and box1.shape == box2.shape
        and box1.shape[2] == columns
        and box1.is_floating_point()
    )


def _diff_iou_2d(box1: Tensor, box2: Tensor) -> Tensor | str:
    """mmcv's own loses corners that lie on the other box's edges, and overflows in half precision."""
    if not _are_pairs(box1, box2, 5):
        return "the boxes are not two [B, N, 5] tensors of floats"
    iou = box_iou_rotated(rotated_boxes(box1), rotated_boxes(box2), paired=True)
    return iou.to(torch.result_type(box1, box2))


def _diff_iou_3d(box3d1: Tensor, box3d2: Tensor) -> Tensor | str:
    """A box is `(x, y, z, w, h, depth, angle)`."""
    if not _are_pairs(box3d1, box3d2, 7):
        return "the boxes are not two [B, N, 7] tensors of floats"
    both = torch.stack([box3d1, box3d2]).to(work_dtype(box3d1, box3d2))
    centres, heights, sides, depths, angles = both.split([2, 1, 2, 1, 1], dim=-1)
    first, second = rotated_boxes(torch.cat([centres, sides, angles], dim=-1))
    areas, heights, depths = sides[..., 0] * sides[..., 1], heights[..., 0], depths[..., 0]
    shared_depth = ((heights + depths / 2).amin(dim=0) - (heights - depths / 2).amax(dim=0)).clamp(min=0)
    shared = box_iou_rotated(first, second, paired=True, over="first") * areas[0] * shared_depth
    return (shared / ((areas * depths).sum(dim=0) - shared)).to(torch.result_type(box3d1, box3d2))


TABLE = [
    Function("mmcv.ops.diff_iou_rotated:diff_iou_rotated_2d", _diff_iou_2d),
    Function("mmcv.ops.diff_iou_rotated:diff_iou_rotated_3d", _diff_iou_3d),
    Function("mmcv.ops.multi_scale_deform_attn:multi_scale_deformable_attn_pytorch", attend),
]
