"""Listing the files of a folder."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from detector.data.images import is_drawing


def walk(root: Path) -> list[Path]:
    """The files under `root`, in order. Hidden files, archive litter and our own drawings are left out."""
    return [path for path in _walk(root, set(root.resolve().parents)) if not is_drawing(path)]


def _walk(folder: Path, above: set[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) in above:  # a link that leads back
        return
    for item in sorted(os.scandir(folder), key=lambda item: item.name):
        if item.name.startswith(".") or item.name in ("__MACOSX", "@eaDir", "lost+found"):
            continue
        if item.is_dir():
            yield from _walk(folder / item.name, above | {real})
        elif item.is_file() or item.is_symlink():  # a dead link is a missing file, to be reported
            yield folder / item.name


def with_suffix(files: Iterable[Path], *suffixes: str) -> list[Path]:
    """The files that end in one of `suffixes`, in any case."""
    return [path for path in files if path.suffix.lower() in suffixes]
