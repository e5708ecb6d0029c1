"""Rotated IoU, on generated boxes that cluster on objects as a detector's do.

It must be within 1e-4 of torchvision's in float64. In float32 torchvision is sometimes further off.
"""

from functools import partial

import torch
import torchvision

import roiops
from benchmarks.inputs import BOXES_PER_OBJECT, Proposals, rotated_scene
from benchmarks.work import OURS, TORCHVISION, Case, Work, pair


def has_peer() -> bool:
    """torchvision 0.26 has no rotated IoU."""
    return hasattr(torch.ops.torchvision, "box_iou_rotated")


def _work(rows: int, columns: int, heaped: bool, _: Proposals, device: str) -> Work:
    first, second = (boxes.to(device) for boxes in rotated_scene(max(columns, rows * BOXES_PER_OBJECT))[:2])
    first, second = first[:rows], second[:columns]
    if heaped:  # all the centres within a few pixels
        first[:, :2] %= 4
        second[:, :2] %= 4
    theirs = partial(torchvision.ops.box_iou, fmt="cxcywhr")
    sides = pair(partial(roiops.box_iou_rotated, first, second), partial(theirs, first, second))
    return Work(
        sides if has_peer() else {OURS: sides[OURS]},
        [first, second],
        partial(torch.testing.assert_close, rtol=0, atol=1e-4, check_dtype=False),
        lambda: theirs(first.double(), second.double()),
        calls=200 if columns < 100 else 1,
    )


def cases(device: str) -> list[Case]:
    target = {TORCHVISION: 30 if device == "cpu" else 3}
    return [
        Case("box_iou_rotated", "200×10,000", partial(_work, 200, 10_000, False), target, headline=True),
        Case("box_iou_rotated, all overlap", "200×1000", partial(_work, 200, 1000, True), {TORCHVISION: 1}),
        Case("box_iou_rotated, few boxes", "5×20", partial(_work, 5, 20, False), {TORCHVISION: 1}),
    ]
