"""The thresholds that a model reports at: how they are fitted, on which images, and what keeps them right."""

import json
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from detector import ModelConfig, load_model
from detector.data import Dataset, Sample, read_split
from detector.data.fingerprints import fingerprints, unseen
from detector.demo.scenes import write_scenes
from detector.evaluate import evaluate
from detector.evaluate.fitting import fit_cross_class_nms, fit_thresholds
from detector.training.validation import hold_out

STORED = Path(__file__).parent / "version_2"
QUICK = ["--from-scratch", "--trunk", "test_resnet", "--min-size", 48, "--steps", 2]


def boxes_at(places):
    return np.float32([[20 * place, 0, 20 * place + 10, 10] for place in places]).reshape(-1, 4)


def sample(names, boxes=None, path="x"):
    boxes = boxes_at(range(len(names))) if boxes is None else np.float32(boxes)
    return Sample(Path(path), (99, 9999), boxes, tuple(names), np.zeros(len(names), bool))


def simulated(seed, images, offsets, objects=4, gap=2.0):
    """Images of one class each. Objects outscore thrice as many false boxes by `gap` logits, on average."""
    rng, samples, detections = np.random.default_rng(seed), [], []
    for image in range(images):
        label = image % len(offsets)
        logits = rng.normal(offsets[label] - gap / 2, 1, 4 * objects) + gap * (
            np.arange(4 * objects) < objects
        )
        samples.append(sample([f"c{label}"] * objects, path=str(image)))
        found = {
            "boxes": torch.from_numpy(boxes_at(range(4 * objects))),
            "scores": torch.tensor(logits).sigmoid(),
        }
        detections.append(
            found | {"scores": found["scores"].float(), "labels": torch.full([4 * objects], label + 1)}
        )
    return detections, samples


def config(classes, **settings):
    return ModelConfig(tuple(f"c{i}" for i in range(classes)), **settings)


def scored(detections, samples, settings, thresholds):
    found = {each.path: one for each, one in zip(samples, detections, strict=True)}
    options = {"min_scores": thresholds, "cross_class_nms": settings.cross_class_nms}
    return evaluate(found.get, Dataset(samples), settings.classes, coco=False, **options)


@pytest.mark.parametrize(("offset", "gap"), [(2.5, 2.5), (-2, 0.7)], ids=["too sure", "weak and unsure"])
def test_both_f1_and_the_count_are_right_on_other_images(offset, gap):
    offsets = [offset] * 10
    thresholds = fit_thresholds(*simulated(0, 60, offsets, 6, gap), config(10))
    test = simulated(1, 60, offsets, 12, gap)
    result = scored(*test, config(10), thresholds)
    assert abs(result.counts.count_error) < 0.15 and result.counts.f1 > result.best.f1 - 0.05
    assert abs(scored(*test, config(10), None).counts.count_error) > 0.5


def test_a_class_leaves_the_common_threshold_as_far_as_its_examples_warrant():
    detections, samples = simulated(0, 122, [-1.4, 1.4, 1.4, 0, 0])
    keep = [i for i in range(122) if i % 5 in (0, 1, 3) or i == 2]  # c2 has one image, and c4 none
    low, high, rare, middle, absent = fit_thresholds(
        [detections[i] for i in keep], [samples[i] for i in keep], config(5)
    )
    assert low < 0.35 < 0.5 < middle < 0.7 < 0.8 < high
    assert absent == pytest.approx(middle, abs=0.1) and absent < rare < high - 0.05


def test_classes_that_differ_by_chance_alone_stay_near_one_threshold():
    thresholds = fit_thresholds(*simulated(0, 75, [0] * 25), config(25))
    assert max(thresholds) - min(thresholds) < 0.05


def test_a_threshold_lies_within_a_gap_and_a_useless_model_keeps_the_default():
    found = {"boxes": torch.from_numpy(boxes_at([0, 9])), "labels": torch.tensor([1, 1])}
    found["scores"] = torch.tensor([0.3, 0.02])
    assert 0.04 < fit_thresholds([found] * 50, [sample(["c0"])] * 50, config(1))[0] < 0.2
    assert fit_thresholds([found], [sample(["c0"], boxes_at([5]))], config(1)) == (0.5,)


def test_two_classes_on_one_box_are_counted_once():
    found = {"boxes": torch.from_numpy(boxes_at([0, 0, 1])), "labels": torch.tensor([1, 2, 2])}
    found["scores"] = torch.tensor([0.55, 0.45, 0.4])
    images = [found] * 20, [sample(["c0", "c1"])] * 20
    settings = config(2, cross_class_nms=0.5)
    counts = scored(*images, settings, fit_thresholds(*images, settings)).counts
    assert (counts.reported, counts.f1) == (40, 1)
    counts = scored(*images, config(2), [0.3, 0.3]).counts
    assert (counts.reported, counts.precision, counts.recall, counts.count_error) == (60, 2 / 3, 1, 0.5)


