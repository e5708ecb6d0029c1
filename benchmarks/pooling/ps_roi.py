"""Position-sensitive pooling. Both sides must agree within rounding."""

from collections.abc import Callable
from functools import partial

import torch
import torchvision
from torch import Tensor

import roiops
from benchmarks.inputs import STRIDE, Proposals
from benchmarks.pooling._shared import BINS, features_at, interpolated, one_side
from benchmarks.timing import Side
from benchmarks.work import OURS, TORCHVISION, Case, Work


def _work(op: str, passes: str, channels: int, count: int, data: Proposals, device: str) -> Work:
    features, rois = features_at(channels * BINS**2, STRIDE, device), data.rois(count).clone()
    # At the last row and column, torchvision's gradient of ps_roi_pool is not that of its output.
    rois[:, 1:].clamp_(max=STRIDE * (torch.tensor(features.shape[:1:-1] * 2) - 3))
    rois = rois.to(device)

    def side(pool: Callable[..., Tensor]) -> Side:
        return one_side(
            passes, lambda x: pool(x, rois, BINS, 1 / STRIDE, *[2] * (op == "ps_roi_align")), features
        )

    sides = {OURS: side(getattr(roiops, op)), TORCHVISION: side(getattr(torchvision.ops, op))}
    return Work(sides, [features, rois], interpolated)


def cases(device: str) -> list[Case]:
    return [
        Case(
            f"{op} {passes}",
            f"{count} RoIs, {channels}×7×7 channels",
            partial(_work, op, passes, channels, count),
            {TORCHVISION: 3 if device == "cpu" else 1},
        )
        for op in ("ps_roi_align", "ps_roi_pool")
        for passes in ("forward", "backward")
        for channels, count in ((21, 300), (8, 128), (10, 1000))
    ]
