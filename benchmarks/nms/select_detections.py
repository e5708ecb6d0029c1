"""A detector's last stage, against torchvision's separate ops: threshold, gather, `batched_nms` and cut.

Scores that pass are all different, because torchvision's `batched_nms` shuffles ties.
"""

from collections.abc import Sequence
from functools import partial

import torch
import torchvision
from torch import Tensor

import roiops
from benchmarks.inputs import Proposals, quartered, ranks, seeded
from benchmarks.work import TORCHVISION, Case, Work, identical, pair

_IOU, _LEAST_SCORE = 0.5, 0.25


def _work(boxes: Tensor, scores: Tensor, max_output: int) -> Work:
    def theirs() -> tuple[Tensor, ...]:
        rows, labels = torch.where(scores[0] > _LEAST_SCORE)
        found, values = (
            boxes[0, rows] if boxes.dim() == 3 else boxes[0, rows, labels],
            scores[0, rows, labels],
        )
        keep = torchvision.ops.batched_nms(found, values, labels, _IOU)[:max_output]
        return found[keep], values[keep], labels[keep]

    def check(ours: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
        identical([part[0, : int(ours[3])] for part in ours[:3]], list(expected))

    ours = partial(roiops.select_detections, boxes, scores, _IOU, _LEAST_SCORE, max_output)
    return Work(pair(ours, theirs), [scores], check)


def _scored(rows: int, classes: int, passing: int, data: Proposals) -> tuple[Tensor, Tensor]:
    """The best proposals each pass for one class, which neighbours share."""
    boxes, order = quartered(data.boxes[:rows]), ranks(data.scores[:rows])
    scores = _LEAST_SCORE * torch.rand(len(boxes), classes, generator=seeded())
    (best,) = torch.where(order < min(passing, len(boxes) // 2))
    cells = (boxes[best, :2] + boxes[best, 2:]).long() // 200
    scores[best, (cells[:, 0] + 8 * cells[:, 1]) % classes] = 1 - order[best] / len(boxes)
    return boxes[None], scores[None]


def _one_stage(transposed: bool, data: Proposals, device: str) -> Work:
    boxes, scores = (part.to(device) for part in _scored(8400, 80, 3000, data))
    return _work(boxes, scores.mT.contiguous().mT if transposed else scores, 300)


def _two_stage(data: Proposals, device: str) -> Work:
    """Each class has its own boxes, and the first, which is the background, is sliced off."""
    boxes, scores = _scored(1000, 91, 500, data)
    boxes = boxes[:, :, None] + torch.randint(8, (*scores.shape, 4), generator=seeded(1))
    return _work(boxes.to(device)[:, :, 1:], scores.to(device)[..., 1:], 100)


def cases(device: str) -> list[Case]:
    name, size = "select_detections", "8400×80 scores, 3000 passing"
    target = {TORCHVISION: 15.0 if device == "cpu" else 1.0}
    return [
        Case(name, size, partial(_one_stage, False), target, headline=True),
        Case(f"{name}, transposed", size, partial(_one_stage, True), {TORCHVISION: 1}),
        Case(f"{name}, boxes for each class", "1000×90 scores, 500 passing", _two_stage, {TORCHVISION: 1}),
    ]
