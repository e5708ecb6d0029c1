"""Steps of Ultralytics and detectron2 with and without `patch_torchvision`, where those are installed.

The side called torchvision is the unpatched step. Boxes must be the same, and features within rounding.
"""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest import mock

import torch

import roiops
from benchmarks.inputs import PYRAMID, PYRAMID_STRIDES, Proposals, detector_boxes, seeded
from benchmarks.timing import Side
from benchmarks.work import OURS, TORCHVISION, Case, Work


def _sides(step: Callable[[], Any]) -> dict[str, Side]:
    return {OURS: Side(step, roiops.patch_torchvision), TORCHVISION: Side(step)}


def _ultralytics(passing: int, _: Proposals, device: str) -> Work:
    """A YOLO head's output for one image: 8400 boxes about 60 objects, and 80 classes."""
    # Its import would otherwise look up hosts, and write settings into the home folder.
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, YOLO_OFFLINE="1", YOLO_CONFIG_DIR=folder),
    ):
        suppress = import_module("ultralytics.utils.nms").non_max_suppression
    generator = seeded()
    low, high = detector_boxes(60, (640, 640))[torch.arange(8400) % 60].chunk(2, dim=1)
    shifts, growth = 0.15 * torch.randn(2, 8400, 2, generator=generator)
    boxes = torch.cat([(low + high) / 2 + shifts * (high - low), growth.exp() * (high - low)], dim=1)
    scores = torch.zeros(8400 * 80)
    scores[torch.randperm(len(scores), generator=generator)[:passing]] = torch.linspace(0.3, 1, passing)
    output = torch.cat([boxes, scores.view(8400, 80)], dim=1).T.contiguous()[None].to(device)
    return Work(_sides(lambda: suppress(output.clone(), 0.25, 0.7, multi_label=True)[0]), [output])


def _detectron2(count: int, backward: bool, _: Proposals, device: str) -> Work:
    channels, height, width = PYRAMID[1:]
    scales = [1 / stride for stride in PYRAMID_STRIDES]
    pooler = import_module("detectron2.modeling.poolers").ROIPooler(7, scales, 0, "ROIAlignV2")
    boxes = [import_module("detectron2.structures").Boxes(detector_boxes(count, (height, width)).to(device))]
    maps = [
        torch.randn(1, channels, height // stride, width // stride, generator=seeded())
        .to(device)
        .requires_grad_(backward)
        for stride in PYRAMID_STRIDES
    ]

    def step() -> tuple[torch.Tensor, ...]:
        out = pooler(maps, boxes)
        return (out.detach(), *(torch.autograd.grad(out, maps, out.detach()) if backward else ()))

    return Work(_sides(step), maps, partial(torch.testing.assert_close, rtol=1e-3, atol=1e-3))


def cases(_: str) -> list[Case]:
    table = {
        "ultralytics": [
            Case("Ultralytics' NMS step, validating", "30,000 candidates", partial(_ultralytics, 30_000)),
            Case("Ultralytics' NMS step, predicting", "100 candidates", partial(_ultralytics, 100)),
        ],
        "detectron2": [
            Case("detectron2's ROIPooler forward", "1000 RoIs", partial(_detectron2, 1000, False)),
            Case("detectron2's ROIPooler forward+backward", "512 RoIs", partial(_detectron2, 512, True)),
        ],
    }
    return [case for package, some in table.items() if find_spec(package) for case in some]
