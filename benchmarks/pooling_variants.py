"""The cases of rotated and position-sensitive pooling, with their targets on one CPU thread.

Rotated RoIAlign has no close peer that installs from a wheel. It is set against our upright op on the same
boxes at angle 0, with which it must agree once its own angles are 0.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torchvision
from torch import Tensor

import roiops
from benchmarks import pooling
from benchmarks.inputs import HEIGHT, STRIDE, WIDTH, Proposals, seeded
from benchmarks.timing import Side
from benchmarks.work import OURS, TORCHVISION, UPRIGHT, Case, Work

_BINS = 7
_close = partial(torch.testing.assert_close, rtol=1e-4, atol=2e-3)


def _side(passes: str, pool: Callable[[Tensor], Tensor], features: Tensor) -> Side:
    if passes == "forward":
        return Side(partial(pool, features))
    features = features.detach().requires_grad_()
    out = pool(features)
    grad = torch.randn(out.shape, generator=seeded()).to(out.device)
    return Side(partial(torch.autograd.grad, out, features, grad, retain_graph=True))


def _features(channels: int, stride: int, device: str) -> Tensor:
    return torch.randn(1, channels, -(-HEIGHT // stride), WIDTH // stride, generator=seeded()).to(device)


def rotated(passes: str, count: int, stride: int, ratio: int, data: Proposals, device: str) -> Work:
    features, rois = _features(pooling.PYRAMID[1], stride, device), data.rois(count).to(device)
    angles = 360 * torch.rand(len(rois), 1, generator=seeded()).to(device)
    low, high = rois[:, 1:3], rois[:, 3:]
    turned = torch.cat([rois[:, :1], (low + high) / 2, high - low, angles], dim=1)

    def at(boxes: Tensor) -> Side:
        return _side(passes, lambda x: roiops.roi_align_rotated(x, boxes, _BINS, 1 / stride, ratio), features)

    def check(_: Any, upright: Any) -> None:
        _close(at(turned * turned.new_tensor([1, 1, 1, 1, 1, 0])).result(), upright)

    upright = _side(passes, lambda x: roiops.roi_align(x, rois, _BINS, 1 / stride, ratio, True), features)
    return Work({OURS: at(turned), UPRIGHT: upright}, [features, turned], check)


def position_sensitive(op: str, passes: str, channels: int, count: int, data: Proposals, device: str) -> Work:
    features, rois = _features(channels * _BINS**2, STRIDE, device), data.rois(count).clone()
    # At the last row and column, torchvision's gradient of ps_roi_pool is not that of its output.
    rois[:, 1:].clamp_(max=STRIDE * (torch.tensor(features.shape[:1:-1] * 2) - 3))
    rois = rois.to(device)

    def side(pool: Callable[..., Tensor]) -> Side:
        return _side(
            passes, lambda x: pool(x, rois, _BINS, 1 / STRIDE, *[2] * (op == "ps_roi_align")), features
        )

    sides = {OURS: side(getattr(roiops, op)), TORCHVISION: side(getattr(torchvision.ops, op))}
    return Work(sides, [features, rois], _close)


def cases(device: str) -> list[Case]:
    cpu, both = device == "cpu", ("forward", "backward")
    return [
        *(
            Case(
                f"roi_align_rotated {passes}",
                f"512 RoIs, stride {stride}, {'ratio 2' if ratio > 0 else 'adaptive'}",
                partial(rotated, passes, 512, stride, ratio),
                limits={UPRIGHT: 2} if cpu else {},
            )
            for passes in both
            for stride in (16, 4)
            for ratio in (2, -1)
        ),
        *(
            Case(
                f"{op} {passes}",
                f"{count} RoIs, {channels}×7×7 channels",
                partial(position_sensitive, op, passes, channels, count),
                {TORCHVISION: 3 if cpu else 1},
            )
            for op in ("ps_roi_align", "ps_roi_pool")
            for passes in both
            for channels, count in ((21, 300), (8, 128), (10, 1000))
        ),
    ]
