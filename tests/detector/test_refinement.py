"""What the default preset adds to the papers' network: the merged map, the IoU loss and the second pass."""

import math
from dataclasses import replace

import pytest
import torch

from detector import FasterRCNN, ModelConfig, PaddedDetector
from detector.data import read_training_data
from detector.model.losses import iou_loss
from detector.model.selection import best_detections
from detector.model.targets import anchor_examples, jittered
from detector.model.trunk import Trunk
from detector.training.recipe import make_recipe
from roiops import box_iou

CONFIG = ModelConfig.default(["a", "b"], trunk="test_resnet", min_size=64, anchor_sizes=(32.0,))


@pytest.mark.parametrize(
    ("name", "stride"),
    [
        ("test_resnet", 8),
        ("test_efficientnet", 8),
        ("test_convnext", 8),
        ("test_mambaout", 8),
        ("test_vit", 16),
    ],
)
def test_a_trunk_merges_the_stages_that_it_has(name, stride):
    trunk = Trunk(name, False, (8, 16, 32), 24)
    trunk.freeze(4)
    features = trunk(torch.rand(1, 3, 64, 96))
    assert trunk.stride == stride and features.shape == (1, trunk.channels, 64 // stride, 96 // stride)
    features.sum().backward()
    assert all(weight.grad is not None for weight in trunk.parameters() if weight.requires_grad)


def test_anchors_stay_16_pixels_apart_on_a_finer_map():
    model = FasterRCNN(replace(CONFIG, aspect_ratios=(1.0,)))
    anchors, logits, _ = model.rpn(model.features(*model.batch([torch.rand(3, 64, 96)])))
    assert logits.shape == (1, 24) and (anchors[7] - anchors[0]).tolist() == [16] * 4


def test_edge_anchors_are_trained_but_not_those_in_the_padding():
    anchors = torch.tensor([[-5.0, 0, 20, 20], [20, 20, 40, 40], [60, 0, 80, 20]])
    target = {"boxes": torch.tensor([[0.0, 0, 20, 20]]), "labels": torch.tensor([1])}
    examples = anchor_examples(anchors, target, (50, 50), CONFIG)
    assert (examples.chosen.tolist(), examples.labels.tolist()) == ([0, 1], [1, 0])


def test_jittered_boxes_range_from_near_to_background():
    torch.manual_seed(0)
    box = torch.tensor([[10.0, 20, 50, 120]])
    overlaps = box_iou(jittered(box, 200), box)
    assert overlaps.max() > 0.95 and overlaps.min() < 0.5 and 0.6 < overlaps.median() < 0.9


def test_the_iou_loss_follows_its_formula():
    truth = torch.tensor([[0.0, 0, 10, 10]] * 2)
    boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 5]], requires_grad=True)
    loss = iou_loss(boxes, truth)
    loss.backward()
    assert loss.item() == pytest.approx(math.log(2)) and boxes.grad[1, 3] < 0
    assert iou_loss(boxes[:0], truth[:0]) == 0


@pytest.mark.parametrize("passes", [1, 2, 3])
def test_each_pass_moves_the_box_of_the_one_before(passes):
    model = FasterRCNN(replace(CONFIG, head_passes=passes)).eval().requires_grad_(False)
    model.head.deltas.weight.zero_()
    model.head.deltas.bias[0::4] = 1  # a tenth of the width to the right
    batch, sizes = model.batch([torch.rand(3, 64, 64)])
    roi = torch.tensor([[[10.0, 10, 30, 30]]])
    found = model.detect(model.features(batch, sizes), sizes, roi, torch.tensor([1]))
    torch.testing.assert_close(found.boxes[0, 0], roi[0, 0] + torch.tensor([2.0, 0, 2, 0]) * passes)


@pytest.mark.parametrize("limit", [4, 150])
def test_near_boxes_of_the_same_class_vote_by_their_scores(limit):
    boxes = torch.tensor([[[[0.0, 0, right, 10]] * 2 for right in (100, 80, 60, 90)]])
    scores = torch.tensor([[[0.9, 0], [0.3, 0], [0.8, 0], [0, 0.5]]])
    config = replace(CONFIG, detection_nms=0.5, max_detections=limit, voting_iou=0.7)
    found = best_detections(boxes, scores, torch.tensor([[10, 100]]), config)
    assert found.boxes[0, :, 2].tolist() == pytest.approx([95, 90] + [0] * (limit - 2))


@pytest.mark.parametrize(("least", "right"), [(0.3, 98), (0.5, 100)])
def test_a_roi_votes_for_as_many_classes_as_could_pass(least, right):
    boxes = torch.tensor([[[[0.0, 0, right, 10]] * 4 for right in (100, 80)]])
    scores = torch.tensor([[[0.9, 0, 0, 0], [0.1, 0.2, 0.2, 0.2]]])
    config = replace(CONFIG, score_threshold=least, voting_iou=0.7)
    found = best_detections(boxes, scores, torch.tensor([[10, 100]]), config)
    assert found.boxes[0, 0, 2] == pytest.approx(right)


def test_only_large_objects_get_the_deeper_trunk(scenes):
    small, _ = read_training_data(scenes)
    samples = [replace(s, boxes=s.boxes * 0 + [0, 0, *s.size[::-1]]) for s in small.samples]
    assert make_recipe(small, {})[0].trunk_strides == (8, 16)
    config, schedule = make_recipe(replace(small, samples=samples), {})
    assert (config.trunk_strides, config.min_size, schedule.trunk_rate) == ((8, 16, 32), 256, 0.1)
    one_class = [replace(s, names=("disc",) * len(s.names)) for s in samples]
    assert make_recipe(replace(small, samples=one_class), {})[0].min_size == 192
    trunk = Trunk("resnet18", False, config.trunk_strides)
    trunk.freeze(4)
    learning = {name.split(".")[0] for name, weight in trunk.body.named_parameters() if weight.requires_grad}
    assert learning == {"layer2", "layer3"}


def test_the_default_network_exports():
    model = PaddedDetector(FasterRCNN(replace(CONFIG, trunk_strides=(8, 16, 32))))
    inputs = model.model.batch([torch.rand(3, 64, 80), torch.rand(3, 70, 64)])
    torch.testing.assert_close(torch.export.export(model, inputs).module()(*inputs), model(*inputs))
