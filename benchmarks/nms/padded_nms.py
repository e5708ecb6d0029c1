"""`padded_nms`, against a score threshold and torchvision's `batched_nms` for each image.

Scores are replaced by their ranks, because torchvision's `batched_nms` shuffles ties.
"""

from functools import partial

import torch
import torchvision
from torch import Tensor

import roiops
from benchmarks.inputs import Proposals, quartered, ranks, seeded
from benchmarks.work import Case, Work, identical, pair, unpadded


def _same_kept(padded: tuple[Tensor, Tensor], kept: list[Tensor]) -> None:
    identical(unpadded(*padded), kept)


def _work(images: int, classes: int, max_output: int, data: Proposals, device: str) -> Work:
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


def cases(_: str) -> list[Case]:
    return [Case("padded_nms", "4×3000 to 100, 20 classes", partial(_work, 4, 20, 100))]
