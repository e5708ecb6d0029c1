import copy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from detector.data import Dataset, Sample, read_split
from detector.errors import DetectorError
from detector.model.targets import anchor_examples
from detector.training.augment import training_crop
from detector.training.batches import Batches
from detector.training.config import TrainConfig
from detector.training.loop import train
from detector.training.optimizer import Optimizer, rate_factor
from detector.training.recipe import make_recipe
from detector.training.run_folder import Run
from roiops import AnchorGenerator


def fit_sizes(dataset, **options):
    return vars(make_recipe(dataset, {"steps": 1, **options})[0])


def sample_of(boxes, size, path=Path("unread.png"), names=None):
    boxes = np.array(boxes, np.float32).reshape(-1, 4)
    return Sample(path, size, boxes, names or ("a",) * len(boxes), np.zeros(len(boxes), bool))


@pytest.mark.parametrize("steps", [100, 10_000])
def test_the_schedule_scales_with_the_steps(steps):
    config = TrainConfig(warmup=0.1)
    assert rate_factor(steps // 20 - 1, steps, config) == pytest.approx(0.5, abs=0.01)
    assert rate_factor(steps // 10, steps, config) == pytest.approx(0.976, abs=0.001)
    assert rate_factor(steps // 2, steps, config) == pytest.approx(0.5)
    assert 0 < rate_factor(steps - 1, steps, config) < 0.001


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


@pytest.mark.parametrize(
    ("side", "min_size", "anchors"), [(40, 800, (32,)), (5, 4000, (20,)), (1000, 192, (137, 192))]
)
def test_the_scale_and_anchors_follow_the_boxes(side, min_size, anchors):
    sizes = fit_sizes(Dataset([sample_of([0, 0, side, side], (1000, 1200))]))
    assert (sizes["min_size"], sizes["anchor_sizes"], sizes["aspect_ratios"]) == (min_size, anchors, (1,))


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


@pytest.mark.parametrize("size", [(300, 400), (400, 300), (100, 900)])
def test_an_object_that_fills_the_image_has_positive_anchors_inside_it(tmp_path, size):
    Image.new("RGB", size[::-1]).save(tmp_path / "a.png")
    dataset = Dataset([sample_of([0, 0, *size[::-1]], size, tmp_path / "a.png")])
    config, schedule = make_recipe(dataset, {})
    generator = AnchorGenerator(config.anchor_sizes, config.aspect_ratios, 16)
    for number in range(15):
        (image,), (target,) = Batches(dataset, config, schedule)[number]
        anchors = generator(image[None, :, ::16, ::16])
        examples = anchor_examples(anchors, target, image.shape[1:], replace(config, edge_anchors=False))
        assert (examples.labels > 0).any()


def test_the_default_schedule_shortens_where_steps_cost_more():
    def steps(boxes, size, **options):
        return make_recipe(Dataset([sample_of(boxes, size)]), options)[1].steps

    small, large = [[0, 0, 40, 40]], [[0, 0, 640, 480]]
    assert steps(small, (480, 640)) == 2500
    assert steps([[0, 0, 250, 250]], (3000, 4000)) < 1600
    assert steps(small * 3 + large, (480, 640)) < 2500
    assert steps(small * 3 + large, (480, 640), steps=5000) == 5000


def test_the_paper_preset_has_the_published_settings(tmp_path):
    Image.new("RGB", (400, 300)).save(tmp_path / "a.png")
    dataset = Dataset([sample_of([0, 0, 40, 40], (300, 400), tmp_path / "a.png")])
    config, schedule = make_recipe(dataset, {"preset": "paper"})
    assert (config.trunk, config.head_width, config.head_samples) == ("vgg16.tv_in1k", 4096, 128)
    assert (config.rpn_iou, config.train_proposals, config.head_iou) == ((0.3, 0.7), (12000, 2000), (0, 0.5))
    anchors = AnchorGenerator(config.anchor_sizes, config.aspect_ratios, 16, 0, config.anchor_convention)
    assert anchors(torch.zeros(1, 1, 1, 1))[0].tolist() == [-84, -40, 99, 55]
    assert Batches(dataset, config, schedule)[0][0][0].shape == (3, 600, 800)
    assert [rate_factor(step, schedule.steps, schedule) for step in (0, 49_999, 50_000)] == [1, 1, 0.1]
    config, schedule = make_recipe(dataset, {"preset": "paper", "method": "fast"})
    assert (schedule.batch_size, config.head_samples, config.head_iou) == (2, 64, (0.1, 0.5))


def test_proposals_follow_their_object_through_crops_and_flips(tmp_path):
    Image.new("RGB", (400, 300)).save(tmp_path / "a.png")
    sample = sample_of([40, 200, 100, 240], (300, 400), tmp_path / "a.png")
    for seed in range(20):
        _, target = training_crop(
            sample, ["a"], 1.3, 128, np.random.default_rng(seed), torch.tensor(sample.boxes)
        )
        assert torch.equal(target["proposals"], target["boxes"][~target["ignored"]])


def test_loss_scaling_skips_an_overflow_and_is_saved(model):
    optimizer, before = Optimizer(model, TrainConfig(), scale_loss=True), model.head.fc7.bias.clone()
    assert optimizer.step(model.head.fc7.bias.sum() * 1e35, rate=0.1)
    assert torch.equal(model.head.fc7.bias, before)
    resumed = Optimizer(model, TrainConfig(), scale_loss=True)
    resumed.load(optimizer.state())
    assert resumed.scaler.get_scale() == 2**15


def test_alternating_training_takes_the_papers_four_steps(model, scenes, tmp_path):
    def weights(module):
        return torch.cat([value.flatten() for value in module.state_dict().values()])

    def parts():
        return {name: weights(getattr(model, name)) for name in ("trunk", "rpn", "head")}

    class Recorder(Run):
        def save(self, *_):
            after.append(parts())

    # A stage is one step here. These record what each starts from, and what its RPN is shown.
    after, before, batches, shown = [], [], [], []
    model.trunk.register_forward_pre_hook(
        lambda trunk, batch: (
            (before.append(parts()), batches.extend(batch))[0] if trunk is model.trunk else None
        )
    )
    model.rpn.register_forward_pre_hook(lambda _, features: shown.extend(features))
    train(model, read_split(scenes, "test"), TrainConfig(steps=4, method="alternating"), Recorder(tmp_path))
    initial, *after = after
    changed = [[n for n in a if not torch.equal(a[n], b[n])] for b, a in zip(before, after, strict=True)]
    assert changed == [["trunk", "rpn"], ["trunk", "head"], ["rpn"], ["head"]]
    assert torch.equal(before[1]["trunk"], initial["trunk"])
    assert torch.equal(parts()["trunk"], after[1]["trunk"])
    assert all(weight.requires_grad for weight in model.parameters())

    # Steps 3 and 4 propose from the one final trunk, and step 2 from step 1's.
    for step in (2, 3):
        assert torch.equal(shown[step], model.trunk(batches[step]))
    state = model.trunk.state_dict().values()
    for value, old in zip(state, after[0]["trunk"].split([value.numel() for value in state]), strict=True):
        value.copy_(old.view(value.shape))
    assert torch.equal(shown[1], model.trunk(batches[1]))


def test_a_set_with_no_boxes_is_refused():
    with pytest.raises(DetectorError, match="nothing to learn"):
        fit_sizes(Dataset([sample_of([], (10, 10))]))
