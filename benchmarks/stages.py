"""The fixed-shape stages, against the code that does their jobs in torchvision's detectors.

Scores are replaced by their ranks, because torchvision's `topk` and `batched_nms` shuffle ties.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torchvision
from torch import Tensor
from torchvision.models.detection.rpn import RegionProposalNetwork

import roiops
from benchmarks.inputs import (
    HEIGHT,
    MAP,
    NMS_BOXES,
    NMS_THRESHOLD,
    STRIDE,
    WIDTH,
    Proposals,
    quartered,
    ranks,
    seeded,
)
from benchmarks.work import Work, identical, pair

_POST_NMS, _MIN_SIZE, _BACKGROUND, _FOREGROUND = 2000, 1e-3, 0.3, 0.7


def _anchors() -> Tensor:
    return roiops.AnchorGenerator((128, 256, 512), (0.5, 1.0, 2.0), STRIDE)(torch.empty(1, 1, *MAP[2:]))


def _rpn() -> Any:
    before, after = {"training": NMS_BOXES}, {"training": _POST_NMS}
    return RegionProposalNetwork(None, None, _FOREGROUND, _BACKGROUND, 256, 0.5, before, after, NMS_THRESHOLD)


def _unpadded(rows: Tensor, counts: Tensor) -> list[Tensor]:
    return [row[:count] for row, count in zip(rows, counts.tolist(), strict=True)]


def _same_kept(padded: tuple[Tensor, Tensor], kept: list[Tensor]) -> None:
    identical(_unpadded(*padded), kept)


def propose(images: int, data: Proposals, device: str) -> Work:
    """In each image other anchors decode to the proposals, and the remaining anchors score lowest."""
    anchors, rpn = _anchors(), _rpn()
    scores, deltas = torch.empty(images, len(anchors)), torch.zeros(images, len(anchors), 4)
    order = torch.cat([ranks(data.scores), torch.arange(len(data.scores), len(anchors))])
    for image in range(images):
        rows = torch.randperm(len(anchors), generator=seeded(image))
        scores[image, rows] = torch.linspace(4, -4, len(anchors))[order]
        rows = rows[: len(data.boxes)]
        deltas[image, rows] = roiops.encode_boxes(data.boxes, anchors[rows])
    anchors, scores, deltas = anchors.to(device), scores.to(device), deltas.to(device)
    sizes = [(HEIGHT, WIDTH)] * images
    settings = (
        torch.tensor(sizes, dtype=torch.float32, device=device),
        NMS_BOXES,
        _POST_NMS,
        NMS_THRESHOLD,
        _MIN_SIZE,
    )

    def filtered(boxes: Tensor) -> Any:
        return rpn.filter_proposals(boxes.view(images, -1, 4), scores, sizes, [len(anchors)])

    def check(ours: Sequence[Tensor], theirs: Sequence[list[Tensor]]) -> None:
        boxes, logits, counts = ours
        identical(_unpadded(boxes, counts), theirs[0])
        torch.testing.assert_close(_unpadded(logits.sigmoid(), counts), theirs[1])

    sides = pair(
        partial(roiops.propose, anchors, scores, deltas, *settings),
        lambda: filtered(rpn.box_coder.decode(deltas.view(-1, 4), [anchors] * images)),
    )
    # The two decoders round differently, which could tip an IoU over the threshold. So the check shares ours.
    decoded = roiops.decode_boxes(deltas.view(-1, 4), anchors.repeat(images, 1))
    return Work(
        sides, [scores, anchors[:NMS_BOXES], deltas[:, :NMS_BOXES]], check, partial(filtered, decoded)
    )


def match_boxes(objects: int, data: Proposals, device: str) -> Work:
    anchors, truth, rpn = _anchors().to(device), data.rois_test[:objects, 1:].contiguous().to(device), _rpn()
    sides = pair(
        lambda: roiops.match_boxes(anchors, truth, _BACKGROUND, _FOREGROUND, keep_best=True),
        lambda: rpn.proposal_matcher(rpn.box_similarity(truth, anchors)),
    )
    return Work(sides, [anchors, truth])


def padded_nms(images: int, classes: int, max_output: int, data: Proposals, device: str) -> Work:
    """A detector's last step. The proposals are dealt out to the images, and half score high enough."""
    boxes = quartered(data.boxes).view(images, -1, 4).to(device)
    scores = (1 - ranks(data.scores) / len(data.scores)).view(images, -1).to(device)
    idxs = torch.randint(classes, scores.shape, generator=seeded(1)).to(device)

    def each_image(image: int) -> Tensor:
        (rows,) = torch.where(scores[image] > 0.5)
        kept = torchvision.ops.batched_nms(boxes[image][rows], scores[image][rows], idxs[image][rows], 0.5)
        return rows[kept[:max_output]]

    sides = pair(
        lambda: roiops.padded_nms(boxes, scores, 0.5, max_output, idxs, score_threshold=0.5),
        lambda: [each_image(image) for image in range(images)],
    )
    return Work(sides, [boxes, scores, idxs], _same_kept)
