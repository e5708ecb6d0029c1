"""`python -m roiops`."""

import pytest

import roiops
from detector.cli import main as rcnn
from roiops.__main__ import main
from roiops._runtime import native
from roiops._samples import samples


def test_it_reports_the_build_and_passes(capsys):
    assert main() == 0
    assert f"CPU: {native.core.cpu.instruction_set()} in use" in capsys.readouterr().out


def test_a_mismatch_fails_it(monkeypatch, capsys):
    real = roiops.box_iou
    # The test above has the real sizes, on which the reference is slow.
    monkeypatch.setattr("roiops._self_check.samples", lambda **sizes: samples())
    monkeypatch.setattr(roiops, "box_iou", lambda *boxes: real(*boxes) + 0.01)
    assert main() == 1
    assert {line.split()[1] for line in capsys.readouterr().out.splitlines() if "FAILED" in line} == {
        "box_iou"
    }


@pytest.mark.parametrize("command", [main, rcnn])
def test_both_commands_print_the_version(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        command(["--version"])
    assert capsys.readouterr().out.endswith(f"roiops {roiops.__version__}\n")
