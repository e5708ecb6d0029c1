"""The IoU matrix of upright boxes. Both sides must agree within rounding."""

from functools import partial
from typing import Any

import torch
import torchvision

import roiops
from benchmarks import sweep
from benchmarks.inputs import HEIGHT, WIDTH, Proposals, detector_boxes
from benchmarks.work import Case, Work, pair


def _of_proposals(count: int, data: Proposals, device: str) -> Work:
    first, second = data.rois(count)[:, 1:].contiguous().to(device), data.boxes.to(device)
    sides = pair(lambda: roiops.box_iou(first, second), lambda: torchvision.ops.box_iou(first, second))
    return Work(sides, [first, second], partial(torch.testing.assert_close, rtol=0, atol=1e-6))


def _of_generated_boxes(backward: bool, counts: tuple[int, int], _: Proposals, device: str) -> Work:
    boxes = [
        detector_boxes(count, (HEIGHT // 4, WIDTH // 4), seed).to(device).requires_grad_(backward)
        for seed, count in enumerate(counts)
    ]
    grad = torch.ones(counts, device=device)

    def call(library: Any) -> Any:
        out = library.box_iou(*boxes)
        return (out.detach(), *torch.autograd.grad(out, boxes, grad)) if backward else out

    return Work(
        pair(partial(call, roiops), partial(call, torchvision.ops)), boxes, partial(sweep.close, 1e-4)
    )


def cases(_: str) -> list[Case]:
    return [Case("box_iou", "128×12,000", partial(_of_proposals, 128))]


def sweep_cases(_: str) -> list[Case]:
    return [
        Case(
            name,
            "{}×{}".format(*counts),
            partial(_of_generated_boxes, backward, counts),
            sweep.TARGETS,
            axis="boxes",
        )
        for name, backward in (("box_iou", False), ("box_iou with gradient", True))
        for counts in ((1, 1), (8, 8), (20, 300), (300, 300))
    ]
