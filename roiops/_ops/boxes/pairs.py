"""The shapes of ops that give a value for each pair of boxes, whose leading dimensions broadcast."""

from collections.abc import Sequence

import torch
from torch import Tensor

from roiops._runtime import checks
from roiops._runtime.native import dense
from roiops._runtime.registry import Function


def check_rows(name: str, boxes: Tensor, width: int) -> torch.Size:
    shape = boxes.shape
    if len(shape) < 2 or shape[-1] != width:
        raise ValueError(f"{name} must be [N, {width}] or [..., N, {width}], got {list(shape)}")
    checks.check_real(name, boxes)
    checks.check_count(name, shape[-2])
    return shape


def matrix_shape(boxes1: Tensor, boxes2: Tensor, width: int) -> list[int]:
    shapes = shape1, shape2 = check_rows("boxes1", boxes1, width), check_rows("boxes2", boxes2, width)
    checks.check_same_device("boxes2", boxes2, "boxes1", boxes1)
    shape = [shape1[-2], shape2[-2]]
    if len(shape1) == 2 == len(shape2):
        return shape
    for dim in range(3, max(map(len, shapes)) + 1):
        first, second = (each[-dim] if dim <= len(each) else 1 for each in shapes)
        if first != second and first != 1 and second != 1:
            got = f"{list(boxes1.shape)} and {list(boxes2.shape)}"
            raise ValueError(f"the leading dimensions of boxes1 and boxes2 must broadcast, got {got}")
        shape.insert(0, second if first == 1 else first)
    return shape


def run(kernel: Function, boxes1: Tensor, boxes2: Tensor, **tensors: Tensor) -> None:
    """The core takes one batch dimension at most, and no broadcasting."""
    out = tensors["out"]
    if out.ndim > 2:
        boxes1, boxes2 = (boxes.expand(*out.shape[:-2], -1, -1).flatten(0, -3) for boxes in (boxes1, boxes2))
        tensors = {name: tensor.flatten(0, -3) for name, tensor in tensors.items()}
    dtype = out.dtype
    kernel(first=dense(boxes1, dtype), second=dense(boxes2, dtype), **tensors)


def batched(dims: Sequence[int | None], both: Sequence[Tensor], width: int) -> list[Tensor]:
    """The two sets of boxes, with the dimension that `vmap` maps as the first that broadcasts."""
    moved = [
        boxes[None] if dim is None else boxes.movedim(dim, 0) for boxes, dim in zip(both, dims, strict=True)
    ]
    rank = max(boxes.dim() for boxes in moved)
    if min(boxes.dim() for boxes in moved) < 3:
        raise ValueError(f"boxes must be [..., N, {width}], got {[list(boxes.shape[1:]) for boxes in moved]}")
    return [boxes.unflatten(0, (len(boxes), *[1] * (rank - boxes.dim()))) for boxes in moved]
