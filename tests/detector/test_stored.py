"""Files of older releases. `version_N/` holds what was written in format N, and the scenes it read."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from detector import detect, load_model

VERSION_1, VERSION_2 = (Path(__file__).parent / f"version_{number}" for number in (1, 2))


def rows(path):
    return np.genfromtxt(path, delimiter=",", skip_header=1)


@pytest.mark.parametrize("stored", [VERSION_1, VERSION_2], ids=["1", "2"])
@pytest.mark.parametrize(
    "load",
    [
        lambda stored: load_model(stored / "checkpoint.safetensors"),
        lambda stored: torch.load(stored / "module.pickle", weights_only=False),
    ],
    ids=["file", "pickle"],
)
def test_a_model_gives_the_detections_that_it_gave(load, stored):
    model = load(stored)
    for name, given in json.loads((stored / "detections.json").read_text()).items():
        found = detect(model, stored / "scenes/JPEGImages" / name)
        assert found["labels"][:5].tolist() == given["labels"]
        for key in ("boxes", "scores"):
            torch.testing.assert_close(found[key][:5], torch.tensor(given[key]), rtol=1e-3, atol=1e-3)


def resume(rcnn, stored, out):
    for path in (stored / "checkpoint.safetensors", *stored.glob("*.csv")):
        shutil.copy(path, out)  # the logs are of the whole run, and resuming cuts them back
    status, _, notes = rcnn("train", stored / "scenes", "--out", out, "--resume", "--device", "cpu")
    assert status == 0
    np.testing.assert_allclose(rows(out / "losses.csv"), rows(stored / "losses.csv"), rtol=0.02, atol=1e-3)
    assert load_model(out).config == load_model(stored / "checkpoint.safetensors").config
    return notes


def test_a_run_of_version_1_resumes_as_it_would_have_gone_on(rcnn, tmp_path):
    assert "resuming after step 150 of 152" in resume(rcnn, VERSION_1, tmp_path)


def test_a_run_of_version_2_scores_as_planned_and_ends_with_its_best_weights(rcnn, tmp_path):
    notes = resume(rcnn, VERSION_2, tmp_path)
    assert "resuming after step 248 of 250" in notes and "chose the weights of step 179" in notes
    assert "2 images of 'val' will be scored 7 times" in notes
    np.testing.assert_allclose(rows(tmp_path / "scores.csv"), rows(VERSION_2 / "scores.csv"), atol=0.02)
    before = load_file(VERSION_2 / "checkpoint.safetensors")
    for name, weight in load_file(tmp_path / "model.safetensors").items():
        assert torch.equal(weight, before[f"extra/best.{name}"])


def test_a_results_folder_of_version_2_is_added_to(rcnn, tmp_path):
    images = shutil.copytree(VERSION_2 / "scenes", tmp_path / "scenes") / "JPEGImages"
    out = shutil.copytree(VERSION_2 / "results", tmp_path / "results")
    again, new = images / "test_0000.jpg", images / "train_0001.jpg"
    assert rcnn("detect", VERSION_2 / "checkpoint.safetensors", again, new, "--out", out)[0] == 0
    assert sorted(path.name for path in out.glob("*.jpg")) == [again.name, "train_0000.jpg", new.name]
    before, after = (json.loads((f / "detections.json").read_text()) for f in (VERSION_2 / "results", out))
    after = [record for record in after if record["drawing"] != new.name]
    for old, record in zip(before, after, strict=True):
        assert all(record[key] == old[key] for key in ("image_id", "category_id", "drawing"))
        assert [*record["bbox"], record["score"]] == pytest.approx([*old["bbox"], old["score"]], abs=0.02)


def test_a_run_of_version_2_resumes_on_corrected_boxes_but_not_on_other_images(rcnn, tmp_path):
    stored = Path(shutil.copytree(Path(__file__).parent / "version_2", tmp_path / "stored"))
    words = "train", stored / "scenes", "--out", stored, "--resume", "--device", "cpu"
    labels = stored / "scenes/Annotations/train_0000.xml"
    labels.write_text(re.sub(r"<xmin>[^<]*", "<xmin>1", labels.read_text(), count=1))
    status, _, notes = rcnn(*words)
    assert status == 0 and "goes on with them as they are read now" in notes
    image = stored / "scenes/JPEGImages/train_0000.jpg"
    image.write_bytes(image.read_bytes() + b"edited")
    status, _, notes = rcnn(*words)
    assert status == 1 and "training images or boxes" in notes
