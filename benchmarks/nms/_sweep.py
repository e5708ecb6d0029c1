"""The axes along which the sweep varies `nms` and `batched_nms`."""

from dataclasses import dataclass
from functools import partial

import torch
import torchvision
from torch import Tensor

import roiops
from benchmarks import sweep
from benchmarks.inputs import HEIGHT, WIDTH, Proposals, detector_boxes, quartered, seeded
from benchmarks.timing import Side
from benchmarks.work import OURS, Case, Work, pair


@dataclass(frozen=True)
class Suppression:
    boxes: int = 2000
    overlap: str = "30 clusters"
    classes: int | None = None
    dtype: torch.dtype = torch.float32
    instruction_set: str | None = None


_CLUSTERS = {"one dense cluster": 1, "30 clusters": 30, "300 clusters": 300}
_NMS: sweep.Axes = {
    "boxes": sweep.along("boxes", 1, 20, 200, 2000, 12_000),
    "overlap": sweep.along("overlap", "one dense cluster", "300 clusters", "scattered", "none"),
    "dtype": sweep.along("dtype", torch.float16, torch.bfloat16, torch.float64),
    "corners": {
        "20,000 boxes in one dense cluster": {"boxes": 20_000, "overlap": "one dense cluster"},
        "12,000 boxes with no overlap": {"boxes": 12_000, "overlap": "none"},
        "100 boxes in one dense cluster": {"boxes": 100, "overlap": "one dense cluster"},
    },
}
_BATCHED_NMS: sweep.Axes = {
    "classes": sweep.along("classes", 1, 20, 80, 1203),
    "corners": {
        "20 boxes of 1,203 classes": {"boxes": 20, "classes": 1203},
        "20,000 boxes of 1,203 classes": {"boxes": 20_000, "classes": 1203},
        "80 classes in one dense cluster": {"classes": 80, "overlap": "one dense cluster"},
        "80 classes with no overlap": {"classes": 80, "overlap": "none"},
    },
}


def _boxes(count: int, overlap: str) -> Tensor:
    if overlap == "scattered":
        return detector_boxes(count, (HEIGHT, WIDTH))
    if overlap == "none":
        cells = torch.arange(count)
        corners = 8.0 * torch.stack([cells % 128, cells // 128], dim=1)
        return torch.cat([corners, corners + 7], dim=1)
    objects = detector_boxes(_CLUSTERS[overlap], (HEIGHT, WIDTH))
    boxes = objects[torch.arange(count) % len(objects)]
    sides = (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
    return (boxes + 0.2 * sides * (torch.rand(count, 4, generator=seeded(1)) - 0.5)).clamp(min=0)


def _suppression(shape: Suppression, _: Proposals, device: str) -> Work:
    boxes = quartered(_boxes(shape.boxes, shape.overlap)).to(device, shape.dtype)
    wide = torch.promote_types(shape.dtype, torch.float32)
    scores = (torch.randperm(shape.boxes, generator=seeded(2)) / shape.boxes).to(device, wide)
    rest, op = [scores], "nms"
    if shape.classes:
        rest, op = (
            [scores, torch.randint(shape.classes, scores.shape, generator=seeded(3)).to(device)],
            "batched_nms",
        )
    ours, theirs = (getattr(library, op) for library in (roiops, torchvision.ops))
    direct = partial(theirs, boxes, *rest, 0.5)
    sides = pair(
        partial(ours, boxes, *rest, 0.5),
        direct if shape.dtype == wide else lambda: theirs(boxes.float(), *rest, 0.5),
    )
    sides[OURS] = Side(sides[OURS].call, partial(sweep.using, shape.instruction_set))
    return Work(sides, [boxes, *rest])


def along_each_axis(device: str) -> list[Case]:
    return [
        *sweep.varied("nms", _suppression, Suppression(), _NMS | sweep.instruction_sets(device)),
        *sweep.varied("batched_nms", _suppression, Suppression(), _BATCHED_NMS),
    ]
