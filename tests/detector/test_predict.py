"""Scale, tiles and crowds, with a stand-in whose right answer is known."""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from detector import detect
from detector.data import Dataset, Sample
from detector.model.config import ModelConfig
from detector.model.inputs import InputConfig
from detector.model.selection import best_detections
from detector.predict import draw, tiles
from detector.predict.draw import draw_detections
from detector.predict.inference import examine
from detector.predict.scale import candidates
from detector.training import batches
from detector.training.config import TrainConfig
from detector.training.recipe import make_recipe
from detector.training.sizing import training_scale
from roiops import box_iou

TILE_INPUTS = InputConfig(scale=1.0, size_scales=(1.0, 1.0), longest_side=32.0)


class Blobs(torch.nn.Module):
    """Finds each bright blob, a cut one too. It is surest of those of 32 pixels if it is `choosy`."""

    def __init__(self, monkeypatch, choosy=True, best=0.99, **inputs):
        super().__init__()
        self.config = ModelConfig(("a",), min_size=256, max_size=512, inputs=replace(TILE_INPUTS, **inputs))
        self.choosy, self.best, self.shapes = choosy, best, []
        monkeypatch.setattr(tiles, "detect_all", Blobs.detect_all)

    def detect_all(self, pixels, _):
        self.shapes.append(pixels.shape[1:])
        stats = cv2.connectedComponentsWithStats((pixels[0] > 0.5).byte().numpy())[2][1:, :4]
        corners, sides = torch.from_numpy(stats).float().split(2, dim=1)
        scores = self.best * (-self.choosy * (sides.amax(dim=1) / 32).log() ** 2).exp()
        labels = torch.ones(len(scores), dtype=torch.int64)
        order = scores.argsort(descending=True)
        return {
            "boxes": torch.cat([corners, corners + sides], 1)[order],
            "labels": labels,
            "scores": scores[order],
        }


