"""`python -m roiops link-mmcv`, on a stand-in for mmcv that must not be imported."""

import errno
import os
import runpy
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from unittest import mock

import pytest
import torch

import roiops
from roiops.__main__ import main


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.delitem(sys.modules, "mmcv", raising=False)
    return tmp_path


@pytest.fixture
def link(site):
    (site / "mmcv").mkdir()
    (site / "mmcv/__init__.py").write_text("raise AssertionError('imported')")
    return site / "mmcv/_ext.py"


def names(link):
    return sorted(str(path.relative_to(link.parent)) for path in link.parent.rglob("*") if path.is_file())


def test_it_writes_one_file_says_where_and_takes_it_back(link, capsys):
    for undo, said, files in [
        ([], "Wrote", ["__init__.py", "_ext.py"]),
        ([], "Already linked", ["__init__.py", "_ext.py"]),
        (["--undo"], "Removed", ["__init__.py"]),
        (["--undo"], "Not linked", ["__init__.py"]),
    ]:
        assert main(["link-mmcv", *undo]) == 0
        out = capsys.readouterr().out
        assert out.startswith(said) and str(link) in out and names(link) == files


def test_the_file_serves_our_ops_and_names_the_others(link):
    main(["link-mmcv"])
    assert link.stat().st_mode == (link.parent / "__init__.py").stat().st_mode
    find = runpy.run_path(link)["__getattr__"]
    assert find("nms")(torch.tensor([[0.0, 0, 2, 2]] * 2), torch.tensor([1.0, 2]), 0.5, 0).tolist() == [1]
    carafe = find("carafe_forward")
    with pytest.raises(NotImplementedError, match=r"mmcv\._ext\.carafe_forward"):
        carafe()
    with pytest.raises(AttributeError):
        find("__path__")


def test_without_roiops_the_file_says_what_to_do(link, monkeypatch):
    main(["link-mmcv"])
    monkeypatch.setitem(sys.modules, "roiops._adapters.mmcv.ext", None)
    with pytest.raises(ImportError, match=r"Install roiops, or delete .*_ext\.py"):
        runpy.run_path(link)


@pytest.mark.parametrize("name", ["_ext.py", f"_ext{EXTENSION_SUFFIXES[0]}", "_ext.so", "_ext/__init__.py"])
def test_anothers_ops_are_left_alone(link, name, capsys):
    theirs = link.parent / name
    theirs.parent.mkdir(exist_ok=True)
    theirs.write_text("theirs")
    assert main(["link-mmcv"]) == 1
    assert str(theirs) in capsys.readouterr().err
    assert main(["link-mmcv", "--undo"]) == (theirs == link)
    assert theirs.read_text() == "theirs" and names(link) == ["__init__.py", name]


def test_an_edited_link_is_left_alone(link):
    main(["link-mmcv"])
    link.write_text(edited := link.read_text() + "mine = 1\n")
    assert main(["link-mmcv"]) == main(["link-mmcv", "--undo"]) == 1
    assert link.read_text() == edited


def test_a_file_that_appears_meanwhile_is_not_replaced(link, monkeypatch):
    real = os.link
    monkeypatch.setattr(os, "link", lambda *paths: (link.write_text("theirs"), real(*paths)))
    assert main(["link-mmcv"]) == 1
    assert link.read_text() == "theirs" and names(link) == ["__init__.py", "_ext.py"]


def test_it_needs_no_hard_links(link, monkeypatch):
    monkeypatch.setattr(os, "link", mock.Mock(side_effect=OSError(errno.EPERM, "Operation not permitted")))
    assert main(["link-mmcv"]) == 0
    assert names(link) == ["__init__.py", "_ext.py"]


def test_a_folder_that_cannot_be_written(link, monkeypatch, capsys):
    monkeypatch.setattr(
        Path, "write_bytes", mock.Mock(side_effect=OSError(errno.EROFS, "Read-only file system"))
    )
    assert main(["link-mmcv"]) == 1
    assert f"cannot write {link}: Read-only file system" in capsys.readouterr().err


def test_without_mmcv_both_ways_say_so(site, capsys):
    assert main(["link-mmcv"]) == 1
    assert "mmcv is not installed" in capsys.readouterr().err
    with pytest.raises(ModuleNotFoundError, match="mmcv is not installed"):
        roiops.patch_mmcv()


def test_undo_works_once_mmcv_is_uninstalled(link):
    main(["link-mmcv"])
    (link.parent / "__init__.py").unlink()
    assert main(["link-mmcv"]) == 1
    assert main(["link-mmcv", "--undo"]) == 0 and not link.exists()
