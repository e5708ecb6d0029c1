"""The folder that `rcnn detect` adds to. A stand-in finds as many objects as an image's first pixel says."""

import csv
import errno
import hashlib
import json
import os
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from detector import detect
from detector.data import read_split
from detector.data.images import is_drawing
from detector.predict import folder, tiles


@pytest.fixture
def run(rcnn, model, monkeypatch, tmp_path):
    def detect_all(model, pixels, source):
        count = source.getpixel((0, 0))[0]
        boxes = torch.tensor([[1.0, 1, 9, 9]]).repeat(count, 1)
        return {"boxes": boxes, "labels": torch.ones(count).long(), "scores": torch.full([count], 0.9)}

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tiles, "detect_all", detect_all)
    monkeypatch.setattr("detector.cli.detect.load_model", lambda *_: model)
    monkeypatch.setattr("detector.cli.detect.fused", lambda model: model)
    return lambda *words, out="out": rcnn("detect", "model", *words, "--out", out)


def image(name, count):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (40, 30), count).save(name)
    return name


def rows(out="out"):
    with open(f"{out}/counts.csv", encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def totals(out="out"):
    return [(row["file"], int(row["total"])) for row in rows(out)]


def listed(*keys):
    return [tuple(r[key] for key in keys) for r in json.loads(Path("out/detections.json").read_text())]


def test_runs_add_up_and_a_repeated_image_replaces_its_own_entry(run):
    assert run(image("mon/a.png", 2), image("mon/b.png", 0))[0] == 0
    assert "they list 3 images" in run(image("tue/a.png", 1))[1]
    assert totals() == [("mon/a.png", 2), ("mon/b.png", 0), ("tue/a.png", 1)]
    assert run(image("tue/../mon/a.png", 1))[0] == 0
    assert totals() == [("tue/../mon/a.png", 1), ("mon/b.png", 0), ("tue/a.png", 1)]
    assert listed("image_id", "drawing") == [(1, "a.png"), (3, "a-2.png")]
    assert sorted(path.name for path in Path("out").glob("*.png")) == ["a-2.png", "a.png", "b.png"]


def test_numbered_names_never_share_an_id(run):
    for name in ("mon/7.png", "tue/7.png", "tue/3.png"):
        run(image(name, 1))
    assert listed("image_id") == [(7,), (8,), (3,)]


def test_one_relative_name_from_two_folders_is_two_images(run, monkeypatch, tmp_path):
    for day in ("mon", "tue"):
        monkeypatch.chdir(Path(image(tmp_path / day / "a.png", 1)).parent)
        run("a.png", out="../out")
        (tmp_path / day / "a.png").unlink()
    assert [row["drawing"] for row in rows("../out")] == ["a.png", "a-2.png"]


def test_a_project_may_move(run):
    run(image("old/a.png", 1), out="old/out")
    shutil.move("old", "new")
    run("new", out="new/out")
    assert totals("new/out") == [("new/a.png", 1)]


def test_two_models_keep_their_classes_apart(run, model):
    run(image("a.png", 1))
    model.config = replace(model.config, classes=("star", "disc", "total"))
    run(image("b.png", 2))
    assert listed("category", "category_id") == [("cross", 1), ("star", 4), ("star", 4)]
    cells = [(row["cross"], row["star"], row["total (class)"], row["total"]) for row in rows()]
    assert cells == [("1", "", "", "1"), ("", "2", "0", "2")]


def test_each_page_is_an_image(run):
    tifffile.imwrite("stack.tif", np.uint8([np.full((30, 40), count) for count in (2, 0)]))
    for _ in range(2):
        assert run("stack.tif")[0] == 0
        pages = [(row["page"], row["total"], row["drawing"]) for row in rows()]
        assert pages == [("1", "2", "stack-page1.png"), ("2", "0", "stack-page2.png")]


def test_the_users_text_stays_text(run, model):
    model.config = replace(model.config, classes=("=1+1", "細胞;@é", 'a,"b"\n'))
    run(image("-x/+é.png", 1).replace("-x", "./-x"))
    assert Path("out/counts.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    assert list(rows()[0].items()) == [
        ("file", "'-x/+é.png"),
        ("'=1+1", "1"),
        ("細胞;@é", "0"),
        ('a,"b"\\n', "0"),
        ("total", "1"),
        ("drawing", "'+é.png"),
    ]


@pytest.mark.parametrize("name", ["counts.csv", "detections.json", "a.png"])
def test_a_file_that_the_user_changed_is_kept(run, name):
    run(image("a.png", 1))
    with open(f"out/{name}", "ab") as file:
        file.write(b"mine")
    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    status, _, err = run("a.png")
    assert (status, f"{name}: the results would overwrite" in err) == (1, True)
    assert before == {path: path.read_bytes() for path in Path("out").iterdir()}
    Path("out", name).unlink()
    run(image("b.png", 0))
    assert totals() == [("a.png", 1), ("b.png", 0)]


def test_a_folder_of_release_0_1_is_added_to(run):
    image("photos/a.png", 2), image("photos/none.png", 0)
    written = [image("out/a.png", 200), image("out/none.png", 201), "out/detections.json"]
    record = {"image_id": 1, "category_id": 2, "category": "disc", "file": "photos/a.png", "drawing": "a.png"}
    Path(written[-1]).write_text(json.dumps([record]))
    digests = [hashlib.sha256(Path(name).read_bytes()).hexdigest() for name in written]
    Path("out/.rcnn-outputs").write_text("\n".join(digests) + "\n")
    assert "skipped 2 drawings" in run(image("new/a.png", 1), "out")[2]
    assert totals() == [("photos/a.png", 1), ("none.png", 0), ("new/a.png", 1)]
    assert listed("image_id", "category_id") == [(1, 2), (2, 1)]
    assert is_drawing(Path("out/a.png"))
    run("photos")
    assert totals() == [("photos/a.png", 2), ("photos/none.png", 0), ("new/a.png", 1)]


def test_results_in_a_labelled_folder_neither_hide_it_nor_join_it(run):
    for name in ("data/monday/a", "data/tuesday/b"):
        image(f"{name}.png", 1)
        Path(f"{name}.txt").write_text("0 .5 .5 .5 .5")
    Path("data/classes.txt").write_text("cell")
    assert run("data/monday", out="data/tuesday")[0] == 0
    dataset = read_split("data", "all")
    assert [sample.path.as_posix() for sample in dataset.samples] == [
        "data/monday/a.png",
        "data/tuesday/b.png",
    ]
    assert not any("skipped" in note for note in dataset.notes)
    run("data", "data/tuesday/a.png", out="data/found")
    assert totals("data/found") == [("data/monday/a.png", 1), ("data/tuesday/b.png", 1)]


def test_each_class_has_its_threshold_and_a_box_counts_once(run, model, monkeypatch):
    found = {
        "boxes": torch.tensor([[1.0, 1, 9, 9], [20, 1, 29, 9], [1, 1, 9, 9], [40, 1, 49, 9]]),
        "labels": torch.tensor([1, 1, 2, 3]),
        "scores": torch.tensor([0.9, 0.7, 0.6, 0.3]),
    }
    monkeypatch.setattr(tiles, "detect_all", lambda *_: found)

    def scores(*options):
        assert run(image("a.png", 0), *options)[0] == 0
        return [score for (score,) in listed("score")]

    assert scores() == [0.9, 0.7, 0.6]
    model.config = replace(model.config, thresholds=(0.8, 0.5, 0.3), cross_class_nms=0.7)
    assert scores() == [0.9, 0.3]
    assert [rows()[0][name] for name in model.config.classes] == ["1", "0", "1"]
    assert detect(model, "a.png", counted=True)["scores"].tolist() == pytest.approx([0.9, 0.3])
    assert len(detect(model, "a.png")["scores"]) == 4
    assert scores("--min-score", 0.5) == [0.9, 0.7]
    assert scores("--min-score", 0.01) == [0.9, 0.7, 0.6, 0.3]


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_run_that_is_stopped_lists_what_it_has_drawn(run, monkeypatch, name):
    number, detect_all = getattr(signal, name), tiles.detect_all

    def stopping(model, pixels, source):
        if source.getpixel((0, 0))[0] == 3:
            assert callable(signal.getsignal(number))  # or it would end the tests
            signal.raise_signal(number)
        return detect_all(model, pixels, source)

    monkeypatch.setattr(tiles, "detect_all", stopping)
    before = signal.signal(number, signal.default_int_handler if name == "SIGINT" else signal.SIG_DFL)
    try:
        assert run(*(image(f"{count}.png", count) for count in (1, 2, 3, 4)))[0] == 130
    finally:
        signal.signal(number, before)
    assert totals() == [("1.png", 1), ("2.png", 2)]
    assert sorted(path.name for path in Path("out").glob("*.png")) == ["1.png", "2.png"]


def test_a_file_that_fails_at_any_step_is_named_and_the_rest_are_done(run, monkeypatch):
    long, detect_all = f"{'n' * 250}.tif", tiles.detect_all
    tifffile.imwrite(long, np.zeros((2, 30, 40), np.uint8))
    Image.new("L", (17000, 16)).save("m.webp", "PNG")

    def failing(model, pixels, source):
        if source.getpixel((0, 0))[0] == 9:
            raise MemoryError
        return detect_all(model, pixels, source)

    monkeypatch.setattr(tiles, "detect_all", failing)
    status, _, err = run(long, "m.webp", image("huge.png", 9), image("a.png", 1))
    assert status == 1 and all(f"  {name}: " in err for name in (long, "m.webp", "huge.png"))
    assert totals() == [("a.png", 1)]


@pytest.mark.parametrize(
    ("write", "name"),
    list(enumerate(["b.png", ".rcnn-results", ".rcnn-outputs", "detections.json", "counts.csv"])),
)
def test_a_full_disk_is_named_and_the_folder_still_works(run, monkeypatch, write, name):
    run(image("a.png", 1))
    writes = iter(range(write))

    def fsync(_):
        if next(writes, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as full:
        full.setattr(os, "fsync", fsync)
        status, _, err = run(image("b.png", 2))
    assert (status, name in err, "No space" in err) == (1, True, True)
    for _ in range(2):
        assert run("b.png")[0] == 0
    assert totals() == [("a.png", 1), ("b.png", 2)]


def test_a_ledger_with_a_line_that_was_cut_off_still_serves(run):
    run(image("a.png", 1))
    ledger = Path("out/.rcnn-outputs")
    ledger.write_text(f"0123abc{ledger.read_text()}4567")
    for _ in range(2):
        assert run(image("b.png", 2))[0] == 0


def test_namesakes_are_numbered_in_linear_time(monkeypatch):
    folded = []
    monkeypatch.setattr(folder, "fold", lambda name: folded.append(name) or name)
    assert folder.output_names([Path("image.png")] * 500)[-1] == "image-500.png"
    assert len(folded) < 10 * 500
