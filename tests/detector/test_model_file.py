import json
import os

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from detector.errors import DetectorError
from detector.model.file import load_model, save_model


@pytest.fixture
def path(model, tmp_path):
    save_model(model, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def rewrite(path, weights=None, settings=None, **changes):
    with safe_open(path, "pt") as file:
        header = file.metadata() | changes
    header["config"] = json.dumps(json.loads(header["config"]) | (settings or {}))
    other = path.with_name("other.safetensors")
    save_file(load_file(path) | (weights or {}), other, header)
    return other


def test_a_loaded_model_detects_the_same(model, path):
    loaded = load_model(path.parent)
    images = [torch.rand(3, 90, 120)]
    assert loaded.config == model.config
    torch.testing.assert_close(loaded(images), model.eval()(images), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": "4"}, "format version 4.*newer roiops"),
        ({"format": "pt"}, "not a model written by"),
        ({"settings": {"colour": 1}}, "unknown settings: colour"),
        ({"settings": {"min_size": "big"}}, "got `str`.*min_size"),
        ({"settings": {"trunk": "hf-hub:timm/resnet18"}}, "must be a timm model name"),
        ({"settings": {"head_width": 8}}, "head.fc6.weight is missing or is not"),
        ({"weights": {"head.fc7.bias": torch.full((16,), torch.nan)}}, "head.fc7.bias is not finite"),
    ],
)
def test_a_foreign_newer_or_damaged_file_is_explained(path, changes, message):
    with pytest.raises(DetectorError, match=f"other.safetensors: .*{message}"):
        load_model(rewrite(path, **changes))


def test_a_cut_or_pickled_file_is_refused(model, path):
    path.write_bytes(path.read_bytes()[:-100])
    torch.save(model.state_dict(), path.with_name("pickled.pt"))
    for bad in (path, path.with_name("pickled.pt")):
        with pytest.raises(DetectorError, match=f"{bad.name}: not a readable safetensors file"):
            load_model(bad)


def test_a_failed_write_leaves_the_old_file(model, path, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    before = path.read_bytes()
    torch.nn.init.ones_(model.head.fc7.bias)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        save_model(model, path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]
