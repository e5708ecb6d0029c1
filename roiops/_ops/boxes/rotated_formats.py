"""torchvision's other ways to write a rotated box. TorchScript compiles these."""

import torch
from torch import Tensor

from roiops._ops.boxes import pairs
from roiops._ops.boxes.box_iou_rotated import box_iou_rotated
from roiops._runtime import checks


def rotated_iou(boxes1: Tensor, boxes2: Tensor, fmt: str) -> Tensor:
    if fmt == "cxcywhr":
        return box_iou_rotated(boxes1, boxes2)
    # float64, since a centre rounded to float32 would move a small or thin box by much of its size.
    first, second = _rows(boxes1, fmt, "boxes1"), _rows(boxes2, fmt, "boxes2")
    if not torch.jit.is_scripting():
        checks.check_beside("boxes2", boxes2, "boxes1", boxes1)
    both = torch.cat([first, second])
    both = torch.where((both * 0).sum(1, keepdim=True) == 0, both, 0.0)  # so that gradients are finite
    both = _from_corner(both) if fmt == "xywhr" else _from_corners(both)
    first, second = both.split([first.shape[0], second.shape[0]])
    iou = box_iou_rotated(first.unflatten(0, boxes1.shape[:-1]), second.unflatten(0, boxes2.shape[:-1]))
    return iou if boxes1.dtype == torch.float64 or boxes2.dtype == torch.float64 else iou.float()


def _rows(boxes: Tensor, fmt: str, name: str) -> Tensor:
    if not torch.jit.is_scripting():
        checks.require_tensor(name, boxes)
        pairs.check_rows(name, boxes, 5 if fmt == "xywhr" else 8)
        checks.require_storage(boxes)
    return boxes.flatten(0, -2).double()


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
    proper = (sides != 0).any(-1).all(-1)
    sides = torch.where(proper[..., None, None], sides, 1.0)
    width, height = torch.linalg.vector_norm(sides, 2, -1).unbind(-1)
    right, down, next_right, next_down = sides.flatten(-2).unbind(-1)
    across = (right * next_down - down * next_right).sign() * height / width  # 0 if the corners are in line
    x, y = boxes[..., 0] + (right - across * down) / 2, boxes[..., 1] + (down + across * right) / 2
    return torch.stack([x, y, width, height * (across != 0), torch.atan2(-down, right).rad2deg()], -1)