def test_the_count_allows_for_boxes_that_go_to_their_second_class():
    """Every class has a score on every box, and the first class outscores the others on most."""
    rng, samples, detections = np.random.default_rng(0), [], []
    for image in range(100):
        logits = torch.tensor(rng.normal([2, 0, 0, 0, 0], 0.5, (6, 5)), dtype=torch.float32)
        logits[:2, image % 5] += 0.7
        found = {"boxes": torch.from_numpy(boxes_at(np.arange(30) // 5)), "labels": torch.arange(30) % 5 + 1}
        detections.append(found | {"scores": logits.softmax(1).flatten()})
        samples.append(sample([f"c{image % 5}"] * 2, path=str(image)))
    settings = config(5, cross_class_nms=0.5)
    thresholds = fit_thresholds(detections, samples, settings)
    assert abs(scored(detections, samples, settings, thresholds).counts.count_error) < 0.1


@pytest.mark.parametrize(
    ("height", "overlapping", "expected"),
    [(10, 0, 0.5), (10, 2, 0.5), (10, 10, None), (3, 40, 0.5), (6.5, 10, 0.8)],
)
def test_the_labels_say_when_two_classes_may_share_a_box(height, overlapping, expected):
    double = sample("ab", [[0, 0, 10, 10], [0, 0, 10, height]])
    twice = sample("aa", [[0, 0, 10, 10]] * 2)
    assert (
        fit_cross_class_nms([sample("ab")] * 30 + [double] * overlapping + [twice] * 5 + [sample("")])
        == expected
    )


def test_few_images_are_held_out_with_their_copies_and_none_of_a_rare_class(tmp_path):
    rng, samples = np.random.default_rng(0), []
    for i in range(40):
        pixels = rng.integers(0, 250, (16, 16), np.uint8)
        for copy in range(2):
            Image.fromarray(pixels + copy).save(path := tmp_path / f"{i}-{copy}.png")
            samples.append(sample(["common" if i < 20 else f"rare{i}"], path=path))
    held = hold_out(Dataset(samples), frozenset())
    assert 4 <= len(held) <= 10 and Dataset(held).classes == ("common",)
    assert set(Counter(each.path.stem[:-2] for each in held).values()) == {2}
    assert hold_out(Dataset(samples), fingerprints(held[:2])) == held[2:]
    assert hold_out(Dataset(samples[:9]), frozenset()) == []


def test_a_run_without_val_holds_the_same_images_out_when_resumed(rcnn, tmp_path, stops):
    write_scenes(data := tmp_path / "data", {"train": 20, "test": 1})
    samples = read_split(data, "train").samples
    stops[1] = stops.ctrl_c
    assert rcnn("train", data, "--out", tmp_path / "a", *QUICK, "--steps", 3)[0] == 130
    status, out, err = rcnn("train", "--out", tmp_path / "a", "--resume")
    model = load_model(tmp_path / "a")
    held = unseen(samples, model.trained_on)
    assert (status, "AP on 'held out'" in out, f"{20 - len(held)} images in 'train'" in err) == (
        0,
        True,
        True,
    )
    assert 4 <= len(held) <= 8 and model.chosen_on == fingerprints(held)
    assert (len(model.config.thresholds), model.config.cross_class_nms) == (3, 0.5)
    assert rcnn("train", data, "--out", tmp_path / "b", *QUICK, "--no-hold-out")[0] == 0
    model = load_model(tmp_path / "b")
    assert model.config.thresholds and not unseen(samples, model.trained_on) and not model.chosen_on


def test_calibrate_changes_only_the_thresholds_and_replaces_nothing_unasked(rcnn, tmp_path):
    data, path = STORED / "scenes", tmp_path / "model.safetensors"
    checkpoint = shutil.copy(STORED / "checkpoint.safetensors", tmp_path)
    old = load_model(shutil.copy(checkpoint, path))
    for words, message in (
        ([tmp_path, data], "pass --overwrite"),
        ([checkpoint, data, "--overwrite"], "could not resume"),
        (
            [
                STORED.with_name("version_1") / "checkpoint.safetensors",
                STORED.with_name("version_1") / "scenes",
                "--out",
                path,
                "--overwrite",
            ],
            "none outside 'test'",
        ),
    ):
        status, _, err = rcnn("calibrate", *words)
        assert (status, message in err) == (1, True)
    assert path.read_bytes() == Path(checkpoint).read_bytes()

    def figures():
        return json.loads(rcnn("eval", path, data, "--split", "val", "--json")[1])

    before = figures()
    assert rcnn("calibrate", tmp_path, data, "--overwrite")[0] == 0
    new, after = load_model(path), figures()
    torch.testing.assert_close(new.state_dict(), old.state_dict(), rtol=0, atol=0)
    assert replace(new.config, thresholds=(), cross_class_nms=None) == old.config
    assert set(before["thresholds"].values()) == {0.5} and not before["chose_weights"]
    assert tuple(after["thresholds"].values()) == new.config.thresholds and after["chose_weights"]
    assert abs(after["counts"]["count_error"]) <= 0.11 < abs(before["counts"]["count_error"])


def test_compress_and_init_fit_the_thresholds_anew(rcnn, tmp_path):
    data, small, again = STORED / "scenes", tmp_path / "small.safetensors", tmp_path / "again.safetensors"
    start = ["--init", STORED / "checkpoint.safetensors", "--steps", 1]
    assert rcnn("train", data, "--out", tmp_path / "run", *start)[0] == 0
    first = load_model(tmp_path / "run").config.thresholds
    assert rcnn("compress", tmp_path / "run", "--out", small, "--ranks", 4, 4)[0] == 0
    assert rcnn("calibrate", small, data, "--out", again)[0] == 0
    assert load_model(small).config.thresholds == load_model(again).config.thresholds != first

    fewer = shutil.copytree(data, tmp_path / "fewer")
    for labels in fewer.glob("Annotations/*"):
        labels.write_text(labels.read_text().replace("cross", "disc"))
    assert rcnn("train", fewer, "--out", tmp_path / "next", "--init", tmp_path / "run", "--steps", 1)[0] == 0
    assert len(load_model(tmp_path / "next").config.thresholds) == 2
    assert load_model(tmp_path / "next/checkpoint.safetensors").config.thresholds == ()
