import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from detector import demo
from detector.data import read_split
from detector.report import output_names
from roiops import box_iou


def test_training_learns_and_eval_prints_only_json(trained, scenes):
    command = [sys.executable, "-m", "detector", "eval", trained, scenes, "--split", "test", "--json"]
    result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert list(result["ap50"]) == ["cross", "disc", "triangle"]
    assert result["map50"] == pytest.approx(sum(result["ap50"].values()) / 3)
    assert 0.6 < result["map50"] <= 1
    assert result["images"] == 12


def test_eval_matches_classes_by_name(rcnn, trained, scenes, tmp_path):
    data = shutil.copytree(scenes, tmp_path / "data")
    for path in (data / "Annotations").iterdir():
        path.write_text(path.read_text().replace("cross", "plus"))
    before = json.loads(rcnn("eval", trained, scenes, "--json")[1])["ap50"]
    _, out, err = rcnn("eval", trained, data, "--json")
    assert json.loads(out)["ap50"] == before | {"cross": None, "plus": 0}
    assert "which score 0: plus" in err
    assert f"disc      {before['disc']:.3f}" in rcnn("eval", trained, data)[1]


def test_detect_draws_and_lists_the_objects(rcnn, trained, scenes, tmp_path):
    samples = read_split(scenes, "test").samples
    assert rcnn("detect", trained, *(sample.path for sample in samples), "--out", tmp_path)[0] == 0
    records = json.loads((tmp_path / "detections.json").read_text())
    right = 0
    for record in records:
        (sample,) = (sample for sample in samples if sample.path.name == record["image_id"])
        x, y, width, height = record["bbox"]
        iou = box_iou(torch.tensor([[x, y, x + width, y + height]]), torch.from_numpy(sample.boxes))[0]
        right += bool(iou.max() > 0.5 and sample.names[iou.argmax()] == record["category"])
        drawn, given = (np.array(Image.open(p), float) for p in (tmp_path / sample.path.name, sample.path))
        assert abs(drawn - given)[int(y) : int(y + height), int(x)].mean() > 10
    assert right > len(records) / 2 > 3
    assert min(record["score"] for record in records) >= 0.5


def test_detect_keeps_two_inputs_of_one_name_and_goes_on_past_a_broken_one(rcnn, trained, tmp_path):
    paths = [tmp_path / "one/a.png", tmp_path / "broken.jpg", tmp_path / "two/a.png"]
    for path, side in ((paths[0], 30), (paths[2], 50)):
        path.parent.mkdir()
        Image.new("LA", (side, side)).save(path)
    paths[1].write_text("text")
    for _ in range(2):
        status, _, err = rcnn("detect", trained, *paths, "--out", tmp_path / "out")
        assert status == 1
        assert "broken.jpg: not an image" in err
        drawings = {path.name: Image.open(path).width for path in (tmp_path / "out").glob("*.png")}
        assert drawings == {"a.png": 30, "a-2.png": 50}


def test_a_numbered_name_never_takes_another_images_own():
    paths = map(Path, ["x/a.jpg", "y/A.JPG", "a-2.jpg", "scan"])
    assert output_names(list(paths)) == ["a.jpg", "A-3.JPG", "a-2.jpg", "scan.png"]


def test_detect_never_overwrites_a_photograph(rcnn, trained, scenes, tmp_path):
    original = scenes / "JPEGImages/test_0000.jpg"
    (tmp_path / "photos").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "photos")
    photo = shutil.copy(original, tmp_path / "photos")
    assert "would overwrite" in rcnn("detect", trained, original, "--out", tmp_path / "photos")[2]
    assert rcnn("detect", trained, original.with_stem("test_0001"), "--out", tmp_path / "photos")[0] == 0
    for image, out in ((photo, "photos"), (photo, "link"), (original, "photos")):
        status, _, err = rcnn("detect", trained, image, "--out", tmp_path / out)
        assert (status, "would overwrite" in err) == (1, True)
    assert Path(photo).read_bytes() == original.read_bytes()


def test_mistakes_get_a_message(rcnn, trained, scenes, tmp_path):
    out = tmp_path / "out"
    for words, message in (
        (["train", tmp_path / "none", "--out", out], "none: no such folder"),
        (["train", tmp_path, "--out", out], "not a PASCAL VOC folder"),
        (["eval", trained, scenes, "--split", "val", "--json"], "the splits are test, train, all"),
        (["eval", tmp_path / "none", scenes], "none: no such file"),
        (["eval", trained, scenes, "--device", "cuda:99"], "cannot use cuda:99"),
        (["detect", trained, tmp_path / "none.jpg", "--out", out], "none.jpg: cannot read"),
    ):
        status, printed, err = rcnn(*words)
        assert (status, printed) == (1, "")
        assert message in err
    assert list(out.iterdir()) == []


def test_the_demo_runs_twice(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(demo, "SCENES", {"train": 8, "test": 2})
    for _ in range(2):
        assert demo.main(["--out", str(tmp_path), "--steps", "2"]) == 0
        assert "mAP50" in capsys.readouterr().out
    written = sorted(path.name for path in (tmp_path / "detections").glob("[!.]*"))
    assert written == ["detections.json", "test_0000.jpg", "test_0001.jpg"]
