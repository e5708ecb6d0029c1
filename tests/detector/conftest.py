import pytest
import torch

from detector.cli import main
from detector.config import ModelConfig
from detector.model import FasterRCNN
from detector.scenes import write_scenes


@pytest.fixture
def model():
    """A small untrained detector."""
    torch.manual_seed(0)
    config = ModelConfig(
        ("cross", "disc", "triangle"),
        trunk="test_resnet",
        min_size=96,
        max_size=160,
        anchor_sizes=(16.0, 32.0),
        aspect_ratios=(0.5, 1.0),
        rpn_width=16,
        head_width=16,
    )
    return FasterRCNN(config)


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    root = tmp_path_factory.mktemp("scenes")
    write_scenes(root, {"train": 100, "test": 12})
    return root


@pytest.fixture(scope="session")
def trained(scenes, tmp_path_factory):
    """The file of a model that `rcnn train` has fitted to the scenes."""
    out = tmp_path_factory.mktemp("run")
    options = "--from-scratch --trunk test_resnet --min-size 112 --batch-size 2 --steps 250 --device cpu"
    assert main(["train", str(scenes), "--out", str(out), *options.split()]) == 0
    return out / "model.safetensors"


@pytest.fixture
def rcnn(capsys):
    def run(*words):
        capsys.readouterr()
        return main([str(word) for word in words]), *capsys.readouterr()

    return run
