"""Pooling from a feature pyramid.

RoIAlign is `MultiScaleRoIAlign`. Max pooling is set against the same loop over levels around torchvision's
`roi_pool`.
"""

from dataclasses import replace
from functools import partial

import torch
import torchvision
from torch import Tensor
from torchvision.ops.poolers import LevelMapper

import roiops
from benchmarks import inputs
from benchmarks.inputs import HEADS, PYRAMID_STRIDES, Head, Proposals, detector_boxes, with_exact_bins
from benchmarks.pooling._shared import (
    BINS,
    SAMPLING_RATIO,
    beside_atomic,
    in_both_layouts,
    interpolated,
    sides_for,
)
from benchmarks.work import TORCHVISION, Case, Work, identical

_NAMES = {"roi_align": "pyramid", "roi_pool": "pyramid roi_pool"}
_SCALES = [1 / stride for stride in PYRAMID_STRIDES]
_levels_of = LevelMapper(2, 5)


def _with_exact_bins_on_their_levels(boxes: Tensor, bins: int) -> Tensor:
    while True:  # a box that shrinks may move to a finer level
        strides = torch.tensor(PYRAMID_STRIDES)[_levels_of([boxes])]
        shrunk = with_exact_bins(boxes, bins, strides[:, None])
        if torch.equal(shrunk, boxes):
            return boxes
        boxes = shrunk


def _roi_pool_by_level(maps: list[Tensor], boxes: list[Tensor], bins: int) -> Tensor:
    rois, levels = torchvision.ops.poolers._convert_to_roi_format(boxes), _levels_of(boxes)
    out = maps[0].new_zeros(len(rois), maps[0].shape[1], bins, bins)
    for level, (features, scale) in enumerate(zip(maps, _SCALES, strict=True)):
        (rows,) = torch.where(levels == level)
        out[rows] = torchvision.ops.roi_pool(features, rois[rows], bins, scale)
    return out


def _work(
    op: str, passes: str, rois: int | Head, layout: torch.memory_format, _: Proposals, device: str
) -> Work:
    """`rois` is a head in training, or a number of evenly spread RoIs."""
    images, channels, height, width = inputs.PYRAMID
    generator = torch.Generator(device).manual_seed(0)
    maps = {
        str(stride): torch.randn(
            images, channels, height // stride, width // stride, generator=generator, device=device
        ).contiguous(memory_format=layout)
        for stride in PYRAMID_STRIDES
    }
    bins, draw = (
        (BINS, partial(detector_boxes, rois // images)) if isinstance(rois, int) else (rois.bins, rois.boxes)
    )
    boxes = [draw((height, width), seed) for seed in range(images)]
    levels, aligns = list(maps.values()), op == "roi_align"
    boxes = [(each if aligns else _with_exact_bins_on_their_levels(each, bins)).to(device) for each in boxes]
    if aligns:
        ours, theirs = (
            partial(
                library.MultiScaleRoIAlign(list(maps), bins, SAMPLING_RATIO),
                maps,
                boxes,
                [(height, width)] * images,
            )
            for library in (roiops, torchvision.ops)
        )
    else:
        ours = partial(roiops.pyramid_roi_pool, levels, boxes, bins, _SCALES)
        theirs = partial(_roi_pool_by_level, levels, boxes, bins)
    sides, reads = sides_for(passes, ours, theirs, levels, sum(map(len, boxes)), bins)
    return Work(sides, [*reads, *boxes], interpolated if aligns else identical)


def _rows(op: str, passes: str, target: float) -> list[Case]:
    return in_both_layouts(f"{_NAMES[op]} {passes}", 1024, partial(_work, op, passes, 1024), target)


def _crowded(op: str, passes: str, target: float | None = None) -> list[Case]:
    return [
        Case(
            f"{_NAMES[op]} {passes}, {name}",
            f"{inputs.PYRAMID[0] * (head.positives + head.negatives)} RoIs, {head.bins}×{head.bins}",
            partial(_work, op, passes, head, torch.contiguous_format),
            {TORCHVISION: target} if target else {},
        )
        for name, head in HEADS.items()
    ]


def _on_cuda(op: str) -> list[Case]:
    def rows(passes: str) -> list[Case]:
        contiguous, channels_last = _rows(op, passes, 3)
        return [contiguous, replace(channels_last, targets={TORCHVISION: 1})]

    small = partial(_work, op, "forward+backward", 2, torch.contiguous_format)
    return [
        *rows("forward"),
        *rows("forward+backward"),
        *beside_atomic(rows("deterministic backward")),
        *_crowded(op, "backward", 4 if op == "roi_align" else None),
        Case(f"{op} forward+backward, small", "2 RoIs on the pyramid", small, {TORCHVISION: 1}),
    ]


def cases(device: str) -> list[Case]:
    if device == "cpu":
        return [*_rows("roi_align", "forward+backward", 20), *_crowded("roi_align", "forward+backward")]
    return [case for op in _NAMES for case in _on_cuda(op)]
