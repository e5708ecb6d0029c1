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
    with os.scandir(folder) as listing:
        items = sorted(listing, key=lambda item: item.name)
    for item in items:
        if item.name.startswith(".") or item.name in ("__MACOSX", "@eaDir", "lost+found"):
            continue
        if not item.is_dir():
            if item.is_file() or item.is_symlink():  # a dead link is a missing file, to be reported
                yield folder / item.name
        else:
            yield from _walk(folder / item.name, above | {real})


def with_suffix(files: Iterable[Path], *suffixes: str) -> list[Path]:
    """The files that end in one of `suffixes`, in any case."""
    return [path for path in files if path.suffix.lower() in suffixes]
