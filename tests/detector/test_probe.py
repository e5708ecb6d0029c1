"""The linear probe. Its network has random weights here, which is enough to tell colours apart."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from detector import FasterRCNN, ModelConfig, load_model, save_model
from detector.data import Dataset, Sample
from detector.model.config import DEFAULT_PROBE
from detector.model.probe import Probe
from detector.predict.fusion import fused
from detector.training.config import TrainConfig
from detector.training.probing import fit_probe
from detector.training.recipe import make_recipe
from detector.training.transfer import continued_model

COLOURS = ("blue", "lime", "red", "yellow")
BOXES = np.float32([[4, 8, 52, 56], [64, 40, 108, 84]])
SCHEDULE = TrainConfig(steps=100)


@pytest.fixture(scope="module")
def squares(tmp_path_factory):
    """Two of them in each image, on noise. The first 16 images are to train on."""
    folder, rng, samples = tmp_path_factory.mktemp("squares"), np.random.default_rng(0), []
    for number in range(28):
        image = Image.fromarray(rng.integers(96, 160, (88, 112, 3), np.uint8))
        names = COLOURS[number % 4], COLOURS[number // 4 % 4]
        for box, name in zip(BOXES, names, strict=True):
            ImageDraw.Draw(image).rectangle(box.tolist(), name)
        image.save(path := folder / f"{number}.png")
        samples.append(Sample(path, (88, 112), BOXES, names, np.zeros(2, bool)))
    return Dataset(samples[:16]), Dataset(samples[16:])


def untrained():
    torch.manual_seed(0)
    small = {"trunk": "test_resnet", "probe": "test_resnet", "min_size": 88, "anchor_sizes": (48.0,)}
    return FasterRCNN(ModelConfig.default(COLOURS, **small, test_proposals=(50, 8))).eval()


@pytest.fixture(scope="module")
def fitted(squares):
    model = untrained()
    without, with_probe = fit_probe(model, *squares, SCHEDULE)
    assert without < 0.5 and with_probe == 1
    return model


def names_given(model, sample):
    batch, sizes = model.batch([torch.tensor(np.array(Image.open(sample.path))).permute(2, 0, 1) / 255])
    features, one = model.features(batch, sizes), torch.tensor([1])
    found = [model.detect(features, sizes, torch.tensor(box)[None, None], one) for box in BOXES]
    return tuple(model.config.classes[each.labels[0, 0] - 1] for each in found)


def test_it_names_what_the_head_cannot(fitted, squares, tmp_path):
    save_model(fitted, tmp_path / "model.safetensors")
    for model in (fitted, load_model(tmp_path), fused(fitted)):
        with torch.no_grad():
            assert all(names_given(model, sample) == sample.names for sample in squares[1].samples)


def test_with_no_held_out_images_it_is_kept(squares):
    model = untrained()
    assert fit_probe(model, squares[0], Dataset([]), SCHEDULE) is None
    assert all(names_given(model, sample) == sample.names for sample in squares[1].samples)


def test_it_is_removed_if_it_does_not_help_on_held_out_images(squares):
    model, (dataset, held_out) = untrained(), squares
    others = [tuple(COLOURS[COLOURS.index(name) - 1] for name in s.names) for s in held_out.samples]
    mislabelled = [replace(s, names=names) for s, names in zip(held_out.samples, others, strict=True)]
    fit_probe(model, dataset, Dataset(mislabelled), SCHEDULE)
    assert model.config.probe == "" and not any(name.startswith("probe") for name in model.state_dict())


def test_the_merged_map_is_the_classifier_applied_to_the_stacked_stages():
    probe, images = Probe("test_resnet", False, 3), torch.randn(1, 3, 64, 96)
    stacked = probe.stacked(images)
    weight, bias = torch.randn(3, stacked.shape[1]), torch.randn(3)
    probe.set_classifier(weight, bias)
    expected = torch.einsum("bchw,kc->bkhw", stacked, weight) + bias[:, None, None]
    torch.testing.assert_close(probe(images), expected, rtol=1e-4, atol=1e-4)


def test_a_continued_model_keeps_its_network_and_fits_it_anew(fitted, squares):
    two = Dataset([sample for sample in squares[0].samples if set(sample.names) <= {"blue", "red"}])
    model = continued_model(fitted, make_recipe(two, {}, init=fitted.config)[0])
    assert model.config.probe_zoom == 0 and model.probe.channels == 2
    torch.testing.assert_close(model.probe.body.state_dict(), fitted.probe.body.state_dict())


def test_which_runs_download_one(squares):
    dataset, learnt = squares[0], ModelConfig.default(COLOURS)
    one_class = Dataset([replace(sample, names=("a", "a")) for sample in dataset.samples])
    assert make_recipe(dataset, {})[0].probe == DEFAULT_PROBE
    assert make_recipe(dataset, {}, init=ModelConfig.default(COLOURS[:2]))[0].probe == DEFAULT_PROBE
    assert not make_recipe(dataset, {}, init=learnt)[0].probe
    assert not make_recipe(one_class, {})[0].probe
    assert not any(
        make_recipe(dataset, {key: value})[0].probe for key, value in (("probe", ""), ("from_scratch", True))
    )


def test_a_run_that_is_stopped_in_its_closing_steps_ends_with_the_same_probe(
    rcnn, squares, tmp_path, monkeypatch
):
    samples = [sample for part in squares for sample in part.samples]
    rows = [
        ",".join(map(str, [sample.path.name, name, *box]))
        for sample in samples
        for name, box in zip(sample.names, BOXES, strict=True)
    ]
    (data := samples[0].path.with_name("labels.csv")).write_text(
        "\n".join(["filename,class,xmin,ymin,xmax,ymax", *rows])
    )
    options = "--split all --from-scratch --trunk test_resnet --probe test_resnet"
    options += " --min-size 88 --steps 12 --device cpu"

    def interrupt(*_):
        raise KeyboardInterrupt

    for step in ("training.probing._fit_classifier", "evaluate.validator.fit_thresholds"):
        with monkeypatch.context() as patch:
            patch.setattr(f"detector.{step}", interrupt)
            status, _, err = rcnn("train", data, "--out", tmp_path, "--resume", *options.split())
        assert (status, "step 12 is saved" in err) == (130, True)
    assert rcnn("train", "--out", tmp_path, "--resume", "--device", "cpu")[0] == 0
    assert rcnn("train", data, "--out", tmp_path / "whole", *options.split())[0] == 0
    resumed, whole = load_model(tmp_path), load_model(tmp_path / "whole")
    assert resumed.config == whole.config and whole.config.probe_zoom and whole.config.thresholds
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
