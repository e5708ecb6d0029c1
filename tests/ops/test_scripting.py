"""Every public op and module compiles under TorchScript, as torchvision's do."""

import pytest
import torch

import roiops
from tests.ops.helpers import assert_same, moved, natively, normal, random_boxes, random_rois

FEATURES, ROIS = normal(2, 3, 6, 7), random_rois(4, (2, 3, 6, 7))
BOXES, SCORES = random_boxes(9, field=20), normal(9)
CALLS = {
    "roi_pool": (roiops.roi_pool, [(FEATURES, ROIS, 2), (FEATURES, [BOXES, BOXES], (2, 3), 0.25)]),
    "RoIPool": (roiops.RoIPool((2, 3), 1), [(FEATURES, ROIS), (FEATURES, [BOXES])]),
    "nms": (roiops.nms, [(BOXES, SCORES, 0.3), (BOXES, SCORES, 0.3, 2)]),
    "batched_nms": (roiops.batched_nms, [(BOXES, SCORES, torch.arange(9) % 2, 0.3)]),
    "grid_anchors": (roiops.grid_anchors, [(BOXES, 2, 16), (BOXES, (2, 3), (8.0, 4.0), 0.5)]),
    "AnchorGenerator": (roiops.AnchorGenerator([32], [1, 2], 16), [(FEATURES,), ([FEATURES],)]),
    "box_iou": (roiops.box_iou, [(BOXES, BOXES)]),
    "encode_boxes": (roiops.encode_boxes, [(BOXES, BOXES.flip(0))]),
    "decode_boxes": (roiops.decode_boxes, [(normal(9, 4), BOXES, (10.0, 10.0, 5.0, 5.0))]),
}


@natively
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("name", CALLS)
def test_scripted_equals_eager(each_device, name):
    eager, calls = CALLS[name]
    scripted = torch.jit.script(eager)
    for arguments in moved(calls, each_device):
        assert_same(scripted(*arguments), eager(*arguments))
