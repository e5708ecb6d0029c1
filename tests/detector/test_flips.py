"""A mirrored crop teaches where objects are, and never their class."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from detector import FasterRCNN
from detector.data import Dataset, Sample
from detector.training.batches import Batches
from detector.training.recipe import make_recipe
from detector.training.transfer import continued_model


@pytest.fixture
def bright_on_the_left(tmp_path):
    pixels = np.zeros((64, 64, 3), np.uint8)
    pixels[:, :32] = 255
    Image.fromarray(pixels).save(tmp_path / "a.png")
    boxes = np.float32([[8, 8, 56, 30], [8, 34, 56, 56]])
    return Dataset([Sample(tmp_path / "a.png", (64, 64), boxes, ("disc", "左"), np.zeros(2, bool))])


@pytest.mark.parametrize("continued", [False, True])
def test_only_crops_that_are_not_mirrored_train_the_class_layer(bright_on_the_left, model, continued):
    options = {"trunk": "test_resnet", "min_size": 64, "probe": ""}
    config, schedule = make_recipe(bright_on_the_left, options, init=model.config if continued else None)
    model, seen = continued_model(model, config) if continued else FasterRCNN(config), set()
    for number in range(6):
        images, targets = Batches(bright_on_the_left, config, schedule)[number]
        mirrored = bool(images[0][0, 0, 0] < images[0][0, 0, -1])
        model.zero_grad()
        sum(model(images, targets, resize=False).values()).backward()
        assert model.head.classes.weight.grad.any() != mirrored
        assert model.head.fc7.weight.grad.any() and model.head.deltas.weight.grad.any()
        seen.add(mirrored)
    assert seen == {False, True}


def test_flips_can_be_switched_off_and_the_paper_keeps_its_own(bright_on_the_left):
    config, schedule = make_recipe(bright_on_the_left, {"flips": False})
    for flips in (False, True):
        batches = Batches(bright_on_the_left, config, replace(schedule, flips=True) if flips else schedule)
        crops = [batches[number][0][0] for number in range(8)]
        assert torch.stack([crop[0, 0, 0] < crop[0, 0, -1] for crop in crops]).any() == flips
    config, schedule = make_recipe(bright_on_the_left, {"preset": "paper"})
    assert schedule.flips and not config.mirror_classifier and not config.probe
