"""Pasting a detector's masks into its image. Both sides must agree within rounding."""

from functools import partial

import torch
from torchvision.models.detection.roi_heads import paste_masks_in_image

import roiops
from benchmarks.inputs import Proposals, detector_boxes, seeded
from benchmarks.work import TORCHVISION, Case, Work, pair

_IMAGE = (480, 640)


def _work(count: int, _: Proposals, device: str) -> Work:
    masks = torch.rand(count, 1, 28, 28, generator=seeded()).to(device)
    boxes = detector_boxes(count, _IMAGE).to(device)
    ours, theirs = (
        partial(paste, masks, boxes, _IMAGE) for paste in (roiops.paste_masks, paste_masks_in_image)
    )
    return Work(pair(ours, theirs), [masks, boxes], partial(torch.testing.assert_close, rtol=0, atol=1e-5))


def cases(_: str) -> list[Case]:
    return [Case("paste_masks", "100 masks into 480×640", partial(_work, 100), {TORCHVISION: 1})]
