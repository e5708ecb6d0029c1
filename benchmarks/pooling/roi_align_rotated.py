"""Rotated RoIAlign, which has no close peer that installs from a wheel.

It is set against our upright op on the same boxes at angle 0, with which it must agree once its own angles
are 0.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import roiops
from benchmarks import inputs
from benchmarks.inputs import Proposals, seeded
from benchmarks.pooling._shared import BINS, features_at, interpolated, one_side
from benchmarks.timing import Side
from benchmarks.work import OURS, UPRIGHT, Case, Work


def _work(passes: str, count: int, stride: int, ratio: int, data: Proposals, device: str) -> Work:
    features, rois = features_at(inputs.PYRAMID[1], stride, device), data.rois(count).to(device)
    angles = 360 * torch.rand(len(rois), 1, generator=seeded()).to(device)
    low, high = rois[:, 1:3], rois[:, 3:]
    rotated = torch.cat([rois[:, :1], (low + high) / 2, high - low, angles], dim=1)

    def at(boxes: Tensor) -> Side:
        return one_side(
            passes, lambda x: roiops.roi_align_rotated(x, boxes, BINS, 1 / stride, ratio), features
        )

    def check(_: Any, upright: Any) -> None:
        interpolated(at(rotated * rotated.new_tensor([1, 1, 1, 1, 1, 0])).result(), upright)

    upright = one_side(passes, lambda x: roiops.roi_align(x, rois, BINS, 1 / stride, ratio, True), features)
    return Work({OURS: at(rotated), UPRIGHT: upright}, [features, rotated], check)


def cases(device: str) -> list[Case]:
    return [
        Case(
            f"roi_align_rotated {passes}",
            f"512 RoIs, stride {stride}, {'ratio 2' if ratio > 0 else 'adaptive'}",
            partial(_work, passes, 512, stride, ratio),
            limits={UPRIGHT: 2} if device == "cpu" else {},
        )
        for passes in ("forward", "backward")
        for stride in (16, 4)
        for ratio in (2, -1)
    ]
