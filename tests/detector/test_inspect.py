"""What `rcnn inspect` tells before training."""

import json
import shutil

from PIL import Image

from detector.data import read_training_data
from detector.demo.scenes import write_scenes
from detector.training.recipe import make_recipe


def test_unlabelled_images_take_one_line(rcnn, tmp_path):
    write_scenes(tmp_path, {"train": 2})
    for i in range(50):
        Image.new("L", (1, 1)).save(tmp_path / f"spare{i}.png")
    (line,) = (line for line in rcnn("inspect", tmp_path)[1].splitlines() if "spare" in line)
    assert "skipped 50 images with no annotation" in line and line.endswith("and 47 others")
    assert len(json.loads(rcnn("inspect", tmp_path, "--json")[1])["unlabelled_files"]) == 50


def test_copies_of_training_images_are_told(rcnn, tmp_path):
    write_scenes(tmp_path, {"train": 3, "test": 2})
    assert "not held out" not in rcnn("inspect", tmp_path)[1]
    shutil.copy(tmp_path / "JPEGImages/train_0001.jpg", tmp_path / "JPEGImages/test_0000.jpg")
    assert "'test' is not held out: a model that is trained on 1 of its 2" in rcnn("inspect", tmp_path)[1]


def test_the_scale_and_schedule_are_those_of_training(rcnn, tmp_path):
    write_scenes(tmp_path, {"train": 3, "test": 2})
    config, schedule = make_recipe(read_training_data(tmp_path)[0], {})
    shown = json.loads(rcnn("inspect", tmp_path, "--json")[1])["training"]
    assert (shown["min_size"], shown["steps"]) == (config.min_size, schedule.steps)
    text = rcnn("inspect", tmp_path)[1]
    assert f"short side of {config.min_size}" in text and f"{schedule.steps} steps" in text
