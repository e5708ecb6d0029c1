"""Class names in letters that the usual font lacks. Matplotlib's STIX has one such letter."""

from pathlib import Path

import matplotlib
import pytest
import torch
from matplotlib import font_manager
from PIL import Image

from detector.data import Dataset, Sample
from detector.evaluate import evaluate, plots
from detector.predict.draw import draw_detections
from detector.predict.fonts import font_file

STIX = str(Path(matplotlib.get_data_path(), "fonts/ttf/STIXGeneral.ttf"))
FOUND = {"boxes": torch.tensor([[20.0, 40, 180, 180]]), "labels": torch.tensor([1]), "scores": torch.ones(1)}


@pytest.fixture(autouse=True)
def installed(monkeypatch, tmp_path):
    (broken := tmp_path / "broken.ttf").write_text("no font")
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [str(broken), STIX])
    font_file.cache_clear()
    yield
    font_file.cache_clear()


def drawn(name):
    image = Image.new("RGB", (200, 200))
    draw_detections(image, FOUND, [name])
    return image.tobytes()


def test_a_caption_takes_an_installed_font_that_has_its_letters(capsys):
    assert drawn("の") != drawn("class 1")
    assert font_file("の") == STIX
    assert "DejaVuSans" in font_file("кот")
    assert not capsys.readouterr().err


def test_with_no_such_font_a_caption_is_the_label_and_the_user_is_told_once(capsys):
    assert drawn("猫") == drawn("猫") == drawn("class 1")
    assert capsys.readouterr().err.count("no installed font can write the class 猫") == 1


def test_a_plot_takes_that_font_too():
    sample = Sample(Path("a.jpg"), (200, 200), FOUND["boxes"].numpy(), ("の",), torch.tensor([False]).numpy())
    result = evaluate(lambda _: FOUND, Dataset([sample]), ["の"], coco=False)
    assert b"STIXGeneral" in plots.render(plots.draw_confusion, result, "val", "pdf", "us")
