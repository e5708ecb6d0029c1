"""The cases of NMS, anchors, IoU and box coding.

- NMS must give the same indices in the same order. torchvision has no `max_output`, so its full
  result is cut.
- For `batched_nms` the order within a tie is free, because torchvision shuffles it. Corners are rounded to a
  quarter of a pixel, so that torchvision's shifting of each class is exact.
- Anchors must agree bit for bit, and IoU and box coding within rounding.
"""

from dataclasses import replace
from functools import partial

import torch
import torchvision
from torch import Tensor
from torchvision.models.detection._utils import BoxCoder
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList

import roiops
from benchmarks import engines
from benchmarks.inputs import HEIGHT, MAP, NMS_THRESHOLD, STRIDE, WIDTH, Proposals, quartered, ranks, seeded
from benchmarks.timing import Side
from benchmarks.work import FEWER_BOXES, OURS, Work, identical, pair

_SIZES, _RATIOS = (128, 256, 512), (0.5, 1.0, 2.0)
_WEIGHTS = (10.0, 10.0, 5.0, 5.0)


def nms(max_output: int | None, data: Proposals, device: str) -> Work:
    boxes, scores = data.boxes.to(device), data.scores.to(device)
    sides = pair(
        lambda: roiops.nms(boxes, scores, NMS_THRESHOLD, max_output),
        lambda: torchvision.ops.nms(boxes, scores, NMS_THRESHOLD)[:max_output],
    )
    return Work(sides, [scores, boxes[:max_output]])


def nms_beside_engines(data: Proposals, device: str) -> Work:
    work = nms(None, data, device)
    return replace(work, sides={**work.sides, **engines.nms(data.boxes, data.scores, NMS_THRESHOLD)})


def small_nms(count: int, data: Proposals, device: str) -> Work:
    boxes, scores = data.boxes[:count].to(device), data.scores[:count].to(device)
    ours, theirs = (
        partial(library.nms, boxes, scores, NMS_THRESHOLD) for library in (roiops, torchvision.ops)
    )
    return Work(pair(ours, theirs), [boxes, scores], calls=200)


def tiled_nms(per_tile: int, data: Proposals, device: str) -> Work:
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


def batched_nms(classes: int, data: Proposals, device: str) -> Work:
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


def anchors(_: Proposals, device: str) -> Work:
    rows, columns = MAP[2:]
    features = torch.empty(MAP, device=device)
    size = (rows * STRIDE, columns * STRIDE)  # torchvision works the stride out from the image
    images = ImageList(torch.empty(1, 3, *size, device=device), [size])
    ours = roiops.AnchorGenerator(_SIZES, _RATIOS, STRIDE).to(device)
    theirs = AnchorGenerator((_SIZES,), (_RATIOS,))
    return Work(pair(lambda: ours(features), lambda: theirs(images, [features])[0]), [ours.base])


def box_iou(count: int, data: Proposals, device: str) -> Work:
    first, second = data.rois(count)[:, 1:].contiguous().to(device), data.boxes.to(device)
    sides = pair(lambda: roiops.box_iou(first, second), lambda: torchvision.ops.box_iou(first, second))
    return Work(sides, [first, second], partial(torch.testing.assert_close, rtol=0, atol=1e-6))


def encode(data: Proposals, device: str) -> Work:
    anchors, coder = data.boxes.to(device), BoxCoder(_WEIGHTS)
    boxes = anchors.roll(1, 0)
    sides = pair(
        lambda: roiops.encode_boxes(boxes, anchors, _WEIGHTS), lambda: coder.encode_single(boxes, anchors)
    )
    return Work(sides, [boxes, anchors], partial(torch.testing.assert_close, rtol=1e-5, atol=1e-3))


def decode(data: Proposals, device: str) -> Work:
    anchors, coder = data.boxes.to(device), BoxCoder(_WEIGHTS)
    deltas = torch.randn(anchors.shape, generator=seeded()).to(device)
    sides = pair(
        lambda: roiops.decode_boxes(deltas, anchors, _WEIGHTS), lambda: coder.decode_single(deltas, anchors)
    )
    return Work(sides, [deltas, anchors], partial(torch.testing.assert_close, rtol=1e-5, atol=1e-3))
