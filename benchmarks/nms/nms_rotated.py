"""Rotated NMS, on generated boxes that cluster on objects as a detector's do.

It must give OpenVINO's indices. The tenth of the boxes lies on a tenth of the objects, in a tenth of the
area, and both scenes must give what greedy NMS on `box_iou_rotated` would.
"""

from functools import partial

import torch
from torch import Tensor

import roiops
from benchmarks import engines
from benchmarks.inputs import Proposals, rotated_scene
from benchmarks.timing import Side
from benchmarks.work import FEWER_BOXES, OPENVINO, OURS, Case, Work, identical

_THRESHOLD = 0.5


def _check_greedy(boxes: Tensor, scores: Tensor, kept: Tensor) -> None:
    """Of a sample of the boxes, each must be kept exactly if no better box that was kept overlaps it."""
    identical(scores[kept], scores[kept].sort(descending=True).values)
    some = torch.arange(0, len(boxes), -(-len(boxes) // 2000), device=boxes.device)
    beaten = (roiops.box_iou_rotated(boxes[some], boxes[kept]) > _THRESHOLD) & (
        scores[kept] > scores[some, None]
    )
    identical(torch.isin(some, kept), ~beaten.any(1))


def _beside_openvino(count: int, _: Proposals, device: str) -> Work:
    boxes, scores = (tensor.to(device) for tensor in rotated_scene(count)[1:])
    peers = engines.nms_rotated(torch.cat([boxes[:, :4], -boxes[:, 4:].deg2rad()], 1), scores, _THRESHOLD)
    sides = {OURS: Side(partial(roiops.nms_rotated, boxes, scores, _THRESHOLD)), **peers}
    return Work(sides, [boxes, scores], calls=200 if count < 100 else 1)


def _growth(count: int, aspect: float, _: Proposals, device: str) -> Work:
    inputs = {
        name: [tensor.to(device) for tensor in rotated_scene(size, aspect)[1:]]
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


def cases(device: str) -> list[Case]:
    cpu = device == "cpu"
    beside_openvino = [
        Case("nms_rotated", "10,000 boxes", partial(_beside_openvino, 10_000), {OPENVINO: 20}, headline=True),
        Case("nms_rotated, few boxes", "20 boxes", partial(_beside_openvino, 20), {OPENVINO: 1}),
    ]
    many, limits = (100_000, {FEWER_BOXES: 16.0}) if cpu else (10_000, {})
    return [
        *(beside_openvino if cpu and engines.versions()[OPENVINO] else []),
        *(
            Case(f"nms_rotated, {name}", f"{many:,} boxes", partial(_growth, many, aspect), limits=limits)
            for name, aspect in (("equal density", 2.5), ("thin boxes", 1000))
        ),
    ]
