"""Box coding, against torchvision's `BoxCoder`. Both sides must agree within rounding."""

from functools import partial

import torch
from torchvision.models.detection._utils import BoxCoder

import roiops
from benchmarks.inputs import Proposals, seeded
from benchmarks.work import Case, Work, pair

_WEIGHTS = (10.0, 10.0, 5.0, 5.0)


def _encode(data: Proposals, device: str) -> Work:
    anchors, coder = data.boxes.to(device), BoxCoder(_WEIGHTS)
    boxes = anchors.roll(1, 0)
    sides = pair(
        lambda: roiops.encode_boxes(boxes, anchors, _WEIGHTS), lambda: coder.encode_single(boxes, anchors)
    )
    return Work(sides, [boxes, anchors], partial(torch.testing.assert_close, rtol=1e-5, atol=1e-3))


def _decode(data: Proposals, device: str) -> Work:
    anchors, coder = data.boxes.to(device), BoxCoder(_WEIGHTS)
    deltas = torch.randn(anchors.shape, generator=seeded()).to(device)
    sides = pair(
        lambda: roiops.decode_boxes(deltas, anchors, _WEIGHTS), lambda: coder.decode_single(deltas, anchors)
    )
    return Work(sides, [deltas, anchors], partial(torch.testing.assert_close, rtol=1e-5, atol=1e-3))


def cases(_: str) -> list[Case]:
    return [Case("encode_boxes", "12,000 boxes", _encode), Case("decode_boxes", "12,000 boxes", _decode)]
