"""Selective search, on a small scene so that it is quick."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from PIL import Image, ImageDraw

from detector import selective_search
from detector.errors import DetectorError
from detector.selective_search import cache_folder, search, search_all
from roiops import box_iou

OBJECTS = [(30, 40, 130, 120), (200, 90, 300, 210)]


@pytest.fixture(autouse=True)
def small_and_apart(monkeypatch, tmp_path):
    monkeypatch.setattr(selective_search, "SIDE", 96)
    monkeypatch.setenv("ROIOPS_CACHE", str(tmp_path / "cache"))


def scene(colours=("red", "blue")):
    image = Image.new("RGB", (320, 240), "white")
    for box, colour in zip(OBJECTS, colours, strict=True):
        ImageDraw.Draw(image).rectangle(box, colour)
    return image


def test_it_finds_the_objects_in_the_images_own_pixels():
    boxes = search(scene())
    assert (box_iou(torch.tensor(OBJECTS), boxes).amax(dim=1) > 0.8).all()
    assert boxes.amax(dim=0)[2:].tolist() == [320, 240]


def test_the_result_repeats_with_and_without_the_cache():
    first, *others = (search(scene(), cached=cached) for cached in (False, False, True, True))
    assert len(first) > 5
    assert all(torch.equal(first, other) for other in others)


def test_the_cache_goes_by_content_and_not_by_name(tmp_path):
    paths = [tmp_path / "a.png", tmp_path / "b.png"]
    with mock.patch.object(selective_search, "_regions", wraps=selective_search._regions) as searched:
        scene().save(paths[0])
        search_all(paths[:1])
        paths[0].rename(paths[1])
        search(paths[1])
        assert searched.call_count == 1
        scene(("green", "black")).save(paths[0])
        search_all(paths)
        assert searched.call_count == 2


@pytest.mark.parametrize("length", [0, 20, 140])
def test_a_damaged_entry_is_made_again(length):
    expected = search(scene())
    (entry,) = cache_folder().iterdir()
    entry.write_bytes(entry.read_bytes()[:length])
    assert torch.equal(search(scene()), expected)


@pytest.mark.parametrize("size", [(1, 1), (900, 1), (2, 700)])
def test_a_sliver_of_one_colour_is_one_box(size):
    assert search(Image.new("L", size)).tolist() == [[0, 0, *size]]


@pytest.mark.parametrize("opencv", [None, SimpleNamespace()], ids=["absent", "without contrib"])
def test_the_error_names_the_extra(monkeypatch, opencv):
    monkeypatch.setitem(sys.modules, "cv2", opencv)
    with pytest.raises(DetectorError, match="pip install opencv-contrib-python-headless"):
        search_all([])
