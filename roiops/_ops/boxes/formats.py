"""Converts the box formats that `box_iou` reads. TorchScript compiles these."""

import torch
from torch import Tensor

from roiops._ops.boxes import pairs
from roiops._ops.boxes.box_iou_rotated import box_iou_rotated
from roiops._runtime import checks


def as_corners(boxes: Tensor, fmt: str, name: str) -> Tensor:
    if fmt == "xyxy":  # as FX graphs from earlier releases ask
        return boxes
    if fmt not in ["xywh", "cxcywh"]:
        raise ValueError(
            f"fmt must be 'xyxy', 'xywh', 'cxcywh', 'xywhr', 'cxcywhr' or 'xyxyxyxy', got '{fmt}'"
        )
    if not torch.jit.is_scripting():
        _check(name, boxes, 4)
    origin, size = boxes.to(torch.float64 if boxes.dtype == torch.float64 else torch.float32).chunk(2, dim=-1)
    return torch.cat([origin, origin + size] if fmt == "xywh" else [origin - size / 2, origin + size / 2], -1)


def rotated_iou(boxes1: Tensor, boxes2: Tensor, fmt: str) -> Tensor:
    if fmt == "cxcywhr":
        return box_iou_rotated(boxes1, boxes2)
    if not torch.jit.is_scripting():
        _check("boxes1", boxes1, 5 if fmt == "xywhr" else 8)
        _check("boxes2", boxes2, 5 if fmt == "xywhr" else 8)
        checks.check_same_device("boxes2", boxes2, "boxes1", boxes1)
    # float64, since a centre rounded to float32 would move a small or thin box by much of its size.
    first, second = boxes1.flatten(0, -2).double(), boxes2.flatten(0, -2).double()
    both = torch.cat([first, second])
    both = torch.where((both * 0).sum(1, keepdim=True) == 0, both, 0.0)  # so that gradients are finite
    both = _from_corner(both) if fmt == "xywhr" else _from_corners(both)
    first, second = both.split([first.shape[0], second.shape[0]])
    iou = box_iou_rotated(first.unflatten(0, boxes1.shape[:-1]), second.unflatten(0, boxes2.shape[:-1]))
    return iou if boxes1.dtype == torch.float64 or boxes2.dtype == torch.float64 else iou.float()


def _check(name: str, boxes: Tensor, columns: int) -> None:
    checks.require_tensor(name, boxes)
    pairs.check_rows(name, boxes, columns)
    checks.require_storage(boxes)


def _from_corner(boxes: Tensor) -> Tensor:
    x, y, width, height, degrees = boxes.unbind(-1)
    radians = degrees.fmod(360.0).deg2rad()
    cos, sin = radians.cos() / 2, radians.sin() / 2
    return torch.stack(
        [x + (width * cos + height * sin), y + (height * cos - width * sin), width, height, degrees], -1
    )


def _from_corners(boxes: Tensor) -> Tensor:
    """The first side gives the angle and the second the height. The corners may run either way round."""
    sides = (boxes[..., 2:6] - boxes[..., :4]).unflatten(-1, [2, 2])
    valid = (sides != 0).any(-1).all(-1)
    sides = torch.where(valid[..., None, None], sides, 1.0)
    width, height = torch.linalg.vector_norm(sides, 2, -1).unbind(-1)
    dx, dy, next_dx, next_dy = sides.flatten(-2).unbind(-1)
    aspect = (dx * next_dy - dy * next_dx).sign() * height / width  # signed; 0 if the corners are collinear
    x, y = boxes[..., 0] + (dx - aspect * dy) / 2, boxes[..., 1] + (dy + aspect * dx) / 2
    return torch.stack([x, y, width, height * (aspect != 0), torch.atan2(-dy, dx).rad2deg()], -1)
