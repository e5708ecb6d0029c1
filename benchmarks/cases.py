"""What is timed, and what it means for two sides to agree. A new op is a builder and a row in `cases`.

Every side is called through its public Python function, so argument checks and allocation count.

- Max pooling must agree bit for bit. The incoming gradient holds small whole numbers, which sum exactly in
  any order. RoIAlign, at sampling ratio 2, must agree within rounding. The pyramid is `MultiScaleRoIAlign`.
- torchvision has no deterministic backward kernel, so ours is set against its atomic one.
- NMS must give the same indices in the same order. torchvision has no `max_output`, so its full
  result is cut.
- For `batched_nms` the order within a tie is free, because torchvision shuffles it. Corners are rounded to a
  quarter of a pixel, so that torchvision's shifting of each class on CUDA is exact.
- Anchors must agree bit for bit, and IoU and box coding within rounding.

A case's compulsory bytes are its inputs read once and its results written once. No argmax or scratch counts.
With `max_output`, only that many boxes count as read. A pyramid counts in full, though RoIs cover only part.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torchvision
from torch import Tensor
from torchvision.models.detection._utils import BoxCoder
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList

import roiops
from benchmarks.inputs import (
    MAP,
    NMS_THRESHOLD,
    PYRAMID,
    PYRAMID_STRIDES,
    STRIDE,
    Proposals,
    detector_boxes,
    seeded,
)
from benchmarks.timing import Side

OURS, TORCHVISION = "roiops", "torchvision"
_BINS, _SAMPLING_RATIO = 7, 2
_SIZES, _RATIOS = (128, 256, 512), (0.5, 1.0, 2.0)
_WEIGHTS = (10.0, 10.0, 5.0, 5.0)

_identical = partial(torch.testing.assert_close, rtol=0, atol=0)
_interpolated = partial(torch.testing.assert_close, rtol=1e-4, atol=2e-3)


@dataclass(frozen=True)
class Work:
    """A case with its input in place."""

    sides: Mapping[str, Side]  # ours, and each peer that has the op
    reads: Sequence[Tensor]
    check: Callable[[Any, Any], None] = _identical  # raises AssertionError unless ours and a peer's agree


@dataclass(frozen=True)
class Case:
    name: str
    size: str
    build: Callable[[Proposals, str], Work]  # given the device
    targets: Mapping[str, float] = field(default_factory=dict)  # times faster than each peer


def _pair(ours: Callable[[], Any], theirs: Callable[[], Any]) -> dict[str, Side]:
    return {OURS: Side(ours), TORCHVISION: Side(theirs)}


@contextmanager
def _deterministic() -> Iterator[None]:
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


def _passes(
    passes: str, ours: Callable[[], Tensor], theirs: Callable[[], Tensor], maps: list[Tensor], count: int
) -> tuple[dict[str, Side], list[Tensor]]:
    """The sides that run `passes` of a pooling of `count` RoIs, and what they read besides the RoIs."""
    if passes == "forward":
        return _pair(ours, theirs), maps
    for level in maps:
        level.requires_grad_()
    device, shape = maps[0].device, (count, maps[0].shape[1], _BINS, _BINS)
    generator = torch.Generator(device).manual_seed(0)
    grad = torch.randint(1, 9, shape, generator=generator, device=device, dtype=maps[0].dtype)

    def both(forward: Callable[[], Tensor]) -> tuple[Tensor, ...]:
        out = forward()
        return out.detach(), *torch.autograd.grad(out, maps, grad)

    def backward(out: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(out, maps, grad, retain_graph=True)

    if passes == "forward+backward":
        return _pair(partial(both, ours), partial(both, theirs)), [*maps, grad]
    sides = {
        OURS: Side(partial(backward, ours()), _deterministic),
        TORCHVISION: Side(partial(backward, theirs())),
    }
    return sides, [grad]


def _pooling(
    op: str, passes: str, count: int, layout: torch.memory_format, data: Proposals, device: str
) -> Work:
    features = torch.randn(MAP, generator=seeded()).to(device, memory_format=layout)
    rois, aligns = data.rois(count).to(device), op == "roi_align"
    ours, theirs = (
        partial(getattr(library, op), features, rois, _BINS, 1 / STRIDE, *[_SAMPLING_RATIO] * aligns)
        for library in (roiops, torchvision.ops)
    )
    sides, reads = _passes(passes, ours, theirs, [features], len(rois))
    return Work(sides, [*reads, rois], _interpolated if aligns else _identical)


def _pyramid(passes: str, count: int, layout: torch.memory_format, _: Proposals, device: str) -> Work:
    images, channels, height, width = PYRAMID
    generator = torch.Generator(device).manual_seed(0)
    maps = {
        str(stride): torch.randn(
            images, channels, height // stride, width // stride, generator=generator, device=device
        ).contiguous(memory_format=layout)
        for stride in PYRAMID_STRIDES
    }
    boxes = [detector_boxes(count // images, (height, width), seed).to(device) for seed in range(images)]
    ours, theirs = (
        partial(
            library.MultiScaleRoIAlign(list(maps), _BINS, _SAMPLING_RATIO),
            maps,
            boxes,
            [(height, width)] * images,
        )
        for library in (roiops, torchvision.ops)
    )
    sides, reads = _passes(passes, ours, theirs, list(maps.values()), count)
    return Work(sides, [*reads, *boxes], _interpolated)


def _nms(max_output: int | None, data: Proposals, device: str) -> Work:
    boxes, scores = data.boxes.to(device), data.scores.to(device)
    sides = _pair(
        lambda: roiops.nms(boxes, scores, NMS_THRESHOLD, max_output),
        lambda: torchvision.ops.nms(boxes, scores, NMS_THRESHOLD)[:max_output],
    )
    return Work(sides, [scores, boxes[:max_output]])


def _batched_nms(classes: int, data: Proposals, device: str) -> Work:
    boxes, scores = ((data.boxes * 4).round() / 4).to(device), data.scores.to(device)
    idxs = torch.randint(classes, scores.shape, generator=seeded(1)).to(device)

    def check(ours: Tensor, theirs: Tensor) -> None:
        _identical(ours.sort().values, theirs.sort().values)
        _identical(scores[ours], scores[theirs])

    sides = _pair(
        lambda: roiops.batched_nms(boxes, scores, idxs, 0.5),
        lambda: torchvision.ops.batched_nms(boxes, scores, idxs, 0.5),
    )
    return Work(sides, [boxes, scores, idxs], check)


def _anchors(_: Proposals, device: str) -> Work:
    rows, columns = MAP[2:]
    features = torch.empty(MAP, device=device)
    size = (rows * STRIDE, columns * STRIDE)  # torchvision works the stride out from the image
    images = ImageList(torch.empty(1, 3, *size, device=device), [size])
    ours = roiops.AnchorGenerator(_SIZES, _RATIOS, STRIDE).to(device)
    theirs = AnchorGenerator((_SIZES,), (_RATIOS,))
    return Work(_pair(lambda: ours(features), lambda: theirs(images, [features])[0]), [ours.base])


def _box_iou(count: int, data: Proposals, device: str) -> Work:
    first, second = data.rois(count)[:, 1:].contiguous().to(device), data.boxes.to(device)
    sides = _pair(lambda: roiops.box_iou(first, second), lambda: torchvision.ops.box_iou(first, second))
    return Work(sides, [first, second], partial(torch.testing.assert_close, rtol=0, atol=1e-6))


def _encode(data: Proposals, device: str) -> Work:
    anchors, coder = data.boxes.to(device), BoxCoder(_WEIGHTS)
    boxes = anchors.roll(1, 0)
    sides = _pair(
        lambda: roiops.encode_boxes(boxes, anchors, _WEIGHTS), lambda: coder.encode_single(boxes, anchors)
    )
    return Work(sides, [boxes, anchors], partial(torch.testing.assert_close, rtol=1e-5, atol=1e-3))


def _decode(data: Proposals, device: str) -> Work:
    anchors, coder = data.boxes.to(device), BoxCoder(_WEIGHTS)
    deltas = torch.randn(anchors.shape, generator=seeded()).to(device)
    sides = _pair(
        lambda: roiops.decode_boxes(deltas, anchors, _WEIGHTS), lambda: coder.decode_single(deltas, anchors)
    )
    return Work(sides, [deltas, anchors], partial(torch.testing.assert_close, rtol=1e-5, atol=1e-3))


def _pooling_cases(op: str, passes: str, count: int, target: float | None = None) -> list[Case]:
    build = partial(_pyramid, passes, count) if op == "pyramid" else partial(_pooling, op, passes, count)
    size = f"{count} RoIs"
    targets = {TORCHVISION: target} if target else {}
    return [
        Case(f"{op} {passes}", size, partial(build, torch.contiguous_format), targets),
        Case(f"{op} {passes} channels_last", size, partial(build, torch.channels_last)),
    ]


def cases(device: str) -> list[Case]:
    """The targets are for the real proposals, on one CPU thread or on an H100."""
    cpu = device == "cpu"
    return [
        *_pooling_cases("roi_pool", "forward", *((300, 12) if cpu else (2000, 2))),
        *_pooling_cases("roi_pool", "forward+backward", *((128, 7) if cpu else (2000, 1.5))),
        *([] if cpu else _pooling_cases("roi_pool", "deterministic backward", 2000)),
        *_pooling_cases("roi_align", "forward", *((300, 12) if cpu else (2000, 2))),
        *_pooling_cases("roi_align", "forward+backward", *((128, 15) if cpu else (2000, 2))),
        *([] if cpu else _pooling_cases("roi_align", "deterministic backward", 2000)),
        *_pooling_cases("pyramid", "forward+backward", 1024, 8 if cpu else 2),
        *([] if cpu else _pooling_cases("pyramid", "deterministic backward", 1024)),
        Case("nms", "12,000 boxes", partial(_nms, None), {TORCHVISION: 30 if cpu else 3}),
        Case("nms max_output", "12,000 boxes to 300", partial(_nms, 300)),
        Case("batched_nms", "12,000 boxes, 20 classes", partial(_batched_nms, 20)),
        Case("anchors", "38×50×9", _anchors),
        Case("box_iou", "128×12,000", partial(_box_iou, 128)),
        Case("encode_boxes", "12,000 boxes", _encode),
        Case("decode_boxes", "12,000 boxes", _decode),
    ]
