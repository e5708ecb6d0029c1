"""The axes along which the sweep varies `roi_pool` and `roi_align`."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torchvision
from torch import Tensor

import roiops
from benchmarks import sweep
from benchmarks.inputs import STRIDE, Proposals, detector_boxes, seeded, with_exact_bins
from benchmarks.pooling._shared import sides_for
from benchmarks.timing import Side
from benchmarks.work import OURS, TORCHVISION, Case, Work

_SMALLEST, LARGEST = (7, 7), (200, 336)
_RELATIVE_ERROR = {torch.float16: 2e-3, torch.bfloat16: 1e-2, torch.float32: 1e-3, torch.float64: 1e-9}


@dataclass(frozen=True)
class Pooling:
    rois: int = 64
    channels: int = 64
    map: tuple[int, int] = (38, 50)
    stride: int | None = None  # by default that at which detectors have such a map
    images: int = 1
    bins: int = 7
    sampling_ratio: int = 2
    dtype: torch.dtype = torch.float32
    layout: str = "contiguous"
    instruction_set: str | None = None


HALF = Pooling(64, 256, (400, 400), images=2, dtype=torch.float16)
_POOLING: sweep.Axes = {
    "RoIs": sweep.along("rois", 1, 8, 64, 1000) | sweep.along("rois", 20_000, channels=16),
    "channels": sweep.along("channels", 3, 17, 256, 2048),
    "map": sweep.along("map", _SMALLEST, (14, 14), (100, 168), LARGEST),
    "images": sweep.along("images", 8),
    "bins": sweep.along("bins", 14),
    "dtype": sweep.along("dtype", torch.float16, torch.bfloat16, torch.float64),
    "layout": sweep.along("layout", "channels_last", "cropped"),
    "corners": {
        "1 RoI on 256×200×336": {"rois": 1, "channels": 256, "map": LARGEST},
        "1 RoI on 256×200×336, channels_last": {
            "rois": 1,
            "channels": 256,
            "map": LARGEST,
            "layout": "channels_last",
        },
        "1 RoI on 2048×7×7": {"rois": 1, "channels": 2048, "map": _SMALLEST},
        "20,000 RoIs on 3×7×7": {"rois": 20_000, "channels": 3, "map": _SMALLEST},
        "300 RoIs on 3×200×336, 14×14 bins": {"rois": 300, "channels": 3, "map": LARGEST, "bins": 14},
        "1 RoI on 3×7×7": {"rois": 1, "channels": 3, "map": _SMALLEST},
    },
}


def _pooling(op: str, passes: str, shape: Pooling, _: Proposals, device: str) -> Work:
    height, width = shape.map
    stride = shape.stride or (4 if height >= 200 else 8 if height >= 100 else STRIDE)
    features = torch.randn(shape.images, shape.channels, height, width, generator=seeded())
    features = sweep.LAYOUTS[shape.layout](features.to(device, shape.dtype))
    boxes = detector_boxes(shape.rois, (height * stride, width * stride))
    if op == "roi_pool":
        boxes = with_exact_bins(boxes, shape.bins, stride)
    rois = torch.cat([torch.arange(shape.rois)[:, None] % shape.images, boxes], dim=1)
    wide = torch.promote_types(shape.dtype, torch.float32)
    rois = rois.to(device, wide)
    settings = (shape.bins, 1 / stride, *[shape.sampling_ratio] * (op == "roi_align"))
    ours, theirs = (getattr(library, op) for library in (roiops, torchvision.ops))

    def widened() -> Tensor:
        return theirs(features.to(wide), rois, *settings).to(shape.dtype)

    def against(peer: Any) -> tuple[dict[str, Side], list[Tensor]]:
        return sides_for(
            passes, partial(ours, features, rois, *settings), peer, [features], shape.rois, shape.bins
        )

    direct = partial(theirs, features, rois.to(shape.dtype), *settings)
    sides, reads = against(widened if shape.dtype == torch.bfloat16 else direct)
    sides[OURS] = Side(sides[OURS].call, partial(sweep.using, shape.instruction_set))
    check = partial(sweep.close, _RELATIVE_ERROR[shape.dtype] if op == "roi_align" else 0)
    expected = against(widened)[0][TORCHVISION].call if shape.dtype == torch.float16 else None
    return Work(sides, [*reads, rois], check, expected)


def along_each_axis(op: str, own_axes: sweep.Axes, device: str) -> list[Case]:
    axes = _POOLING | own_axes | sweep.instruction_sets(device)
    return [
        case
        for passes in ("forward", "forward+backward")
        for case in sweep.varied(f"{op} {passes}", partial(_pooling, op, passes), Pooling(), axes)
    ]


def hard_input(name: str, size: str, shape: Pooling, memory_limit: float | None = None) -> Case:
    op, passes = name.split()
    return sweep.hard_input(name, size, partial(_pooling, op, passes, shape), memory_limit)
