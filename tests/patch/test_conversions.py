"""The conversions of docs/switching.md, against boxes that count both end pixels."""

import pytest
import torch

import roiops
from tests.patch.helpers import random_boxes

PLUS = torch.tensor([0, 0, 1, 1])


@pytest.fixture
def boxes():
    torch.manual_seed(0)
    return random_boxes(60, 12).round()


def sides(boxes):
    return boxes[..., 2:] - boxes[..., :2] + 1


def centres(boxes):
    return boxes[:, :2] + sides(boxes) / 2


def overlaps(boxes):
    a, b = boxes[:, None], boxes[None]
    shared = sides(torch.cat([a.maximum(b)[..., :2], a.minimum(b)[..., 2:]], dim=2)).clamp(min=0).prod(2)
    return shared / (sides(a).prod(2) + sides(b).prod(2) - shared)


def test_overlaps_and_nms(boxes):
    scores, iou, kept = torch.rand(len(boxes)), overlaps(boxes), []
    torch.testing.assert_close(roiops.box_iou(boxes + PLUS, boxes + PLUS), iou)
    for index in scores.argsort(descending=True).tolist():
        if not (iou[index, kept] > 0.3).any():
            kept.append(index)
    assert roiops.nms(boxes + PLUS, scores, 0.3).tolist() == kept
    assert roiops.nms(boxes, scores, 0.3).tolist() != kept


def test_box_coding(boxes):
    anchors = boxes.roll(1, 0)
    shift, growth = (centres(boxes) - centres(anchors)) / sides(anchors), sides(boxes) / sides(anchors)
    deltas = torch.cat([shift, growth.log()], dim=1)
    torch.testing.assert_close(roiops.encode_boxes(boxes + PLUS, anchors + PLUS), deltas)
    middle, half = centres(anchors) + shift * sides(anchors), growth * sides(anchors) / 2
    decoded = roiops.decode_boxes(deltas, anchors + PLUS)
    torch.testing.assert_close(decoded, torch.cat([middle - half, middle + half], dim=1))
    torch.testing.assert_close(decoded - PLUS, boxes)


def test_roi_pool_already_counts_both_ends(boxes):
    x = torch.randn(1, 1, 24, 24)
    expected = [x[0, 0, y1 : y2 + 1, x1 : x2 + 1].max().item() for x1, y1, x2, y2 in boxes.int().tolist()]
    assert roiops.roi_pool(x, [boxes], 1).flatten().tolist() == expected


@pytest.mark.parametrize(("finest_scale", "stride"), [(56, 4), (56, 8), (32, 4)])
def test_finest_scale_as_a_canonical_scale(finest_scale, stride):
    size = torch.arange(8.0, 600, 4)
    boxes = size[:, None] * PLUS
    maps = [torch.full((1, 1, 4, 4), float(level)) for level in range(4)]
    scales = [1 / (stride << level) for level in range(4)]
    levels = roiops.pyramid_roi_pool(maps, [boxes], 1, scales, finest_scale / stride * 2**4, 4)
    assert torch.equal(levels.flatten(), (size / finest_scale + 1e-6).log2().floor().clamp(0, 3))
