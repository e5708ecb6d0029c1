from pathlib import Path

import numpy as np
import pytest
import torch
from faster_coco_eval import COCO, COCOeval_faster

from detector.data import Dataset, Sample
from detector.evaluate import evaluate

A, B, INSIDE_B = [0, 0, 10, 10], [20, 0, 60, 40], [20, 0, 30, 10]


def found(boxes, labels):
    scores = torch.linspace(0.9, 0.5, len(boxes))
    return {"boxes": torch.tensor(boxes), "labels": torch.tensor(labels), "scores": scores}


def one_image(crowd):
    flags = np.array([False, True])
    return Dataset([Sample(Path("x"), (99, 99), np.float32([A, B]), ("a", "a"), flags, flags & crowd)])


@pytest.mark.parametrize(
    ("crowd", "first", "expected"), [(True, INSIDE_B, 1), (False, INSIDE_B, 0.5), (True, B, 1), (False, B, 1)]
)
def test_a_crowd_covers_what_is_inside_it_and_a_difficult_box_only_its_match(crowd, first, expected):
    result = evaluate(lambda path: found([first, A], [1, 1]), one_image(crowd), ["a"])
    assert [result.map50, result.map50_11point, result.coco["ap"]] == pytest.approx([expected] * 3)
    assert result.coco["ap_large"] is None


@pytest.mark.parametrize("detections", [found([A], [1]), found([], [])])
def test_the_wrong_class_or_no_box_finds_nothing(detections):
    result = evaluate(lambda path: detections, one_image(False), ["b", "a"])
    assert result.ap50 == result.ap50_11point == result.coco_ap == {"b": None, "a": 0}


def test_coco_ap_is_that_of_the_library_used_in_the_usual_way():
    rng = np.random.default_rng(0)
    samples, outputs, truth, results = [], {}, [], []
    for image in range(12):
        xywh = rng.integers(8, 160, (6, 4)).astype(np.float32)
        labels, crowd = rng.integers(1, 4, 6), rng.random(6) < 0.2
        areas = xywh[:, 2:].prod(axis=1) / 2
        guesses = np.tile(xywh, (3, 1)) + rng.integers(-6, 7, (18, 4)).astype(np.float32)
        guessed, scores = np.where(rng.random(18) < 0.8, np.tile(labels, 3), 1), rng.random(18, np.float32)
        boxes, ours = (np.hstack([b[:, :2], b[:, :2] + b[:, 2:]]) for b in (xywh, guesses))
        names = tuple("abc"[label - 1] for label in labels)
        samples.append(Sample(Path(str(image)), (400, 400), boxes, names, crowd, crowd, areas))
        outputs[samples[-1].path] = found(ours, guessed) | {"scores": torch.tensor(scores)}
        for box, label, flag, area in zip(*(x.tolist() for x in (xywh, labels, crowd, areas)), strict=True):
            record = {"image_id": image, "category_id": label, "bbox": box, "area": area}
            truth.append(record | {"id": len(truth) + 1, "iscrowd": int(flag)})
        for box, label, score in zip(guesses.tolist(), guessed.tolist(), scores.tolist(), strict=True):
            results.append({"image_id": image, "category_id": label, "bbox": box, "score": score})
    ids = [{"id": i} for i in range(12)]
    coco = COCO({"images": ids, "annotations": truth, "categories": ids[1:4]})
    scorer = COCOeval_faster(coco, coco.loadRes(results), "bbox")
    scorer.run()
    figures = evaluate(outputs.get, Dataset(samples), "abc").coco
    assert list(figures.values()) == pytest.approx(list(scorer.stats[:6]))
    assert 0.1 < figures["ap"] < 0.9
