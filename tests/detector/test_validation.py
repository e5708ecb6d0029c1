"""Scoring during a run, the weights that it keeps, and how long it is."""

import copy
import csv
import itertools
import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from detector.data import Dataset, Sample, read_split
from detector.data.fingerprints import fingerprints
from detector.demo.scenes import write_scenes
from detector.evaluate import validator as validation
from detector.model.file import load_model
from detector.training import loop
from detector.training.batches import Batches
from detector.training.config import TrainConfig
from detector.training.optimizer import Optimizer
from detector.training.recipe import make_recipe
from detector.training.run_folder import Run, load_run
from detector.training.validation import Plan, plan_scoring

QUICK = ["--from-scratch", "--trunk", "test_resnet", "--min-size", 48, "--steps", 4]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("few")
    write_scenes(root, {"train": 3, "val": 2, "test": 1})
    return root


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    """Makes a data set of any length from one image."""
    Image.new("RGB", (640, 480)).save(path := tmp_path_factory.mktemp("many") / "a.png")
    sample = Sample(path, (480, 640), np.array([[0, 0, 40, 40]], np.float32), ("a",), np.zeros(1, bool))
    return lambda count: Dataset([sample] * count)


@pytest.mark.parametrize("averaging", [0, 0.9])
@pytest.mark.parametrize(("scores", "kept"), [((0.6, 0.5), 0), ((0.5, 0.5), 1), ((0.5, 0.6), 1)])
def test_the_best_weights_are_kept_across_a_stop(model, data, tmp_path, stops, scores, kept, averaging):
    shown = []

    def scorer(candidate, _):
        assert not candidate.training
        shown.append(copy.deepcopy(candidate.state_dict()))
        return {"map50": 1.0, "score": scores[len(shown) - 1]}

    dataset, held_out = read_split(data, "train"), read_split(data, "val")
    config = TrainConfig(steps=4, scoring=0.1, averaging=averaging)
    plan = Plan(held_out, [2, 4], chooses=True)
    stops[2] = stops.ctrl_c
    with pytest.raises(KeyboardInterrupt):
        loop.train(model, dataset, config, Run(tmp_path), (plan, scorer))
    for _ in range(2):  # the second finds no step left
        run, model, _ = load_run(tmp_path)
        loop.train(model, dataset, config, run, (plan, scorer))
        torch.testing.assert_close(model.state_dict(), shown[kept], rtol=0, atol=0)
        assert model.chosen_on == fingerprints(held_out.samples)
    latest = load_run(tmp_path)[1].head.fc7.weight
    assert torch.equal(latest, shown[1]["head.fc7.weight"]) == (not averaging)


def test_scoring_changes_no_step_and_averaging_needs_no_val(model, data):
    def weights(validation=None, **settings):
        trained = copy.deepcopy(model)
        loop.train(trained, read_split(data, "train"), TrainConfig(steps=4, **settings), None, validation)
        return trained.head.fc7.weight

    # The first round scores best, but the plan says that it cannot tell.
    scores = itertools.cycle([1.0, 0.0])
    scored = (Plan(read_split(data, "val"), [2, 4]), lambda *_: {"map50": 0.0, "score": next(scores)})
    plain, averaged = weights(), weights(averaging=0.9)
    assert torch.equal(weights(scored, scoring=0.1), plain)
    assert torch.equal(weights(scored, scoring=0.1, averaging=0.9), averaged)
    assert not torch.equal(plain, averaged)


def test_the_average_follows_the_weights_and_leaves_integers_alone(model):
    model.register_buffer("indices", torch.arange(1000))
    optimizer = Optimizer(model, TrainConfig(averaging=0.9))
    for step, value, mean in ((0, 10, 10), (9, 20, 15), (1000, 25, 16)):
        model.head.fc7.bias.data.fill_(value)
        optimizer.average(step)
        assert optimizer.snapshot().head.fc7.bias[0].item() == pytest.approx(mean)
    assert torch.equal(optimizer.snapshot().indices, model.indices)


def test_the_score_rewards_finding_and_tight_boxes(model, many, monkeypatch):
    def score(*box):
        found = {"boxes": torch.tensor([box]).float(), "labels": torch.tensor([1]), "scores": torch.ones(1)}
        monkeypatch.setattr(validation, "detect", lambda *_: found)
        return validation.Validator().figures(model, many(1))["score"]

    model.config = replace(model.config, classes=("a",))
    assert 1 == score(0, 0, 40, 40) > score(0, 0, 40, 25) > score(0, 0, 40, 10) == 0