def field(width, height, side, pitch):
    """Squares on a slanted grid, so that they meet any seam in every way."""
    image, boxes = Image.new("L", (width, height)), []
    for row, y in enumerate(range(3, height - side - pitch // 3, pitch)):
        for column, x in enumerate(range(3 + 7 * row % pitch, width - side, pitch)):
            top = y + 5 * column % (pitch - side - 4)
            boxes.append((x, top, x + side, min(top + side, height)))
            image.paste(255, boxes[-1])
    return image, torch.tensor(boxes).float()


def assert_each_found_once(found, truth, iou=0.8):
    boxes = found["boxes"][found["scores"] >= 0.5]
    assert len(boxes) == len(truth)
    assert box_iou(truth, boxes).amax(dim=1).min() > iou


@pytest.mark.parametrize(
    ("side", "pitch", "scale"), [(32, 51, 1), (20, 37, 1.6), (400, 470, 1), (900, 1010, 0.9)]
)
def test_an_object_on_a_seam_is_found_once_and_whole(monkeypatch, side, pitch, scale):
    model = Blobs(monkeypatch, choosy=False, longest_side=side * scale)
    image, truth = field(1500 + 2 * side, 1300 + side, side, pitch)
    assert_each_found_once(detect(model, image, scale=scale), truth, 0.9)
    assert len(model.shapes) >= 4


def test_tiles_are_bounded_aligned_and_cover_the_image():
    for margin in (64, 320, tiles.MAX_MARGIN):
        for length in (1, 1024, 1025, 1700, 12801):
            spans = tiles.spans(length, 1024, margin)
            assert [0, *(s.core_stop for s in spans)] == [*(s.core_start for s in spans), length]
            assert all(s.start % tiles.GRID == 0 and 0 < s.stop - s.start <= 1700 for s in spans)


@pytest.mark.parametrize(
    ("size", "side", "pitch", "scale"),
    [
        ((1200, 1000), 32, 150, 1),
        ((2400, 2000), 32, 1300, 1),
        ((960, 768), 96, 200, 1 / 3),
        ((1280, 1024), 64, 200, 0.5),
        ((160, 128), 32, 50, 1),
        ((160, 128), 16, 40, 2),
    ],
    ids=["wider", "wider and sparse", "sharper", "both", "narrower", "coarser"],
)
def test_an_image_of_another_size_is_seen_at_the_scale_of_its_objects(monkeypatch, size, side, pitch, scale):
    image, truth = field(*size, side, pitch)
    found, used = examine(Blobs(monkeypatch), image.convert("RGB"))
    assert used == pytest.approx(scale, rel=0.27)
    assert_each_found_once(found, truth)


def test_a_low_threshold_is_not_taken_for_a_wrong_scale(monkeypatch):
    model = Blobs(monkeypatch, best=0.3)
    model.config = replace(model.config, thresholds=(0.1,))
    assert examine(model, field(960, 768, 96, 200)[0].convert("RGB"))[1] == pytest.approx(1 / 3)


@pytest.mark.parametrize(
    ("inputs", "size", "scale", "shape"),
    [
        ({}, (330, 270), None, (256, 313)),
        ({"scale": None}, (1200, 1000), None, (256, 307)),
        ({"scale": 2.0}, (600, 500), 0.5, (500, 600)),
        ({}, (1200, 1000), "fit", (256, 307)),
        ({"fixed_scale": True, "size_scales": (0.256, 2.0)}, (1200, 1000), None, (1000, 1200)),
    ],
)
def test_a_known_scale_takes_one_pass(monkeypatch, inputs, size, scale, shape):
    model = Blobs(monkeypatch, **inputs)
    detect(model, Image.new("L", size), scale)
    assert model.shapes == [shape]


@pytest.mark.parametrize("scale", [0, -1, float("nan"), "wide"])
def test_a_scale_must_be_positive(model, scale):
    with pytest.raises(ValueError, match="scale must be"):
        detect(model.eval(), Image.new("L", (9, 9)), scale)


@pytest.mark.parametrize(("score", "thresholds"), [(0.9, ()), (0.2, (0.15, 0.6, 0.6))])
@pytest.mark.parametrize(("proposals", "objectness"), [(10, 5), (50, -5)], ids=["likely", "doubted"])
def test_no_limit_cuts_a_crowd(model, monkeypatch, proposals, objectness, score, thresholds):
    """Every anchor is an object here, and none overlaps another."""

    def believe(self, features, sizes, proposals, counts, **limits):
        scores = torch.full((*proposals.shape[:2], 1), score)
        return best_detections(proposals[:, :, None], scores, sizes, replace(self.config, **limits))

    limits = {"test_proposals": (200, proposals), "max_detections": 20, "thresholds": thresholds}
    sizes = {"anchor_sizes": (12.0,), "aspect_ratios": (1.0,), "min_size": 640, "max_size": 640}
    model = type(model)(replace(model.config, **limits, **sizes)).eval()
    monkeypatch.setattr(type(model), "detect", believe)
    torch.nn.init.constant_(model.rpn.objectness.bias, objectness)
    assert len(detect(model, Image.new("L", (640, 640)))["scores"]) == (640 // model.trunk.stride) ** 2


def samples_of(*sizes_and_sides):
    return [
        Sample(Path(f"{n}.png"), size, np.float32([[0, 0, side, side]]), ("a",), np.zeros(1, bool))
        for n, (size, side) in enumerate(sizes_and_sides)
    ]


@pytest.mark.parametrize(
    "samples",
    [
        samples_of(((3000, 4000), 20)),
        samples_of(((300, 9000), 20)),
        samples_of(((256, 320), 20), ((256, 320), 20), ((3000, 4000), 20)),
        samples_of(((256, 320), 20), ((512, 640), 40), ((2560, 3200), 200)),
    ],
    ids=["large", "strip", "wider fields", "sharper pictures"],
)
def test_training_shows_objects_at_one_visible_size(samples):
    config = make_recipe(Dataset(samples), {"steps": 1})[0]
    sides = [sample.boxes[0, 2] * training_scale(config, sample) for sample in samples]
    assert 24 <= min(sides) <= max(sides) <= 1.05 * min(sides) <= 64
    assert config.anchor_sizes[-1] == pytest.approx(sides[0], rel=0.1)
    forced = make_recipe(Dataset(samples), {"steps": 1, "min_size": 9000})[0]
    assert all(min(s.size) * training_scale(forced, s) == pytest.approx(9000) for s in samples[1:])


def test_each_size_that_was_trained_on_takes_one_pass_and_others_get_trials(monkeypatch):
    sizes = [(256, 320), (256, 320), (256, 320), (600, 800), (1500, 2000)]
    model = Blobs(monkeypatch)
    model.config = make_recipe(Dataset(samples_of(*((size, 32) for size in sizes))), {"steps": 1})[0]
    for size in sizes:
        detect(model, Image.new("L", size[::-1]))
    assert model.shapes == sizes
    assert len(candidates(model.config, (400, 500))) > 1
    model.num_heads, model.shapes = 6, []  # as a transformer's layers have
    detect(model, Image.new("L", (2000, 1500)))
    assert max(map(max, model.shapes)) <= 1024 + tiles.GRID


def test_a_large_image_is_decoded_once_for_several_crops(monkeypatch):
    dataset, read = Dataset(samples_of(*[((3000, 4000), 20)] * 11)), []
    config, schedule = make_recipe(dataset, {})
    assert schedule.steps >= 0.9 * TrainConfig.steps
    blank = Image.new("RGB", (4000, 3000))
    monkeypatch.setattr(batches, "read_image", lambda path, _: read.append(path) or blank)
    crops = batches.Batches(dataset, config, replace(schedule, batch_size=1))
    for number in range(11 * batches.MAX_CROPS):
        crops[number]
    assert sorted(read) == sorted(sample.path for sample in dataset.samples)


@pytest.mark.parametrize("pitch", [26, 300])
def test_outlines_and_captions_leave_small_objects_visible(pitch):
    image = Image.new("RGB", (4000, 3000))
    corners = torch.cartesian_prod(torch.arange(6), torch.arange(6)) * pitch + 100
    boxes = torch.cat([corners, corners + 20], dim=1)
    found = {"boxes": boxes.float(), "labels": torch.ones(36).long(), "scores": torch.ones(36)}
    draw_detections(image, found, ["cell"])
    drawn = np.asarray(image.getchannel(2)) > 0
    for x1, y1, x2, y2 in boxes.tolist():
        assert drawn[y1:y2, x1].all()
        assert drawn[y1 + 1 : y2, x1 + 1 : x2].mean() <= 0.15
    assert drawn[88:97, 100:140].any()


def test_a_caption_is_compared_only_with_its_neighbours(monkeypatch):
    touched, compared = draw._Taken._touched, []

    def counting(self, box):
        cells = touched(self, box)
        compared.append(sum(map(len, cells)))
        return cells

    monkeypatch.setattr(draw._Taken, "_touched", counting)
    corners = torch.cartesian_prod(torch.arange(20), torch.arange(20)) * 50.0
    found = {"boxes": torch.cat([corners, corners + 20], dim=1), "labels": torch.ones(400).long()}
    draw_detections(Image.new("RGB", (1000, 1000)), found, ["cell"])
    assert 0 < max(compared) < 40
