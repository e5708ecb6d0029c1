"""Finding the image that an annotation means, where paths are stale and names repeat between folders."""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

from detector.data.images import SUFFIXES
from detector.data.images.walk import with_suffix
from detector.data.labels.reading import Encoding, written_path
from detector.data.labels.split_names import split_of_folder
from detector.data.types import Entry, grouped
from detector.text import fold

USUAL_FOLDERS = ("jpegimages", "images")
MASK_FOLDERS = ("SegmentationClass", "SegmentationObject")  # VOC's, whose images are labels
APART = {"train", "val", "test"}  # splits that share no folder
UPLOAD = re.compile("^[0-9a-f]{8}(-|__)")  # what Label Studio puts in front of a file's name


class Folder:
    """The files under `root` and their `encoding`. A reader adds what it skips or assumes to `notes`."""

    def __init__(self, root: Path, files: Sequence[Path], encoding: Encoding) -> None:
        self.root, self.files, self.encoding = root, files, encoding
        self.notes: list[str] = []
        self.images = [p for p in with_suffix(files, *SUFFIXES) if p.parent.name not in MASK_FOLDERS]
        self.splits = {folder: split_of_folder(folder, root) for folder in {p.parent for p in self.images}}
        folders = grouped((fold(path.parent.name), path) for path in self.images)
        self.by_folder = {name: grouped((key(p), p) for p in paths) for name, paths in folders.items()}
        self._by_stem = grouped((key(path), path) for path in self.images)
        self._by_upload = grouped((uploaded(name), name) for name in self._by_stem)

    def named(self, name: Path) -> list[Path]:
        """The images of this name, in any folder."""
        return self._by_stem.get(key(name), [])

    def images_without(self, entries: Iterable[Entry]) -> list[Path]:
        """The images that have none of these entries."""
        paths = {entry.path for entry in entries}
        respelled = set(map(place, paths.difference(self.images)))  # as a YAML file's absolute paths are
        return [path for path in self.images if path not in paths and place(path) not in respelled]

    def find(self, names: Sequence[Path], near: Path, split: str | None) -> list[list[Path]]:
        """The best matches for each of the names in one annotation file or folder, `near`.

        A name is tried as written, without its URL escapes, and as it was before Label Studio got the file.
        """
        found = self._find(names, near, split)
        for respell in (lambda name: written_path(unquote(str(name))), self.before_upload):
            if not all(found):
                others = self._find([respell(name) for name in names], near, split)
                found = [matches or other for matches, other in zip(found, others, strict=True)]
        return found

    def before_upload(self, name: Path) -> Path:
        """The name of the one image that Label Studio may have given this name, if there is one."""
        name = written_path(unquote(str(name)))
        bare = UPLOAD.sub("", name.name)
        originals = self._by_upload[uploaded(stem(bare))]
        return name.parent / (originals[0] + name.suffix if len(originals) == 1 else bare)

    def _find(self, names: Sequence[Path], near: Path, split: str | None) -> list[list[Path]]:
        """A missing image must not be replaced by its namesake.

        So a match is in the folder that the name gives, if there is one; in no other split's folder, if
        `split` has its own; and under the innermost folder around `near` that has a match for any name.
        """
        has_own = split in self.splits.values() or split == split_of_folder(near, self.root)
        others = APART - {split} if has_own and split in APART else set()
        found = [
            [
                path
                for path in self.by_folder.get(fold(name.parent.name), self._by_stem).get(key(name), [])
                if self.splits[path.parent] not in others or path.parent.name == name.parent.name
            ]
            for name in names
        ]
        folders = {path.parent for paths in found for path in paths}
        nearness = {folder: _shared(folder.parts, near.parts) for folder in folders}
        nearest = max(nearness.values(), default=0)
        return [
            best_matches(name, [path for path in paths if nearness[path.parent] == nearest], near)
            for name, paths in zip(names, found, strict=True)
        ]


def place(image: Path) -> Path:
    """The same for every way to spell the path of an image's folder."""
    return image.parent.resolve() / image.name


def stem(name: str) -> str:
    """A file name without the suffix of an image, XML or JSON file. Other dots are part of the name."""
    while name.lower().endswith((*SUFFIXES, ".xml", ".json")):
        name = name.rpartition(".")[0]
    return name


def uploaded(name: str) -> str:
    """What Label Studio keeps of a name: spaces become underscores, and punctuation is dropped."""
    return re.sub(r"[^-\w.]", "", fold(name).replace(" ", "_"))


def key(path: Path) -> str:
    """What an image's name shares with the name of its annotation."""
    return fold(stem(path.name))


def best_matches(name: Path, paths: Sequence[Path], near: Path | None = None) -> list[Path]:
    """Those of the paths, all with the `key` of `name`, that agree with it most."""

    def agreement(path: Path) -> tuple[int, ...]:
        return (
            _shared(map(fold, reversed(path.parent.parts)), map(fold, reversed(name.parent.parts))),
            near is not None and path.parent == near / name.parent,
            fold(path.name) == fold(name.name),
            any(part.lower() in USUAL_FOLDERS for part in path.parent.parts[-2:]),
            stem(path.name) == stem(name.name),
            path.name == name.name,
        )

    return best_by(agreement, paths) if paths[1:] else list(paths)


def best_by(rank: Callable[[Path], tuple[int, ...]], paths: Iterable[Path]) -> list[Path]:
    """All the paths that share the highest rank."""
    ranks = grouped((rank(path), path) for path in paths)
    return ranks[max(ranks)] if ranks else []


def _shared(a: Iterable[str], b: Iterable[str]) -> int:
    """The length of the common start."""
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False)))
