"""The cases of rotated IoU and NMS, on generated boxes that cluster on objects as a detector's do.

- NMS must give OpenVINO's indices. The tenth of the boxes lies on a tenth of the objects, in a tenth of the
  area, and both scenes must give what greedy NMS on `box_iou_rotated` would.
- IoU must be within 1e-4 of torchvision's in float64. In float32 torchvision is sometimes further off.
"""

import math
from functools import partial

import torch
import torchvision
from torch import Tensor

import roiops
from benchmarks import engines
from benchmarks.inputs import Proposals, seeded
from benchmarks.timing import Side
from benchmarks.work import FEWER_BOXES, OPENVINO, OURS, TORCHVISION, Case, Work, identical, pair

_PER_OBJECT, _THRESHOLD = 50, 0.5


def scene(count: int, aspect: float = 2.5, seed: int = 0) -> tuple[Tensor, Tensor, Tensor]:
    """Objects at any angle, 200 to 1024×1024 pixels, and `count` boxes about them with distinct scores."""
    generator, objects = seeded(seed), -(-count // _PER_OBJECT)
    places = torch.rand(objects, 3, generator=generator)
    sides = 36 * (0.35 * torch.randn(objects, 2, generator=generator)).exp()
    sides *= torch.tensor([aspect, 1 / aspect]).sqrt()
    truth = torch.cat([places[:, :2] * 1024 * math.sqrt(objects / 200), sides, places[:, 2:] * 180 - 90], 1)
    x, y, width, height, degrees = truth[torch.randint(objects, (count,), generator=generator)].T
    error = 0.12 * torch.randn(5, count, generator=generator)
    u, v, cos, sin = error[0] * width, error[1] * height, degrees.deg2rad().cos(), degrees.deg2rad().sin()
    centres = [x + u * cos + v * sin, y - u * sin + v * cos]
    shapes = [width * error[2].exp(), height * error[3].exp(), degrees + error[4] * 120 / aspect]
    return truth, torch.stack(centres + shapes, 1), (torch.randperm(count, generator=generator) + 1) / count


def _check_greedy(boxes: Tensor, scores: Tensor, kept: Tensor) -> None:
    """Of a sample of the boxes, each must be kept exactly if no better box that was kept overlaps it."""
    identical(scores[kept], scores[kept].sort(descending=True).values)
    some = torch.arange(0, len(boxes), -(-len(boxes) // 2000), device=boxes.device)
    beaten = (roiops.box_iou_rotated(boxes[some], boxes[kept]) > _THRESHOLD) & (
        scores[kept] > scores[some, None]
    )
    identical(torch.isin(some, kept), ~beaten.any(1))


def nms(count: int, _: Proposals, device: str) -> Work:
    boxes, scores = (tensor.to(device) for tensor in scene(count)[1:])
    peers = engines.nms_rotated(torch.cat([boxes[:, :4], -boxes[:, 4:].deg2rad()], 1), scores, _THRESHOLD)
    sides = {OURS: Side(partial(roiops.nms_rotated, boxes, scores, _THRESHOLD)), **peers}
    return Work(sides, [boxes, scores], calls=200 if count < 100 else 1)


def growth(count: int, aspect: float, _: Proposals, device: str) -> Work:
    inputs = {
        name: [tensor.to(device) for tensor in scene(size, aspect)[1:]]
        for name, size in ((OURS, count), (FEWER_BOXES, count // 10))
    }

    def check(*results: Tensor) -> None:
        for (boxes, scores), kept in zip(inputs.values(), results, strict=True):
            _check_greedy(boxes, scores, kept.to(device))

    sides = {
        name: Side(partial(roiops.nms_rotated, boxes, scores, _THRESHOLD))
        for name, (boxes, scores) in inputs.items()
    }
    return Work(sides, inputs[OURS], check)


def has_peer() -> bool:
    """torchvision 0.26 has no rotated IoU."""
    return hasattr(torch.ops.torchvision, "box_iou_rotated")


def iou(rows: int, columns: int, heaped: bool, _: Proposals, device: str) -> Work:
    first, second = (boxes.to(device) for boxes in scene(max(columns, rows * _PER_OBJECT))[:2])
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
    cpu = device == "cpu"
    beside_openvino = [
        Case("nms_rotated", "10,000 boxes", partial(nms, 10_000), {OPENVINO: 20}, headline=True),
        Case("nms_rotated, few boxes", "20 boxes", partial(nms, 20), {OPENVINO: 1}),
    ]
    many, limits = (100_000, {FEWER_BOXES: 16.0}) if cpu else (10_000, {})
    return [
        *(beside_openvino if cpu and engines.versions()[OPENVINO] else []),
        *(
            Case(f"nms_rotated, {name}", f"{many:,} boxes", partial(growth, many, aspect), limits=limits)
            for name, aspect in (("equal density", 2.5), ("thin boxes", 1000))
        ),
        Case(
            "box_iou_rotated",
            "200×10,000",
            partial(iou, 200, 10_000, False),
            {TORCHVISION: 30 if cpu else 3},
            headline=True,
        ),
        Case("box_iou_rotated, all overlap", "200×1000", partial(iou, 200, 1000, True), {TORCHVISION: 1}),
        Case("box_iou_rotated, few boxes", "5×20", partial(iou, 5, 20, False), {TORCHVISION: 1}),
    ]
