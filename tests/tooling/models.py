"""Modules that call many ops at once, since a tool's cost is mostly per graph.

The pickles in `stored/` name these classes, so what they return may only grow at its end.
"""

import torch
from torch import Tensor, nn
from torch.export import Dim

import roiops
from tests.ops.helpers import normal, random_boxes, random_rois


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(2.0))  # so that features need a gradient, as in a real model
        self.pool = roiops.RoIPool((2, 4), 0.25)
        self.align = roiops.RoIAlign(3, 0.25, 2, aligned=True)
        self.multi = roiops.MultiScaleRoIAlign(["fine", "coarse"], 2, 2, canonical_scale=48)
        self.anchors = roiops.AnchorGenerator([16, 32], [0.5, 1], 4)
        self.level_anchors = roiops.AnchorGenerator([[16], [32]], [0.5, 1, 2], [4, 8], offset=0.5)
        self.register_buffer("image_sizes", torch.tensor([[50, 40]]))

    def forward(
        self,
        fine: Tensor,
        coarse: Tensor,
        rois: Tensor,
        boxes: Tensor,
        others: Tensor,
        scores: Tensor,
        classes: Tensor,
        deltas: Tensor,
    ):
        fine, coarse = fine * self.gain, coarse * self.gain
        levels, scales = [fine, coarse], [0.25, 0.125]
        keep = roiops.nms(boxes, scores, 0.3)
        # Two lengths that are equal, though no tool can know it.
        good_boxes, good_scores = boxes[scores > 0], scores[scores * 2 > 0]
        shapes = [(fine.shape[2] * 4, fine.shape[3] * 4)]
        twice = (boxes.repeat(2, 1), scores.repeat(1, 2), deltas.reshape(1, -1, 4), self.image_sizes)
        return (
            keep,
            roiops.nms(good_boxes, good_scores, 0.5, 4),
            roiops.batched_nms(boxes, scores, classes, 0.1),
            roiops.batched_nms(boxes, scores, classes, 0.1, 5),
            roiops.padded_nms(boxes[None], scores[None], 0.1, 12, classes[None], 0.0),
            roiops.propose(*twice, 15, 20, 0.5, 2.0, [boxes.shape[0], boxes.shape[0]]),
            roiops.match_boxes(boxes, others, 0.2, 0.4, True),
            roiops.roi_pool(fine, [boxes[keep], others], 2, 0.25),
            roiops.roi_align(fine, [others, boxes[keep]], (2, 3), 0.25),
            self.pool(fine, rois),
            self.align(fine, rois),
            roiops.pyramid_roi_pool(levels, rois, 2, scales, 48.0),
            roiops.pyramid_roi_align(levels, [boxes[keep]], 2, scales, -1, True, 48.0),
            self.multi({"fine": fine, "coarse": coarse}, [boxes, others], shapes),
            self.anchors(fine),
            self.level_anchors(levels),
            roiops.grid_anchors(others, (fine.shape[2], 3), (8.0, 4.0), 0.5),
            roiops.box_iou(boxes, others),
            roiops.encode_boxes(boxes, boxes.flip(0), (10.0, 10.0, 5.0, 5.0)),
            roiops.decode_boxes(deltas[keep], boxes[keep], (10.0, 10.0, 5.0, 5.0)),
        )


class WithVariants(nn.Module):
    """`Everything`, and the ops and modules that it leaves out, some of which have no ONNX form."""

    def __init__(self):
        super().__init__()
        self.common = Everything()
        self.rotated = roiops.RoIAlignRotated(2, 0.25, 2)
        self.ps_align = roiops.PSRoIAlign((1, 3), 0.25, 2)
        self.ps_pool = roiops.PSRoIPool((3, 1), 0.25)

    def forward(
        self,
        fine: Tensor,
        coarse: Tensor,
        rois: Tensor,
        boxes: Tensor,
        others: Tensor,
        scores: Tensor,
        classes: Tensor,
        deltas: Tensor,
    ):
        rotated = torch.cat([boxes[:, :2], boxes[:, 2:] - boxes[:, :2], deltas[:, :1] * 90], dim=1)
        rotated_rois = torch.cat([classes[:, None] % 2, rotated], dim=1)
        return (
            self.common(fine, coarse, rois, boxes, others, scores, classes, deltas),
            self.rotated(fine, rotated_rois[:4]),
            self.ps_align(fine, rois),
            self.ps_pool(fine, rois),
            roiops.pyramid_roi_align_rotated([fine, coarse], rotated_rois[:6], 2, [0.25, 0.125], 2, 24.0),
            roiops.paste_masks(fine[:2, :1, :5, :5], boxes[:2] / 4, (9, 11)),
            roiops.nms_rotated(rotated, scores, 0.2),
            roiops.batched_nms_rotated(rotated, scores, classes, 0.1, 9),
            roiops.soft_nms(boxes, scores, 0.2, "gaussian", 0.5, 0.05, classes),
            roiops.select_detections(boxes[None], deltas[None, :, :3], 0.3, 0.0, 10),
            roiops.box_iou_rotated(rotated, rotated.flip(0), True, "first"),
            roiops.box_iou(boxes, others, "xywh"),
            roiops.box_iou(rotated, rotated[:3], "xywhr"),
        )


STAGES = slice(4, 10)  # the fixed-shape stages among the leaves of the output


def inputs(images=2, height=14, width=18, rois=7, boxes=23, others=6):
    """Arguments for `Everything`. The default sizes all differ, so that no tool takes two of them for one."""
    shape = (images, 3, height, width)
    return (
        normal(*shape),
        normal(images, 3, height // 2, width // 2, seed=1),
        random_rois(rois, (images, 3, 4 * height, 4 * width)),
        random_boxes(boxes, field=30),
        random_boxes(others, field=30, seed=1),
        normal(boxes, seed=2),
        torch.arange(boxes) % 3,
        normal(boxes, 8, seed=3),
    )


FIRST = inputs(images=9, height=20, width=22)
LATER = [inputs(3, 26, 16, 12, 40, 9), inputs(2, 40, 52, 31, 10, 15)]
FEW = [inputs(rois=1, boxes=1, others=1), inputs(rois=0, boxes=0, others=0)]


def dynamic_shapes():
    images, boxes, free = Dim("images"), Dim("boxes"), Dim.DYNAMIC
    maps, per_box = {0: images, 2: free, 3: free}, {0: boxes}
    return maps, maps, {0: Dim("rois")}, per_box, {0: Dim("others")}, per_box, per_box, per_box


class Calls(nn.Module):
    """A function as a module, which is what the exporters take."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)
