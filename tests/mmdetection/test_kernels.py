"""mmcv's own functions on our kernels, against plain statements of its conventions."""

import math
import sys
from unittest import mock

import numpy as np
import pytest
import shapely
import torch
import torchvision
from mmcv import ops
from torch.nn.functional import grid_sample
from torch.testing import assert_close

from tests.mmdetection.helpers import boxes_on_a_grid, rotated_boxes, with_gradients


def greedy(iou, scores, threshold):
    kept = []
    for index in scores.argsort(descending=True).tolist():
        if not (iou[index, kept] > threshold).any():
            kept.append(index)
    return kept


def upright_iou(boxes, offset):
    boxes = boxes + torch.tensor([0, 0, offset, offset])
    return torchvision.ops.box_iou(boxes, boxes)


def polygon_iou(first, second, mode="iou", clockwise=True):
    def polygons(boxes):
        for x, y, w, h, angle in boxes.tolist():
            box = shapely.box(x - w / 2, y - h / 2, x + w / 2, y + h / 2)
            yield shapely.affinity.rotate(box, angle if clockwise else -angle, use_radians=True)

    rows, columns = np.array([*polygons(first)])[:, None], np.array([*polygons(second)])
    shared = shapely.area(shapely.intersection(rows, columns))
    whole = shapely.area(rows) + (shapely.area(columns) - shared if mode == "iou" else 0)
    return torch.tensor(shared / whole, dtype=first.dtype)


@pytest.mark.parametrize("offset", [0, 1])
def test_nms(device, offset):
    boxes, scores = boxes_on_a_grid(200, 12, 6), torch.rand(200)
    dets, keep = ops.nms(boxes, scores, 0.5, offset)
    assert keep.tolist() == greedy(upright_iou(boxes, offset), scores, 0.5)
    assert_close(dets, torch.cat([boxes, scores[:, None]], dim=1)[keep])


@pytest.mark.parametrize("min_score", [0.0625, 0.25, 2.0])
@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("method", ["naive", "linear", "gaussian"])
def test_soft_nms(device, method, offset, min_score):
    boxes, scores = boxes_on_a_grid(80, 8, 5), torch.rand(80)
    iou, left, now, taken = upright_iou(boxes, offset), list(range(80)), scores.clone(), []
    assert (iou == 0.5).any()
    while left:
        taken.append(best := max(left, key=lambda index: now[index]))
        left.remove(best)
        near = iou[best, left]
        linear = torch.where(near >= 0.5, 1 - near, 1)
        now[left] *= {"naive": near < 0.5, "linear": linear, "gaussian": (-near * near / 0.3).exp()}[method]
        left = [index for index in left if now[index] >= min_score]
    dets, keep = ops.soft_nms(boxes, scores, 0.5, 0.3, min_score, method, offset)
    assert keep.tolist() == taken
    assert_close(dets, torch.cat([boxes, now[:, None]], dim=1)[taken])


def test_soft_nms_keeps_a_score_equal_to_min_score(device):
    boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 2]])
    dets, _ = ops.soft_nms(boxes, torch.tensor([1.0, 0.5]), 0.5, min_score=0.25)
    assert dets[:, 4].tolist() == [1, 0.25]


@pytest.mark.parametrize("clockwise", [True, False])
@pytest.mark.parametrize("mode", ["iou", "iof"])
def test_box_iou_rotated(device, mode, clockwise):
    first, second = rotated_boxes(20, 20).requires_grad_(), rotated_boxes(30, 20)
    expected = polygon_iou(first, second, mode, clockwise)
    found = ops.box_iou_rotated(first, second, mode, clockwise=clockwise)
    assert_close(found, expected, atol=1e-4, rtol=0)
    assert not found.requires_grad
    paired = ops.box_iou_rotated(first, second[:20], mode, aligned=True, clockwise=clockwise)
    assert_close(paired, expected.diagonal(), atol=1e-4, rtol=0)


def test_a_column_of_scores_after_rotated_boxes_is_not_read(device):
    boxes, scores = rotated_boxes(40), torch.rand(40)
    scored = torch.cat([boxes, scores[:, None]], dim=1)
    assert_close(ops.box_iou_rotated(scored, boxes), ops.box_iou_rotated(boxes, boxes))
    assert_close(ops.nms_rotated(scored, scores, 0.1)[1], ops.nms_rotated(boxes, scores, 0.1)[1])


