"""The commands that messages give for a missing library."""

import shlex
from importlib import metadata
from unittest import mock

import pytest

from detector.extras import install_command


@pytest.mark.parametrize(
    ("extra", "library"),
    [
        ("detector", "timm>=1.0"),
        ("onnx", "onnxscript"),
        ("selective-search", "opencv-contrib-python-headless"),
    ],
)
def test_it_names_the_libraries_and_never_asks_an_index_for_roiops(extra, library):
    command = install_command(extra)
    assert library in shlex.split(command)
    assert "roiops" not in command
    assert "torch" not in command


def test_a_checkout_that_is_not_installed_installs_itself():
    with mock.patch.object(metadata, "requires", side_effect=metadata.PackageNotFoundError):
        assert install_command("onnx") == "pip install '.[onnx]'"
