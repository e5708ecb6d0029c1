import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from faster_coco_eval import COCO
from PIL import Image

import detector
from detector import demo
from detector.cli import main
from detector.data import read_split
from detector.data.images import read_image, to_tensor
from detector.demo.scenes import write_scenes
from detector.evaluate import evaluate
from detector.model.file import load_model, save_model
from detector.predict.folder import output_names
from roiops import box_iou


@pytest.fixture(scope="module")
def trained(scenes, tmp_path_factory):
    """The file of a model that `rcnn train` has fitted to the scenes. All its tests are in this file,
    so that only one worker trains it."""
    out = tmp_path_factory.mktemp("run")
    options = "--from-scratch --trunk test_resnet --min-size 112 --device cpu"
    options += " --batch-size 2 --steps 250"
    assert main(["train", str(scenes), "--out", str(out), *options.split()]) == 0
    return out / "model.safetensors"


def test_training_learns_and_eval_prints_only_json(rcnn, trained, scenes):
    result = json.loads(rcnn("eval", trained, scenes, "--split", "test", "--json")[1])
    assert list(result["ap50"]) == ["cross", "disc", "triangle"]
    assert result["map50"] == pytest.approx(sum(result["ap50"].values()) / 3)
    assert 0.6 < result["map50"] <= 1
    assert result["images"] == 12


@torch.no_grad()
def test_boxes_are_in_the_pixels_of_each_given_image(trained, scenes):
    image = read_image(read_split(scenes, "test").samples[0].path)
    images = [to_tensor(image), to_tensor(image.resize((image.width * 3, image.height * 3)))]
    small, large = load_model(trained)(images)
    assert box_iou(small["boxes"][:1] * 3, large["boxes"]).max() > 0.8


def test_detection_takes_three_lines_and_importing_the_package_is_light(trained, scenes):
    found = detector.detect(detector.load_model(trained), str(scenes / "JPEGImages/test_0000.jpg"))
    assert found["scores"][0] > 0.5
    subprocess.run(
        [sys.executable, "-c", "import sys, detector; assert 'torch' not in sys.modules"], check=True
    )


def test_compress_halves_the_layers_and_keeps_most_of_the_accuracy(rcnn, trained, scenes, tmp_path):
    path = tmp_path / "new/small.safetensors"
    status, out, _ = rcnn("compress", trained.parent, "--out", path)
    assert status == 0
    assert re.search(r"before .* MB .* ms\nafter .* MB .* ms", out)
    whole, small = load_model(trained), load_model(path)
    for name in ("fc6", "fc7"):
        counts = [sum(w.numel() for w in getattr(m.head, name).parameters()) for m in (whole, small)]
        assert counts[1] <= counts[0] / 2
    dataset = read_split(scenes, "test")
    assert evaluate(small, dataset).map50 >= evaluate(whole, dataset).map50 - 0.01
    for words, message in (
        ([path], "--overwrite"),
        ([trained, "--overwrite"], "is the model to compress"),
        ([tmp_path / "b", "--ranks", 8, 257], "fc7 must be from 1 to 256"),
    ):
        status, _, err = rcnn("compress", trained, "--out", *words)
        assert status == 1
        assert message in err


def test_eval_matches_classes_by_name(rcnn, trained, scenes, tmp_path):
    data = shutil.copytree(scenes, tmp_path / "data")
    for path in (data / "Annotations").iterdir():
        path.write_text(path.read_text().replace("cross", "plus"))
    before = json.loads(rcnn("eval", trained, scenes, "--json")[1])["ap50"]
    _, out, err = rcnn("eval", trained, data, "--json")
    assert json.loads(out)["ap50"] == before | {"cross": None, "plus": 0}
    assert "which score 0: plus" in err
    assert re.search(rf"disc +{before['disc']:.3f}", rcnn("eval", trained, data)[1])


def test_detect_draws_and_lists_the_objects(rcnn, trained, scenes, tmp_path):
    samples = read_split(scenes, "test").samples
    assert rcnn("detect", trained, *(sample.path for sample in samples), "--out", tmp_path)[0] == 0
    records = json.loads((tmp_path / "detections.json").read_text())
    right = 0
    for record in records:
        (sample,) = (sample for sample in samples if str(sample.path) == record["file"])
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
        (["train", tmp_path, "--out", out], "found no PASCAL VOC XML"),
        (["eval", trained, scenes, "--split", "val", "--json"], "the splits are test, train, all"),
        (["eval", tmp_path / "none", scenes], "none: no such file"),
        (["eval", trained, scenes, "--device", "cuda:99"], "cannot use cuda:99"),
        (["detect", trained, tmp_path / "none.jpg", "--out", out], "none.jpg: cannot read"),
    ):
        status, printed, err = rcnn(*words)
        assert (status, printed) == (1, "")
        assert message in err
    assert list(out.iterdir()) == []


