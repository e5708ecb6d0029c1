"""`match_boxes`, against `box_iou` and the `Matcher` of torchvision's RPN."""

from functools import partial

import roiops
from benchmarks import rpn
from benchmarks.inputs import Proposals
from benchmarks.work import TORCHVISION, Case, Work, pair


def _work(objects: int, data: Proposals, device: str) -> Work:
    anchors, network = rpn.anchors().to(device), rpn.network()
    truth = data.rois_test[:objects, 1:].contiguous().to(device)
    sides = pair(
        lambda: roiops.match_boxes(anchors, truth, rpn.BACKGROUND, rpn.FOREGROUND, keep_best=True),
        lambda: network.proposal_matcher(network.box_similarity(truth, anchors)),
    )
    return Work(sides, [anchors, truth])


def cases(device: str) -> list[Case]:
    targets = {TORCHVISION: 5} if device == "cpu" else {}
    return [Case("match_boxes", "17,100 anchors, 20 objects", partial(_work, 20), targets, headline=True)]