@pytest.mark.parametrize("clockwise", [True, False])
@pytest.mark.parametrize("labelled", [False, True])
def test_nms_rotated_ignores_its_labels(device, labelled, clockwise):
    boxes, scores = rotated_boxes(60), torch.rand(60)
    _, keep = ops.nms_rotated(boxes, scores, 0.2, torch.arange(60) if labelled else None, clockwise)
    assert keep.tolist() == greedy(polygon_iou(boxes, boxes, clockwise=clockwise), scores, 0.2)


@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize("aligned", [True, False])
def test_roi_align(device, aligned, ratio):
    features = torch.randn(2, 3, 20, 24)
    rois = torch.cat([torch.randint(2, (30, 1)), boxes_on_a_grid(30) * 0.93], dim=1)
    found = with_gradients(lambda x: ops.roi_align(x, rois, (3, 2), 0.25, ratio, "avg", aligned), features)
    expected = with_gradients(
        lambda x: torchvision.ops.roi_align(x, rois, (3, 2), 0.25, ratio, aligned), features
    )
    assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("clockwise", [True, False])
@pytest.mark.parametrize("aligned", [True, False])
def test_roi_align_rotated(device, aligned, clockwise):
    features, boxes = torch.randn(1, 3, 32, 32).double(), rotated_boxes(20, 32, 24).double()
    boxes[:, :2] += 48  # every sample is on the map
    boxes[0, 2:4] = 0.5  # less than a cell

    def sampled(x):
        cx, cy, w, h, angle = boxes[:, :, None, None].unbind(1)
        shift, least, angle = 0.5 * aligned, float(not aligned), -angle if clockwise else angle
        u = ((torch.arange(4).double() + 0.5) / 4 - 0.5) * (w / 4).clamp(min=least)
        v = ((torch.arange(6).double()[:, None] + 0.5) / 6 - 0.5) * (h / 4).clamp(min=least)
        across = cx / 4 - shift + u * angle.cos() + v * angle.sin()
        down = cy / 4 - shift - u * angle.sin() + v * angle.cos()
        grid = torch.stack([across, down], dim=-1) / 31 * 2 - 1
        return torch.nn.functional.avg_pool2d(
            grid_sample(x.expand(20, -1, -1, -1), grid, align_corners=True), 2
        )

    rois, layer = (
        torch.nn.functional.pad(boxes, (1, 0)),
        ops.RoIAlignRotated((3, 2), 0.25, 2, aligned, clockwise),
    )
    assert_close(with_gradients(lambda x: layer(x, rois), features), with_gradients(sampled, features))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("layer", "roi"), [(ops.RoIAlign, [2, 1, 7, 6]), (ops.RoIAlignRotated, [4, 4, 5, 3, 2.5])]
)
def test_half_precision_is_rounded_once(device, layer, roi, dtype):
    features, rois = torch.randn(1, 2, 9, 9).to(dtype), torch.tensor([[0, *roi]], dtype=dtype)
    found = with_gradients(lambda x: layer(2, 1.0)(x, rois), features)
    expected = with_gradients(lambda x: layer(2, 1.0)(x.float(), rois.float()).to(dtype), features)
    assert_close(found, expected)


def test_empty_input(device):
    none, features = torch.zeros(0), torch.randn(1, 2, 5, 5)
    for dets, keep in (ops.nms(none.view(0, 4), none, 0.5), ops.soft_nms(none.view(0, 4), none)):
        assert (dets.shape, keep.shape, keep.dtype) == ((0, 5), (0,), torch.int64)
    assert ops.box_iou_rotated(none.view(0, 5), rotated_boxes(3)).shape == (0, 3)
    for layer, columns in ((ops.RoIAlign(2), 5), (ops.RoIAlignRotated(2, 1.0), 6)):
        out, grad = with_gradients(lambda x: layer(x, none.view(0, columns)), features)  # noqa: B023
        assert out.shape == (0, 2, 2, 2) and not grad.any()


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ('pool_mode="max"', lambda x, rois: ops.RoIAlign(2, pool_mode="max")(x, rois)),
        ("roi_pool_forward", lambda x, rois: ops.RoIPool(2)(x, rois)),
        ("deform_roi_pool_forward", lambda x, rois: ops.DeformRoIPool(2)(x, rois)),
        ("nms_match", lambda x, rois: ops.nms_match(rois, 0.5)),
        ("naive", lambda x, rois: ops.soft_nms(rois[:, 1:], rois[:, 0], method="naive", min_score=0)),
    ],
)
def test_what_we_lack_fails_by_name(name, call):
    with pytest.raises(NotImplementedError, match=name):
        call(torch.ones(1, 1, 4, 4), torch.tensor([[0.0, 0, 0, 2, 2]]))


