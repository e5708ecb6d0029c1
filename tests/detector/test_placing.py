"""Boxes on images that were turned or resized, and the previews that show them."""

import json

import numpy as np
import pytest
from PIL import Image

from detector.data import read_split
from detector.data.images import read_image

BOX = (10, 20, 50, 36)


def add(root, name, orientation=1, size=(120, 80), declared=(120, 80), box=BOX):
    image = Image.new("L", (120, 80))
    image.paste(255, box)
    exif = Image.Exif()
    exif[0x0112] = orientation
    image.resize(size, Image.Resampling.NEAREST).save(root / f"{name}.png", exif=exif)
    shapes = [{"label": "a", "shape_type": "rectangle", "points": [box[:2], box[2:]]}]
    content = {"shapes": shapes, "imageWidth": declared[0], "imageHeight": declared[1]}
    (root / f"{name}.json").write_text(json.dumps(content))


def assert_on_their_objects(root):
    for sample in read_split(root, "all").samples:
        np.testing.assert_allclose(sample.boxes, [read_image(sample.path).getbbox()], atol=0.5)


def notes(root):
    return "\n".join(read_split(root, "all").notes)


def test_one_quarter_turn_tells_that_the_tool_ignored_every_orientation(tmp_path):
    for orientation in range(1, 9):
        add(tmp_path, f"o{orientation}", orientation)
    assert_on_their_objects(tmp_path)


def test_a_box_that_fits_only_the_stored_pixels_is_turned(tmp_path):
    add(tmp_path, "a", 6, declared=(0, 0), box=(90, 20, 110, 36))
    assert_on_their_objects(tmp_path)


def test_an_orientation_that_nothing_settles_is_named(tmp_path):
    add(tmp_path, "a", 3)
    add(tmp_path, "b", 6)
    (tmp_path / "b.json").unlink()
    (tmp_path / "b.txt").write_text("0 .5 .5 .2 .2")
    assert "a.json and 1 other: the image has an EXIF orientation" in notes(tmp_path)


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("size", [(240, 160), (96, 64), (60, 40)])
def test_boxes_are_resized_with_their_image(tmp_path, size, orientation):
    add(tmp_path, "a", orientation, size)
    assert_on_their_objects(tmp_path)
    assert "resized since labelling" in notes(tmp_path)


@pytest.mark.parametrize("declared", [(60, 40), (1200, 800), (80, 120), (121, 80)])
def test_a_size_that_the_boxes_contradict_is_not_believed(tmp_path, declared):
    for i, box in enumerate([BOX, (90, 50, 110, 70), (5, 5, 20, 20)]):
        add(tmp_path, f"a{i}", declared=declared, box=box)
    assert_on_their_objects(tmp_path)


def test_another_shape_is_named(tmp_path):
    add(tmp_path, "a", size=(200, 200))
    assert "cropped, rotated or resized to another shape" in notes(tmp_path)


def test_a_preview_shows_dim_objects_and_leaves_the_data_as_it_was(rcnn, tmp_path):
    add(tmp_path, "a")
    values = np.where(np.array(Image.open(tmp_path / "a.png")), 330, 180).astype(np.uint16)
    Image.fromarray(values).save(tmp_path / "a.png")
    (tmp_path / "a.preview.png").write_text("the user's")
    before = rcnn("inspect", tmp_path, "--json")[1]
    for _ in range(2):
        assert rcnn("inspect", tmp_path, "--json", "--preview", tmp_path)[:2] == (0, before)
    assert sorted(path.name for path in tmp_path.glob("*.png")) == [
        "a.png",
        "a.preview.png",
        "a.preview2.png",
    ]
    assert (tmp_path / "a.preview.png").read_text() == "the user's"
    drawn = np.array(Image.open(tmp_path / "a.preview2.png")).astype(int)
    scale = len(drawn) / 80

    def at(x, y):
        return drawn[round(y * scale), round(x * scale)]

    assert scale > 1 and (at(30, 30) - at(100, 70)).min() > 100
    assert np.ptp(at(10, 30)) > 50  # the outline has a colour
