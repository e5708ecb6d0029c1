"""Anchors, which must agree with torchvision's bit for bit."""

import torch
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList

import roiops
from benchmarks.inputs import MAP, STRIDE, Proposals
from benchmarks.work import Case, Work, pair

_SIZES, _RATIOS = (128, 256, 512), (0.5, 1.0, 2.0)


def _work(_: Proposals, device: str) -> Work:
    rows, columns = MAP[2:]
    features = torch.empty(MAP, device=device)
    size = (rows * STRIDE, columns * STRIDE)  # torchvision works the stride out from the image
    images = ImageList(torch.empty(1, 3, *size, device=device), [size])
    ours = roiops.AnchorGenerator(_SIZES, _RATIOS, STRIDE).to(device)
    theirs = AnchorGenerator((_SIZES,), (_RATIOS,))
    return Work(pair(lambda: ours(features), lambda: theirs(images, [features])[0]), [ours.base])


def cases(_: str) -> list[Case]:
    return [Case("anchors", "38×50×9", _work)]
