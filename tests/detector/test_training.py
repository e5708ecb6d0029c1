import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from detector.augment import training_crop
from detector.batches import Batches
from detector.config import TrainConfig
from detector.data import Dataset, Sample, read_split
from detector.errors import DetectorError
from detector.sizing import fit_sizes
from detector.train import rate_factor, train


def sample_of(boxes, size, path=Path("unread.png"), names=None):
    boxes = np.array(boxes, np.float32).reshape(-1, 4)
    return Sample(path, size, boxes, names or ("a",) * len(boxes), np.zeros(len(boxes), bool))


@pytest.mark.parametrize("steps", [100, 10_000])
def test_the_schedule_scales_with_the_steps(steps):
    assert rate_factor(steps // 20 - 1, steps, 0.1) == pytest.approx(0.5, abs=0.01)
    assert rate_factor(steps // 10, steps, 0.1) == pytest.approx(0.976, abs=0.001)
    assert rate_factor(steps // 2, steps, 0.1) == pytest.approx(0.5)
    assert 0 < rate_factor(steps - 1, steps, 0.1) < 0.001


def test_the_seed_alone_decides_the_result(model, scenes):
    dataset = read_split(scenes, "test")

    def weights(seed):
        torch.rand(7)
        trained = copy.deepcopy(model)
        train(trained, dataset, TrainConfig(steps=3, seed=seed))
        return trained.head.classes.weight

    assert torch.equal(weights(1), weights(1))
    assert not torch.equal(weights(1), weights(2))


def test_a_batch_does_not_depend_on_the_ones_before(model, scenes):
    batches = Batches(read_split(scenes, "test"), model.config, TrainConfig(steps=40, batch_size=2))
    torch.testing.assert_close(batches[20], [batches[step] for step in range(21)][-1], rtol=0, atol=0)


def test_a_diverging_run_stops(model, scenes):
    with pytest.raises(DetectorError, match="not finite at step"):
        train(model, read_split(scenes, "test"), TrainConfig(steps=30, learning_rate=1e9))


@pytest.mark.parametrize("scale", [0.5, 1.7])
def test_boxes_follow_their_object_through_crops_and_flips(tmp_path, scale):
    image = Image.new("RGB", (400, 300))
    image.paste("white", (40, 200, 100, 240))
    image.save(tmp_path / "a.png")
    sample = sample_of([40, 200, 100, 240], (300, 400), tmp_path / "a.png")
    whole = 0
    for seed in range(30):
        pixels, target = training_crop(sample, ["z", "a"], scale, 128, np.random.default_rng(seed))
        assert pixels.shape == (3, 128, 128)
        y, x = torch.nonzero(pixels[0] > 0.5, as_tuple=True)
        if len(x) > 150:
            seen = torch.stack([x.min(), y.min(), x.max() + 1, y.max() + 1])
            assert (target["boxes"][0] - seen).abs().max() <= 1
            assert target["labels"].tolist() == [2]
            share = len(x) / (60 * 40 * scale**2)
            assert abs(share - 0.5) < 0.05 or target["ignored"].item() == (share < 0.5)
            whole += share > 0.9
    assert whole >= 20


def test_the_window_grows_to_hold_a_large_object(tmp_path):
    Image.new("RGB", (400, 300)).save(tmp_path / "a.png")
    sample = sample_of([0, 0, 400, 300], (300, 400), tmp_path / "a.png")
    crops = [training_crop(sample, ["a"], 1, 128, np.random.default_rng(seed)) for seed in range(10)]
    assert sum(target["boxes"].tolist() == [[0, 0, 400, 300]] for _, target in crops) >= 6


@pytest.mark.parametrize(("side", "min_size", "anchor"), [(40, 800, 32), (5, 1344, 8), (1000, 256, 256)])
def test_the_scale_and_anchors_follow_the_boxes(side, min_size, anchor):
    sizes = fit_sizes(Dataset([sample_of([0, 0, side, side], (1000, 1200))]))
    assert (sizes["min_size"], sizes["anchor_sizes"], sizes["aspect_ratios"]) == (min_size, (anchor,), (1,))


def test_anchors_cover_a_rare_class_of_another_size_and_shape():
    common = [sample_of([0, 0, 400, 400], (1000, 1000))] * 2000
    rare = [sample_of([0, 0, 30, 90], (1000, 1000), names=("b",))] * 20
    sizes = fit_sizes(Dataset(common + rare), min_size=1000)
    assert min(sizes["anchor_sizes"]) == pytest.approx(52, rel=0.3)
    assert max(sizes["anchor_sizes"]) == pytest.approx(400, rel=0.3)
    assert max(sizes["aspect_ratios"]) > 2


@pytest.mark.parametrize(("objects", "limits"), [(30, (100, (6000, 300))), (200, (400, (24000, 1200)))])
def test_the_limits_grow_with_crowded_images(objects, limits):
    sizes = fit_sizes(Dataset([sample_of([[0, 0, 30, 30]] * objects, (1000, 1000))]))
    assert (sizes["max_detections"], sizes["test_proposals"]) == limits


def test_a_set_with_no_boxes_is_refused():
    with pytest.raises(DetectorError, match="nothing to learn"):
        fit_sizes(Dataset([sample_of([], (10, 10))]))
