"""Which detections count as objects."""

import pytest
import torch

from detector.model.config import ModelConfig
from detector.predict.counting import reported, within_limit

# Each box has an IoU of exactly 0.6 with the next, and of a third with the one after that.
CHAIN = {
    "boxes": torch.tensor([[0.0, 0, 40, 10], [10, 0, 50, 10], [20, 0, 60, 10]]),
    "labels": torch.tensor([1, 2, 3]),
    "scores": torch.tensor([0.7, 0.6, 0.2]),
}


@pytest.mark.parametrize(
    ("min_scores", "iou", "expected"),
    [
        ((0.5, 0.5, 0.5), None, [True, True, False]),
        ((0.8, 0.6, 0.2), None, [False, True, True]),
        ((0.1, 0.1, 0.1), 0.61, [True, True, True]),
        ((0.1, 0.1, 0.1), 0.6, [True, False, True]),
        ((0.8, 0.1, 0.1), 0.6, [False, True, False]),
        ((0.9, 0.9, 0.9), 0.6, [False, False, False]),
    ],
)
def test_a_box_counts_once_for_the_best_class_that_reaches_its_score(min_scores, iou, expected):
    assert reported(CHAIN, min_scores, iou).tolist() == expected


def test_the_limit_spares_a_weak_detection_that_reaches_its_own_threshold():
    config = ModelConfig(("a", "b", "c"), thresholds=(0.5, 0.5, 0.1), max_detections=2)
    found = CHAIN | {"scores": torch.tensor([0.4, 0.3, 0.2])}
    assert within_limit(found, config, config.min_scores)["labels"].tolist() == [1, 2, 3]
    config = ModelConfig(config.classes, max_detections=2)
    assert within_limit(found, config, config.min_scores)["labels"].tolist() == [1, 2]
