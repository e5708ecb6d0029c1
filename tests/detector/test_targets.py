from dataclasses import replace

import pytest
import torch

from detector.model.config import ModelConfig
from detector.model.selection import best_detections
from detector.model.targets import anchor_examples, label_matches, roi_examples, sample_labels

CONFIG = ModelConfig(("a", "b"), rpn_iou=(0.3, 0.7), rpn_samples=8, head_samples=16)


def strips(*spans):
    return torch.tensor([[a, 0, b, 10] for a, b in spans], dtype=torch.float32).reshape(-1, 4)


def test_an_ignored_box_is_neither_object_nor_background():
    target = {"labels": torch.tensor([3, 2]), "ignored": torch.tensor([False, True])}
    assert label_matches(torch.tensor([0, 1, -1, -2]), target).tolist() == [3, -1, 0, -1]


@pytest.mark.parametrize(
    ("objects", "background", "drawn"), [(50, 100, (8, 24)), (3, 100, (3, 29)), (50, 5, (8, 5))]
)
def test_sampling_keeps_its_quotas(objects, background, drawn):
    labels = torch.tensor([-1] * 20 + [1] * objects + [0] * background)
    index = sample_labels(labels, 32, 0.25)
    assert labels[index].tolist() == [1] * drawn[0] + [0] * drawn[1]
    assert len(index.unique()) == len(index)


def test_sampling_balances_classes():
    torch.manual_seed(0)
    labels = torch.tensor([1] * 950 + [2] * 50)
    drawn = torch.cat([labels[sample_labels(labels, 16, 0.25)] for _ in range(200)])
    assert (drawn == 2).float().mean().item() == pytest.approx(0.5, abs=0.06)


def test_examples_carry_their_true_boxes():
    target = {"boxes": strips((100, 110), (0, 10)), "labels": torch.tensor([2, 1])}
    boxes = strips((0, 9), (50, 60), (100, 104))
    anchors, rois = (
        anchor_examples(boxes, target, (10, 200), CONFIG),
        roi_examples(boxes, target, CONFIG),
    )
    assert (anchors.chosen.tolist(), anchors.labels.tolist()) == ([0, 2, 1], [1, 2, 0])
    assert torch.equal(anchors.truth, strips((0, 10), (100, 110)))
    assert rois.labels.tolist() == [1, 2, 1, 0, 0]  # the true boxes join the proposals
    assert torch.equal(rois.truth, strips((0, 10), (100, 110), (0, 10)))


def test_anchors_that_cross_the_edge_are_left_out_even_when_they_fit_best():
    target = {"boxes": strips((0, 10)), "labels": torch.tensor([1])}
    anchors = torch.cat(
        [strips((-1, 10), (0, 2), (90, 100), (91, 101)), torch.tensor([[0, -1, 10, 10], [50, 0, 60, 11]])]
    )
    examples = anchor_examples(anchors, target, (10, 100), CONFIG)
    assert (examples.chosen.tolist(), examples.labels.tolist()) == ([1, 2], [1, 0])
    assert len(anchor_examples(anchors, target, (5, 5), CONFIG).chosen) == 0


@pytest.mark.parametrize(("low", "background"), [(0.0, [9, 10, 49, 300]), (0.1, [10, 49])])
def test_the_background_is_a_band_of_overlap(low, background):
    target = {"boxes": strips((0, 100)), "labels": torch.tensor([1])}
    proposals = strips((0, 50), (0, 49), (0, 10), (0, 9), (200, 300))
    examples = roi_examples(proposals, target, replace(CONFIG, head_iou=(low, 0.5)))
    assert examples.chosen[examples.labels == 1, 2].tolist() == [50, 100]
    assert sorted(examples.chosen[examples.labels == 0, 2].tolist()) == background


def test_proposals_are_ranked_clipped_and_thinned(model):
    anchors = strips((0, 10), (1, 10), (90, 120), (200, 210), (40, 50), (60, 70))
    logits, deltas = torch.tensor([3.0, 2, 4, 5, 1, 0]), torch.zeros(6, 4)
    deltas[4, 0] = 0.5
    expected = strips((90, 100), (0, 10), (45, 55))
    for limit in (9, 2):
        model.config = replace(model.config, train_proposals=(5, limit))
        (boxes,), (count,) = model.propose(anchors, logits[None], deltas[None], torch.tensor([[10, 100]]))
        torch.testing.assert_close(boxes[:count], expected[:limit])


def test_detections_are_thinned_within_each_class(model):
    boxes = strips((0, 10), (1, 10), (95, 120), (100, 120))[None, :, None].expand(1, 4, 2, 4)
    scores = torch.tensor([[[0.5, 0.125], [0.375, 0.25], [0.01, 0.75], [1, 1]]])
    config = replace(model.config, score_threshold=0.05, detection_nms=0.3, voting_iou=None)
    (found,) = best_detections(boxes, scores, torch.tensor([[10, 100]]), config).unpadded()
    assert found["labels"].tolist() == [2, 1, 2]
    assert found["scores"].tolist() == [0.75, 0.5, 0.25]
    assert torch.equal(found["boxes"], strips((95, 100), (0, 10), (1, 10)))
