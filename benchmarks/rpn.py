"""The anchors and the torchvision RPN that the cases of `propose` and `match_boxes` share."""

from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection.rpn import RegionProposalNetwork

import roiops
from benchmarks import inputs
from benchmarks.inputs import MAP, NMS_THRESHOLD, STRIDE

POST_NMS, MIN_SIZE, BACKGROUND, FOREGROUND = 2000, 1e-3, 0.3, 0.7


def anchors() -> Tensor:
    return roiops.AnchorGenerator((128, 256, 512), (0.5, 1.0, 2.0), STRIDE)(torch.empty(1, 1, *MAP[2:]))


def network() -> Any:
    before, after = {"training": inputs.NMS_BOXES}, {"training": POST_NMS}
    return RegionProposalNetwork(None, None, FOREGROUND, BACKGROUND, 256, 0.5, before, after, NMS_THRESHOLD)
