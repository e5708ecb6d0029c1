"""Each public op and module, with each form of arguments that it takes."""

import torch

import roiops
from tests.ops.helpers import normal, random_boxes, random_rois

FEATURES, ROIS = normal(2, 3, 6, 7), random_rois(4, (2, 3, 6, 7))
BOXES, SCORES = random_boxes(9, field=20), normal(9)
LEVELS, SCALES = [FEATURES, normal(2, 3, 3, 4, seed=1)], [0.25, 0.125]
RPN = (BOXES, normal(2, 9), normal(2, 9, 4) / 4, torch.tensor([[30, 40], [50, 20]]))
CALLS = {
    "roi_pool": (roiops.roi_pool, [(FEATURES, ROIS, 2), (FEATURES, [BOXES, BOXES], (2, 3), 0.25)]),
    "RoIPool": (roiops.RoIPool((2, 3), 1), [(FEATURES, ROIS), (FEATURES, [BOXES])]),
    "roi_align": (roiops.roi_align, [(FEATURES, ROIS, 2), (FEATURES, [BOXES, BOXES], [2, 3], 0.25, 2, True)]),
    "RoIAlign": (roiops.RoIAlign(2, 1, -1), [(FEATURES, ROIS), (FEATURES, [BOXES])]),
    "pyramid_roi_pool": (
        roiops.pyramid_roi_pool,
        [(LEVELS, ROIS, 2, SCALES), (LEVELS, [BOXES], (2, 3), SCALES, 20.0, 3)],
    ),
    "pyramid_roi_align": (
        roiops.pyramid_roi_align,
        [(LEVELS, ROIS, 2, SCALES), (LEVELS, [BOXES], (2, 3), SCALES, 2, True, 20.0, 3)],
    ),
    "MultiScaleRoIAlign": (
        roiops.MultiScaleRoIAlign(["a", "b"], 2, 2, canonical_scale=40),
        [(dict(zip("ab", LEVELS, strict=True)), [BOXES, BOXES], [(24, 28), (20, 27)])],
    ),
    "nms": (roiops.nms, [(BOXES, SCORES, 0.3), (BOXES, SCORES, 0.3, 2)]),
    "batched_nms": (roiops.batched_nms, [(BOXES, SCORES, torch.arange(9) % 2, 0.3)]),
    "padded_nms": (
        roiops.padded_nms,
        [(BOXES[None], SCORES[None], 0.3, 12), (BOXES[None], SCORES[None], 0.3, 4, SCORES[None].sign(), 0.1)],
    ),
    "propose": (roiops.propose, [(*RPN, 6, 4), (*RPN, 3, 8, 0.3, 5.0, [5, 4])]),
    "match_boxes": (roiops.match_boxes, [(BOXES, BOXES[:2], 0.1, 0.5), (BOXES, BOXES + 3, 0.3, 0.9, True)]),
    "grid_anchors": (roiops.grid_anchors, [(BOXES, 2, 16), (BOXES, (2, 3), (8.0, 4.0), 0.5)]),
    "AnchorGenerator": (roiops.AnchorGenerator([32], [1, 2], 16), [(FEATURES,), ([FEATURES],)]),
    "box_iou": (roiops.box_iou, [(BOXES, BOXES)]),
    "encode_boxes": (roiops.encode_boxes, [(BOXES, BOXES.flip(0))]),
    "decode_boxes": (roiops.decode_boxes, [(normal(9, 4), BOXES, (10.0, 10.0, 5.0, 5.0))]),
}