def test_the_report_on_the_environment_names_us():
    assert "roiops" in ops.get_compiler_version() and "roiops" in ops.get_compiling_cuda_version()


def test_differentiable_iou_and_its_gradient(device):
    first, second = rotated_boxes(60, 25).double(), rotated_boxes(60, 25).double()
    expected = polygon_iou(first, second).diagonal()
    assert (expected == 0).any() and (expected > 0.2).any()
    assert_close(ops.diff_iou_rotated_2d(first.view(2, 30, 5), second.view(2, 30, 5)).flatten(), expected)
    pairs = [each[None, :8].clone().requires_grad_() for each in (first, second)]
    assert torch.autograd.gradcheck(ops.diff_iou_rotated_2d, pairs, atol=1e-4, nondet_tol=1e-9)


@pytest.mark.parametrize("turn", [0, 1e-7, 1e-6, 1e-4, math.pi])
def test_differentiable_iou_of_boxes_that_coincide(device, turn):
    """Rounding gives some of these overlaps more than eight vertices."""
    boxes = rotated_boxes(500, 1) + torch.tensor([0, 0, 8, 8, 0])
    found = ops.diff_iou_rotated_2d(boxes[None], boxes[None] + torch.tensor([0, 0, 0, 0, turn]))
    assert_close(found, torch.ones(1, 500), atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_differentiable_iou_of_equal_boxes_is_one(device, dtype):
    """mmcv's Python gives 0.33 for the first, and overflows in float16."""
    boxes = torch.cat([torch.tensor([[300, 200, 40, 20, 1.0]]), rotated_boxes(300, 800, 400)])[None].to(dtype)
    solids = torch.cat(
        [boxes[..., :2], boxes[..., :1], boxes[..., 2:4], boxes[..., 2:3], boxes[..., 4:]], dim=2
    )
    for iou in (ops.diff_iou_rotated_2d(boxes, boxes), ops.diff_iou_rotated_3d(solids, solids)):
        assert_close(iou, torch.ones(1, 301, dtype=dtype), atol=1e-4, rtol=0)


def test_differentiable_iou_is_mmcvs_own_in_general_position(device, monkeypatch):
    def both():
        flat = with_gradients(ops.diff_iou_rotated_2d, *solids[..., [0, 1, 3, 4, 6]])
        return flat, with_gradients(ops.diff_iou_rotated_3d, *solids)

    solids = torch.rand(2, 3, 20, 7).double() * 4 + 1
    solids[0, 0, :, 3:5] *= -1
    ours, module = both(), sys.modules["mmcv.ops.diff_iou_rotated"]
    monkeypatch.setattr(module, "box2corners", corners := mock.Mock(wraps=module.box2corners))
    assert_close(ours, both())
    assert corners.called


def test_two_negative_sides_make_a_box_and_one_does_not(device):
    boxes = torch.tensor([[0, 0, -4, -2, 0.3], [0, 0, 4, 2, 0.3], [0, 0, 4, -2, 0.3], [0, 0, -4, 2, 0.3]])
    assert_close(ops.box_iou_rotated(boxes, boxes[:2]), torch.tensor([[1.0, 1], [1, 1], [0, 0], [0, 0]]))
    assert ops.nms_rotated(boxes, torch.tensor([0.5, 0.9, 0.7, 0.6]), 0.5)[1].tolist() == [1, 2, 3]


@pytest.mark.parametrize("function", [ops.nms, ops.soft_nms])
def test_scores_in_a_column(device, function):
    boxes, scores = boxes_on_a_grid(30), torch.rand(30)
    assert_close(function(boxes, scores[:, None], 0.3), function(boxes, scores, 0.3))


def test_sorted_vertices_close_the_ring_and_are_padded_with_an_absent_crossing(device):
    from mmcv import _ext

    vertices, mask = torch.zeros(1, 2, 24, 2), torch.zeros(1, 2, 24, dtype=torch.bool)
    vertices[0, :, [1, 5, 8, 20]] = torch.tensor([[0.0, -1], [-1, 0], [1, 0], [0, 1]])
    mask[0, 0, [1, 5, 8, 20]] = mask[0, 1, [1, 5]] = True
    found = _ext.diff_iou_rotated_sort_vertices_forward(vertices, mask, mask.sum(dim=2).int())
    assert found.dtype == torch.int32 and found.tolist() == [[[8, 20, 5, 1, 8, 9, 9, 9, 9], [8] * 9]]
