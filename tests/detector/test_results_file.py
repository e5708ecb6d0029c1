"""`rcnn eval` on a COCO results file."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from faster_coco_eval import COCO, COCOeval_faster
from PIL import Image

STORED = Path(__file__).parent / "version_2"
BOX = [10, 10, 40, 30]
CATEGORIES = [{"id": 3, "name": "dog"}, {"id": 7, "name": "cat"}]


def write_coco(folder, ids, annotations=None):
    """An image for each id. By default each holds one cat."""
    folder.mkdir(parents=True, exist_ok=True)
    images = [{"id": n, "file_name": f"{folder.name}-{i}.png"} for i, n in enumerate(ids)]
    for image in images:
        Image.new("L", (200, 200)).save(folder / image["file_name"])
    annotations = annotations or [{"image_id": n, "category_id": 7, "bbox": BOX} for n in ids]
    content = {"images": images, "annotations": annotations, "categories": CATEGORIES}
    (folder / "_annotations.coco.json").write_text(json.dumps(content))
    return content


@pytest.fixture
def score(rcnn, tmp_path):
    def run(records, data, *options):
        """The figures, or the refusal."""
        whole = [{"category_id": 7, "bbox": BOX, "score": 0.9} | record for record in records]
        (tmp_path / "results.json").write_text(json.dumps(whole))
        status, out, err = rcnn("eval", tmp_path / "results.json", data, "--json", *options)
        return err if status else json.loads(out)

    return run


def test_the_figures_are_those_of_the_coco_protocol(score, tmp_path):
    rng, ids = np.random.default_rng(0), [30, 4, 100, 9, 12, 0]
    truth, results = [], []
    for image in ids * 5:
        box, category = rng.integers(20, 90, 4), int(rng.choice([3, 7]))
        record = {"image_id": image, "category_id": category, "bbox": box.tolist()}
        truth.append(
            record | {"id": len(truth) + 1, "area": int(box[2:].prod()), "iscrowd": int(box[0] < 26)}
        )
        for _ in range(3):  # with scores of one digit, so that many tie
            moved = (box + rng.integers(-9, 10, 4)).tolist()
            results.append(record | {"bbox": moved, "score": round(rng.random(), 1)})
    coco = COCO(write_coco(tmp_path / "data", ids, truth))
    figures = score(results, tmp_path / "data")
    scorer = COCOeval_faster(coco, coco.loadRes(results), "bbox")
    scorer.run()
    assert (figures["split"], figures["held_out"]) == ("all", None)
    assert [-1 if ap is None else ap for ap in figures["coco"].values()] == pytest.approx(scorer.stats[:6])
    assert 0.1 < figures["coco"]["ap"] < 0.9


def test_the_ids_choose_the_split_unless_the_splits_share_them(score, tmp_path):
    for data, test_ids in ((tmp_path / "apart", [5, 6, 7]), (tmp_path / "shared", [0, 1, 2])):
        write_coco(data / "valid", [0, 1])
        write_coco(data / "test", test_ids)
    two, three = ([{"image_id": n} for n in range(count)] for count in (2, 3))
    assert score(two, tmp_path / "apart")["split"] == "val"
    assert "none of its images is in 'test'" in score(two, tmp_path / "apart", "--split", "test")
    assert "image_id 2 is no image" in score(three, tmp_path / "apart")
    assert "name the split" in score(two, tmp_path / "shared")
    assert score(two, tmp_path / "shared", "--split", "val")["map50"] == 1
    assert "image_id 2 is no image of 'val'" in score(three, tmp_path / "shared", "--split", "val")


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"image_id": "1"}, 1),
        ({"image_id": 1.0, "category_id": 7.0}, 1),
        ({"image_id": "data-0"}, 1),
        (
            {"image_id": 99, "file_name": "C:\\photos\\data-0.png", "category_id": 0, "category_name": "cat"},
            1,
        ),
        ({"category_id": 3}, 0),
        ({"image_id": 0}, "image_id 0 is no image"),
        ({"category_id": 0}, "category_id 0 is no id"),
        ({"bbox": [1, 2, 3]}, "not a list of COCO results.*bbox"),
        ({"bbox": [9, 9, -3, 3]}, "x, y, width and height"),
        ({"score": float("nan")}, "finite score"),
    ],
)
def test_a_record_is_matched_or_refused(score, tmp_path, record, expected):
    write_coco(tmp_path / "data", [1])
    result = score([{"image_id": 1} | record], tmp_path / "data")
    assert re.search(expected, result) if isinstance(expected, str) else result["map50"] == expected


def test_labels_without_ids_are_matched_by_name(score, tmp_path):
    data = tmp_path / "data"
    data.mkdir()
    for name in ("007.png", "b.png"):
        Image.new("L", (99, 99)).save(data / name)
    rows = "filename,class,xmin,ymin,xmax,ymax\n007.png,cat,10,10,50,40\nb.png,{},10,10,50,40\n"
    (data / "labels.csv").write_text(rows.format("cat"))
    records = [{"image_id": 7}, {"image_id": "b.png", "score": 0.4}]
    assert [score(records, data, *more)["counts"]["recall"] for more in ([], ["--min-score", 0.4])] == [
        0.5,
        1,
    ]
    assert score([], data, "--split", "all")["map50"] == 0
    assert "image_id 1 is no image" in score([{"image_id": 1}], data)
    (data / "labels.csv").write_text(rows.format("dog"))
    assert "category_id 7 is no id" in score(records, data)
    assert score([record | {"category_id": "dog"} for record in records], data)["ap50"] == {
        "cat": 0,
        "dog": 0.5,
    }


def test_the_file_of_detect_gives_the_counts_that_eval_gives_for_its_model(rcnn, tmp_path):
    model, data = tmp_path / "model.safetensors", STORED / "scenes"
    assert rcnn("calibrate", STORED / "checkpoint.safetensors", data, "--out", model)[0] == 0
    assert rcnn("detect", model, data / "JPEGImages", "--out", tmp_path / "out")[0] == 0
    direct, listed = (
        json.loads(rcnn("eval", source, data, "--split", "val", "--json")[1])
        for source in (model, tmp_path / "out/detections.json")
    )
    assert direct["counts_by_class"] == listed["counts_by_class"] and direct["counts"]["reported"] > 5


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        ((0, 1), 1),
        ((1, 2, 3), 1),
        ((1, 2), "either of two classes"),
        ((0, 3), "is no id"),
        ((2,), "either of"),
    ],
)
def test_yolos_class_numbers_are_taken_where_one_way_to_count_fits(score, tmp_path, ids, expected):
    (data := tmp_path / "data").mkdir()
    Image.new("L", (100, 100)).save(data / "a.png")
    (data / "a.txt").write_text("1 .3 .25 .4 .3")
    (data / "classes.txt").write_text("zebra\ncat\ndog")
    boxes = [[70, 70, 9, 9], BOX, [80, 80, 9, 9]]
    records = [{"image_id": "a", "category_id": n, "bbox": box} for n, box in zip(ids, boxes, strict=False)]
    result = score(records, data)
    assert expected in result if isinstance(expected, str) else result["ap50"]["cat"] == expected


@pytest.mark.parametrize("min_score", [0.001, 0.1, 0.9])
def test_min_score_means_the_same_to_eval_and_to_detect(rcnn, tmp_path, min_score):
    model, data, option = tmp_path / "model.safetensors", STORED / "scenes", ["--min-score", min_score]
    assert rcnn("calibrate", STORED / "checkpoint.safetensors", data, "--out", model)[0] == 0
    notes = rcnn("detect", model, *data.glob("JPEGImages/val*"), "--out", tmp_path / "out", *option)[2]
    assert ("not for counting" in notes) == (min_score <= 0.01)
    direct, listed = (
        json.loads(rcnn("eval", source, data, "--split", "val", "--json", *more)[1])["counts"]
        for source, more in ((model, option), (tmp_path / "out/detections.json", []))
    )
    assert direct["reported"] == listed["reported"]
