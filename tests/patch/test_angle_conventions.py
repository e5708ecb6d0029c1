"""The conversions of docs/switching.md, from each library's rotated boxes to ours.

A library that installs from a wheel is run. The others are held to their formula for a box's corners.
"""

import numpy as np
import pytest
import torch

import roiops
from benchmarks import engines
from tests.ops.helpers import assert_near, assert_same, normal
from tests.ops.rotated_boxes import polygon_overlaps, random_rotated

DEGREES = random_rotated(40, 40)
RADIANS = torch.cat([DEGREES[:, :4], DEGREES[:, 4:].deg2rad()], dim=1)


def from_clockwise_radians(boxes):
    return torch.cat([boxes[:, :4], -boxes[:, 4:].rad2deg()], dim=1)


def from_clockwise_degrees(boxes):
    return torch.cat([boxes[:, :4], -boxes[:, 4:]], dim=1)


def assert_has_corners(boxes, corners):
    expected = polygon_overlaps(*torch.broadcast_tensors(corners[:, None], corners))
    assert_near(roiops.box_iou_rotated(boxes, boxes), expected, rtol=0, atol=1e-4)
    mirrored = from_clockwise_degrees(boxes)
    assert (roiops.box_iou_rotated(mirrored, mirrored) - expected).abs().max() > 0.1


def corners_by(boxes, matrix):
    """Each box's centre plus its `matrix`, given row by row, times (±w/2, ±h/2)."""
    offsets = torch.tensor([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * boxes[:, None, 2:4] / 2
    return boxes[:, None, :2] + offsets @ torch.stack(matrix, dim=1).view(-1, 2, 2).mT


def test_torchvision_needs_no_conversion():
    ops = pytest.importorskip("torchvision.ops")
    assert_has_corners(DEGREES, ops.box_convert(DEGREES, "cxcywhr", "xyxyxyxy").view(-1, 4, 2))


def test_detectron2_needs_no_conversion():
    cos, sin = RADIANS[:, 4].cos(), RADIANS[:, 4].sin()
    assert_has_corners(DEGREES, corners_by(DEGREES, [cos, sin, -sin, cos]))


def test_mmcv_and_ultralytics_count_clockwise_radians():
    cos, sin = RADIANS[:, 4].cos(), RADIANS[:, 4].sin()
    assert_has_corners(from_clockwise_radians(RADIANS), corners_by(RADIANS, [cos, -sin, sin, cos]))


def test_opencv_counts_clockwise_degrees():
    cv2 = pytest.importorskip("cv2")
    corners = np.stack([cv2.boxPoints(((x, y), (w, h), angle)) for x, y, w, h, angle in DEGREES.tolist()])
    assert_has_corners(from_clockwise_degrees(DEGREES), torch.from_numpy(corners).double())


def test_openvino_counts_clockwise_radians():
    boxes, scores = RADIANS.float(), normal(40)
    sides = engines.nms_rotated(boxes, scores, 0.2)
    if not sides:
        pytest.skip("needs OpenVINO")
    (theirs,) = (side.result() for side in sides.values())
    ours = from_clockwise_radians(boxes)
    assert_same(roiops.nms_rotated(ours, scores, 0.2), theirs)
    assert not torch.equal(roiops.nms_rotated(from_clockwise_degrees(ours), scores, 0.2), theirs)
