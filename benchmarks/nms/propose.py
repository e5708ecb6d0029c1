"""`propose`, against the decoding and filtering of torchvision's RPN.

Scores are replaced by their ranks, because torchvision's `topk` and `batched_nms` shuffle ties.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import roiops
from benchmarks import inputs, rpn
from benchmarks.inputs import HEIGHT, NMS_THRESHOLD, WIDTH, Proposals, ranks, seeded
from benchmarks.work import TORCHVISION, Case, Work, identical, pair, unpadded


def _work(images: int, data: Proposals, device: str) -> Work:
    """In each image other anchors decode to the proposals, and the remaining anchors score lowest."""
    anchors, network = rpn.anchors(), rpn.network()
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
        inputs.NMS_BOXES,
        rpn.POST_NMS,
        NMS_THRESHOLD,
        rpn.MIN_SIZE,
    )

    def filtered(boxes: Tensor) -> Any:
        return network.filter_proposals(boxes.view(images, -1, 4), scores, sizes, [len(anchors)])

    def check(ours: Sequence[Tensor], theirs: Sequence[list[Tensor]]) -> None:
        boxes, logits, counts = ours
        identical(unpadded(boxes, counts), theirs[0])
        torch.testing.assert_close(unpadded(logits.sigmoid(), counts), theirs[1])

    sides = pair(
        partial(roiops.propose, anchors, scores, deltas, *settings),
        lambda: filtered(network.box_coder.decode(deltas.view(-1, 4), [anchors] * images)),
    )
    # The two decoders round differently, which could tip an IoU over the threshold. So the check shares ours.
    decoded = roiops.decode_boxes(deltas.view(-1, 4), anchors.repeat(images, 1))
    return Work(
        sides,
        [scores, anchors[: inputs.NMS_BOXES], deltas[:, : inputs.NMS_BOXES]],
        check,
        partial(filtered, decoded),
    )


def cases(device: str) -> list[Case]:
    images, size = (1, "1 image") if device == "cpu" else (8, "8 images")
    return [
        Case("propose", f"{size}, 12,000 to 2000", partial(_work, images), {TORCHVISION: 10}, headline=True)
    ]