@pytest.fixture
def untrained(model, tmp_path):
    model.config = replace(model.config, category_ids=(0, 7, 90), max_detections=30)
    save_model(model, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_detect_gives_results_that_coco_loads(rcnn, untrained, tmp_path):
    photos = tmp_path / "photos"
    for name in ("a/0042.jpg", "b/7.PNG"):
        (photos / name).parent.mkdir(parents=True)
        Image.new("RGB", (40, 30), "red").save(photos / name)
    (photos / "._7.png").write_text("litter")
    truth = {
        "images": [{"id": 5, "file_name": "a/0042.jpg"}, {"id": 9, "file_name": "7.png"}],
        "categories": [{"id": 3, "name": "disc"}, {"id": 4, "name": "cross"}],
        "annotations": [],
    }
    (tmp_path / "truth.json").write_text(json.dumps(truth))
    results = photos / "found/detections.json"

    def ids(*options):
        assert rcnn("detect", untrained, photos, "--out", results.parent, "--min-score", 0, *options)[0] == 0
        records = json.loads(results.read_text())
        return {r["drawing"]: r["image_id"] for r in records}, {
            r["category"]: r["category_id"] for r in records
        }

    images, categories = ids()
    assert images == {"0042.jpg": 42, "7.PNG": 7}
    assert categories.items() <= {"cross": 0, "disc": 7, "triangle": 90}.items()
    images, categories = ids("--coco", tmp_path / "truth.json")
    assert images == {"0042.jpg": 5, "7.PNG": 9}
    assert categories.items() <= {"cross": 4, "disc": 3, "triangle": 7}.items()
    assert set(COCO(truth).loadRes(str(results)).imgToAnns) == {5, 9}

    Image.new("RGB", (40, 30)).save(photos / "c.png")
    assert ids()[0] == {"0042.jpg": 5, "7.PNG": 9, "c.png": 10}
    status, _, err = rcnn(
        "detect", untrained, photos, "--out", results.parent, "--coco", tmp_path / "truth.json"
    )
    assert (status, "c.png: not listed" in err) == (1, True)


def test_class_names_stay_text_and_training_images_are_called_so(rcnn, untrained, tmp_path):
    data = tmp_path / "data"
    (data / "train").mkdir(parents=True)
    Image.new("RGB", (40, 30)).save(data / "train/a.png")
    (data / "train/a.txt").write_text("0 .5 .5 .5 .5\n1 .5 .5 .5 .5")
    (data / "classes.txt").write_text("_$\\oops$\n\x1b[2Jred")
    status, out, err = rcnn("eval", untrained, data, "--plot", tmp_path / "plots/pr.svg")
    assert status == 0
    assert "'train' is not held out" in err
    assert "_$\\oops$  0.000" in (tmp_path / "plots/pr.svg").read_text()
    for text in (out, err, rcnn("inspect", data)[1]):
        assert ("\x1b" in text, "\\x1b[2Jred" in text) == (False, True)
    assert json.loads(rcnn("eval", untrained, data, "--json")[1])["held_out"] is False
    assert "would overwrite" in rcnn("eval", untrained, data, "--plot", data / "train/a.png")[2]


def test_inspect_counts_each_image_once_and_needs_no_torch(tmp_path):
    write_scenes(tmp_path, {"train": 3, "test": 1})
    shutil.copy(tmp_path / "ImageSets/Main/train.txt", tmp_path / "ImageSets/Main/trainval.txt")
    (tmp_path / "ImageSets/Main/disc_train.txt").write_text("train_0000 -1\ntrain_0001  1")
    item = "<object><name>{}</name><difficult>{}</difficult><bndbox>{}</bndbox></object>"
    box = "<xmin>1</xmin><ymin>1</ymin><xmax>{}</xmax><ymax>9</ymax>"
    objects = [item.format(n, d, box.format(x)) for n, d, x in (("a", 0, 999), ("b", 1, 9), ("c", 0, 1))]
    for path in (tmp_path / "Annotations").iterdir():
        path.write_text(f"<annotation>{''.join(objects)}</annotation>")
    (tmp_path / "JPEGImages/train_0002.jpg").write_text("text")
    command = [sys.executable, "-X", "importtime", "-m", "detector", "inspect", tmp_path, "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert {"numpy", "torch"} & set(done.stderr.split()) == {"numpy"}
    summary = json.loads(done.stdout)
    assert done.returncode == 1
    assert (summary["images"], summary["boxes"], summary["ignored_boxes"]) == (3, {"a": 3}, {"b": 3})
    assert (summary["empty_boxes"], summary["clipped_boxes"]) == (3, 3)
    assert {name: one["images"] for name, one in summary["splits"].items()} == {
        "test": 1,
        "train": 2,
        "trainval": 2,
    }
    assert summary["errors"] == [f"{tmp_path}/JPEGImages/train_0002.jpg: not an image in a known format"]


def test_the_demo_runs_twice(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(demo, "SCENES", {"train": 4, "test": 2})
    for _ in range(2):
        assert demo.main(["--out", str(tmp_path), "--steps", "1"]) == 0
        assert "mAP50" in capsys.readouterr().out
    written = sorted(path.name for path in (tmp_path / "detections").glob("[!.]*"))
    assert written == ["counts.csv", "detections.json", "test_0000.jpg", "test_0001.jpg"]