def test_a_run_logs_its_scores_and_eval_says_what_chose_the_weights(rcnn, data, tmp_path):
    status, _, err = rcnn("train", data, "--out", tmp_path, *QUICK)
    rows = list(csv.DictReader((tmp_path / "scores.csv").read_text().splitlines()))
    assert (status, [row["step"] for row in rows]) == (0, ["2", "3", "4"][-len(rows) :])
    assert "the last weights will be kept" in err and "fitted the thresholds on 2 images of 'val'" in err
    assert re.search(r"expected to take about \d+ \w+ more", err)
    for split, chose in (("test", False), ("val", True)):
        _, out, err = rcnn("eval", tmp_path, data, "--split", split, "--json")
        figures = json.loads(out)
        assert (figures["held_out"], figures["chose_weights"], "chose the model's" in err) == (
            True,
            chose,
            chose,
        )
    assert figures["map50"] == pytest.approx(float(rows[-1]["map50"]), abs=1e-5)
    assert rcnn("train", data, "--out", tmp_path, *QUICK, "--overwrite", "--split", "all")[0] == 0
    assert not (tmp_path / "scores.csv").exists() and not load_model(tmp_path).chosen_on


def test_a_run_that_diverges_is_not_scored_into_a_crash(rcnn, data, tmp_path):
    status, _, err = rcnn("train", data, "--out", tmp_path, *QUICK, "--steps", 3, "--learning-rate", 1e9)
    assert (status, "diverged" in err) == (1, True)


def test_scoring_costs_the_same_however_large_val_is(many):
    def plan(images, processes=1, **options):
        batches = Batches(many(200), *make_recipe(many(200), options, processes))
        rare = replace(many(1).samples[0], names=("rare",))
        scored, steps, chooses = plan_scoring(Dataset([*many(images).samples, rare]), batches, processes)
        assert (steps[-1], scored.classes) == (batches.config.steps, ("a", "rare"))
        return len(scored.samples), steps, chooses

    count, *rounds = plan(5000, steps=1500)
    assert (count, *rounds) == plan(2000, steps=1500) and 200 < count < 1000 and rounds == [[1500], False]
    assert plan(4, steps=1500) == (5, list(range(150, 1501, 150)), False)
    count, steps, chooses = plan(50, steps=3000)
    assert (count, steps[-2:], chooses) == (51, [2700, 3000], True) and len(steps) < 10
    assert plan(5000, 4)[0] == pytest.approx(4 * plan(5000)[0], rel=0.1)
    assert plan(5000, steps=10**6)[0] < 1000
    assert min(plan(4, steps=1500, method="alternating")[1]) > 1125


def test_the_default_schedule_grows_with_the_images_and_is_shared_by_the_processes(many):
    def schedule(images, processes=1, **options):
        config = make_recipe(many(images), options, processes)[1]
        return config.steps, config.learning_rate

    steps, rate = schedule(50)
    assert schedule(600) == (steps, rate)
    assert schedule(3000) == (4 * steps, rate)
    assert schedule(3000, 4) == (steps, 2 * rate)
    assert schedule(3000, 4, learning_rate=0.5) == (steps, 0.5)
    assert schedule(3000, 4, steps=77) == (77, rate)
    assert schedule(50, 1000)[0] == 100
    assert schedule(3000, 4, preset="paper") == (70_000, 0.001)


def test_the_length_is_foretold_from_the_early_steps(monkeypatch, capsys):
    clock = iter([0, *range(8, 100, 2)])
    monkeypatch.setattr(loop.time, "monotonic", lambda: next(clock))
    steps = loop._timed(iter(range(604)), 604, scoring=0.1)
    assert [next(steps) for _ in range(5)] == [0, 1, 2, 3, 4]
    assert "about 22 minutes more" in capsys.readouterr().err
    assert list(steps) == list(range(5, 604))


@pytest.mark.parametrize("method", ["joint", "alternating"])
def test_a_part_of_another_name_is_trained(model, data, method):
    model.gain = torch.nn.Parameter(torch.ones(()))
    model.head.fc7.register_forward_hook(lambda *given: given[2] * model.gain)
    loop.train(model, read_split(data, "train"), TrainConfig(steps=4, method=method, weight_decay=0))
    assert model.gain != 1
