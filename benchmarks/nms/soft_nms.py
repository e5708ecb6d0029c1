"""Soft-NMS beside OpenCV's, which takes boxes in whole pixels.

Both must take the same boxes with scores equal within rounding. OpenCV works an IoU out in another way, so
the threshold is one that no ratio of small whole numbers comes near.
"""

from functools import partial
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

import roiops
from benchmarks.inputs import Proposals, seeded
from benchmarks.timing import Side
from benchmarks.work import OPENCV, OURS, Case, Work

_OBJECTS, _FIELD, _THRESHOLD, _SIGMA, _LEAST_SCORE = 200, 1024, 0.30001, 0.5, 0.001


def opencv_version() -> str | None:
    return import_module("cv2").__version__ if find_spec("cv2") else None


def _clustered(count: int) -> Tensor:
    generator = seeded()
    centres, sides = torch.rand(2, _OBJECTS, 2, generator=generator)[:, torch.arange(count) % _OBJECTS]
    shifts, growth = 0.1 * torch.randn(2, count, 2, generator=generator)
    sides = 20 + 80 * sides
    centres, reach = centres * _FIELD + shifts * sides, sides * growth.exp() / 2
    return torch.cat([centres - reach, centres + reach], dim=1).round()


def _opencv(boxes: Tensor, scores: Tensor, method: str) -> Side:
    cv2 = import_module("cv2")
    rectangles = torch.cat([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], dim=1).int().numpy()
    kind = getattr(cv2.dnn, f"SoftNMSMethod_SOFTNMS_{method.upper()}")

    def call() -> tuple[Tensor, Tensor]:
        new, keep = cv2.dnn.softNMSBoxes(
            rectangles, scores.numpy(), _LEAST_SCORE, _THRESHOLD, 0, _SIGMA, kind
        )
        return torch.as_tensor(keep).long(), torch.as_tensor(new)

    return Side(call)


def _work(method: str, count: int, _: Proposals, device: str) -> Work:
    boxes, scores = _clustered(count), torch.rand(count, generator=seeded(1))
    inputs = boxes.to(device), scores.to(device)
    sides = {OURS: Side(partial(roiops.soft_nms, *inputs, _THRESHOLD, method, _SIGMA, _LEAST_SCORE))}
    if opencv_version():
        sides[OPENCV] = _opencv(boxes, scores, method)

    def check(*results: tuple[Tensor, Tensor]) -> None:
        ours, theirs = (torch.zeros(count).index_put_((keep.cpu(),), new.cpu()) for keep, new in results)
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=0)

    return Work(sides, inputs, check)


def cases(device: str) -> list[Case]:
    """OpenCV runs on the CPU either way."""
    targets = {OPENCV: 15.0} if device == "cpu" else {}
    return [
        Case(f"soft_nms, {method}", "10,000 boxes", partial(_work, method, 10_000), targets)
        for method in ("linear", "gaussian")
    ]
