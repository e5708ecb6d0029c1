"""The steps from a batch's scored boxes to those that are kept. None waits for the device."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from roiops._adapters.serving import upload
from roiops._adapters.torchvision.conventions import nms_threshold
from roiops._adapters.torchvision.detection import tensors
from roiops._adapters.torchvision.detection.tensors import Sizes
from roiops._ops.nms.nms import padded_nms

DROPPED = -math.inf  # the score of a candidate that is out
UNUSUAL = "a threshold or a limit is negative or not a plain number, or a limit is 0"


def is_usual(score_threshold: Any, iou_threshold: Any, *counts: Any) -> bool:
    return (
        tensors.are_numbers(score_threshold, iou_threshold)
        and iou_threshold >= 0
        and tensors.are_counts(*counts)
    )


def best_of_each(scores: Sequence[Tensor], most: Sequence[int]) -> tuple[Tensor, Tensor, list[int]]:
    """The best scores of each `[B, N]` level and their places in it, both joined, and how many each gave."""
    each = (level.topk(min(count, level.shape[1])) for level, count in zip(scores, most, strict=True))
    values, places = zip(*each, strict=True)
    return torch.cat(values, dim=1), torch.cat(places, dim=1), [level.shape[1] for level in places]


def decoded(coder: Any, deltas: Tensor, anchors: Tensor) -> Tensor:
    """`[B, N, 4]`, as both arguments are."""
    return coder.decode_single(deltas.flatten(0, 1), anchors.flatten(0, 1)).view(deltas.shape)


def clipped(boxes: Tensor, sizes: Sizes) -> Tensor:
    """`boxes` is `[B, N, 4K]`."""
    if boxes.requires_grad:  # between tensors, `clamp` would halve the gradient of a corner on the edge
        edges = _edges(boxes, sizes)
        return torch.where(boxes > edges, edges, boxes.clamp(min=0))
    return boxes.clamp(min=0).clamp_(max=_edges(boxes, sizes))


def _edges(boxes: Tensor, sizes: Sizes) -> Tensor:
    rows = [[[width, height] * (boxes.shape[2] // 2)] for height, width in sizes]
    return upload(rows, boxes.device, boxes.dtype)


def are_large(boxes: Tensor, least: float) -> Tensor:
    return torch.minimum(boxes[..., 2] - boxes[..., 0], boxes[..., 3] - boxes[..., 1]) >= least


def survivors(
    boxes: Tensor, scores: Tensor, classes: Tensor, iou_threshold: float, most: int, above: float = DROPPED
) -> tuple[Tensor, Tensor]:
    """The places that NMS keeps of `[B, N]` candidates, padded with 0, and each image's count."""
    most, classes = min(int(most), scores.shape[1]), classes.expand_as(scores)
    keep, counts = padded_nms(
        boxes.detach(), scores.detach(), nms_threshold(boxes, iou_threshold), most, classes, above
    )
    return keep.clamp_(min=0), counts


def kept(counts: list[int], *padded: Tensor) -> list[list[Tensor]]:
    """Each of `padded` as a list of its images' rows."""
    runs = [length for count in counts for length in (count, padded[0].shape[1] - count)]
    return [tensors.parts(values.flatten(0, 1), runs)[::2] for values in padded]
