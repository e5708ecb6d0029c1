"""`nms` and `batched_nms`.

- NMS must give the same indices in the same order. torchvision has no `max_output`, so its full
  result is cut.
- For `batched_nms` the order within a tie is free, because torchvision shuffles it. Corners are rounded to a
  quarter of a pixel, so that torchvision's shifting of each class is exact.
"""

from dataclasses import replace
from functools import partial

import torch
import torchvision
from torch import Tensor

import roiops
from benchmarks import engines, sweep
from benchmarks.inputs import HEIGHT, NMS_THRESHOLD, WIDTH, Proposals, quartered, ranks, seeded
from benchmarks.nms import _crowds
from benchmarks.nms._sweep import along_each_axis
from benchmarks.timing import Side
from benchmarks.work import FEWER_BOXES, OPENVINO, OURS, TORCHVISION, WITHOUT, Case, Work, identical, pair


def _plain(max_output: int | None, data: Proposals, device: str) -> Work:
    boxes, scores = data.boxes.to(device), data.scores.to(device)
    sides = pair(
        lambda: roiops.nms(boxes, scores, NMS_THRESHOLD, max_output),
        lambda: torchvision.ops.nms(boxes, scores, NMS_THRESHOLD)[:max_output],
    )
    return Work(sides, [scores, boxes[:max_output]])


def _beside_engines(data: Proposals, device: str) -> Work:
    work = _plain(None, data, device)
    return replace(work, sides={**work.sides, **engines.nms(data.boxes, data.scores, NMS_THRESHOLD)})


def _few(count: int, data: Proposals, device: str) -> Work:
    boxes, scores = data.boxes[:count].to(device), data.scores[:count].to(device)
    ours, theirs = (
        partial(library.nms, boxes, scores, NMS_THRESHOLD) for library in (roiops, torchvision.ops)
    )
    return Work(pair(ours, theirs), [boxes, scores], calls=200)


def _tiled(per_tile: int, data: Proposals, device: str) -> Work:
    """20 copies of an image side by side, against 2. Each must keep what torchvision keeps of one."""
    boxes, order = quartered(data.boxes[:per_tile]), ranks(data.scores[:per_tile])

    def tiled(count: int) -> tuple[Tensor, Tensor]:
        tiles = torch.arange(count)[:, None]
        shifts = torch.cat([tiles % 5 * WIDTH, tiles // 5 * HEIGHT], dim=1).repeat(1, 2)
        scores = -(order * count + tiles).float()
        return (boxes + shifts[:, None]).flatten(0, 1).to(device), scores.flatten().to(device)

    def check(many: Tensor, few: Tensor) -> None:
        kept = torchvision.ops.nms(boxes, -order.float(), NMS_THRESHOLD)
        for result, count in ((many, 20), (few, 2)):
            identical(result.cpu(), (kept[:, None] + len(boxes) * torch.arange(count)).flatten())

    inputs = {OURS: tiled(20), FEWER_BOXES: tiled(2)}
    sides = {name: Side(partial(roiops.nms, *tensors, NMS_THRESHOLD)) for name, tensors in inputs.items()}
    return Work(sides, inputs[OURS], check)


def _batched(classes: int, data: Proposals, device: str) -> Work:
    boxes, scores = quartered(data.boxes).to(device), data.scores.to(device)
    idxs = torch.randint(classes, scores.shape, generator=seeded(1)).to(device)

    def check(ours: Tensor, theirs: Tensor) -> None:
        identical(ours.sort().values, theirs.sort().values)
        identical(scores[ours], scores[theirs])

    sides = pair(
        lambda: roiops.batched_nms(boxes, scores, idxs, 0.5),
        lambda: torchvision.ops.batched_nms(boxes, scores, idxs, 0.5),
    )
    return Work(sides, [boxes, scores, idxs], check)


def _large_scenes() -> list[Case]:
    return [
        Case("nms, tiled", "200,000 boxes", partial(_tiled, 10_000), limits={FEWER_BOXES: 16}),
        *(
            Case(
                "nms, mixed sizes",
                f"200,000 boxes, IoU {threshold}",
                partial(_crowds.mixed_sizes, 200_000, threshold),
                limits={FEWER_BOXES: 15},
            )
            for threshold in (0.5, 0.7)
        ),
        *(
            Case(
                f"nms, a few {kind} boxes",
                f"100,000 boxes, IoU {threshold}",
                partial(_crowds.with_outliers, kind, 100_000, threshold),
                limits={WITHOUT: 2},
            )
            for kind in _crowds.OUTLIERS
            for threshold in (0, 0.5)
        ),
    ]


def cases(device: str) -> list[Case]:
    cpu = device == "cpu"
    return [
        Case("nms", "12,000 boxes", _beside_engines, {TORCHVISION: 30, OPENVINO: 2.5}, headline=True)
        if cpu
        else Case("nms", "12,000 boxes", partial(_plain, None), {TORCHVISION: 8}, headline=True),
        Case("nms, few boxes", "20 boxes", partial(_few, 20), {TORCHVISION: 1}),
        *(_large_scenes() if cpu else []),
        Case("nms max_output", "12,000 boxes to 300", partial(_plain, 300)),
        Case("batched_nms", "12,000 boxes, 20 classes", partial(_batched, 20), headline=True),
    ]


def sweep_cases(device: str) -> list[Case]:
    def crowded(size: str, kind: str, threshold: float) -> Case:
        build = partial(_crowds.beside_best_tenth, kind, 100_000, threshold)
        return sweep.hard_input(
            "nms", f"100,000 {size}, IoU {threshold} (torchvision: the best tenth)", build
        )

    return [
        *along_each_axis(device),
        crowded("small boxes with 2 long", "long", 0),
        crowded("equal boxes", "equal", 1),
    ]
