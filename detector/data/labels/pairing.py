"""Finding the image that an annotation means, where paths are stale and names repeat between folders."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import takewhile
from pathlib import Path, PurePath
from typing import TypeVar
from urllib.parse import unquote

from detector.data.images import SUFFIXES
from detector.data.images.walk import with_suffix
from detector.data.labels.reading import Encoding, written_path
from detector.data.labels.split_names import split_of_folder
from detector.data.types import Entry
from detector.text import fold

P = TypeVar("P", bound=PurePath)

USUAL_FOLDERS = ("jpegimages", "images")
MASK_FOLDERS = ("SegmentationClass", "SegmentationObject")  # VOC's, whose images are labels
APART = {"train", "val", "test"}  # splits that share no folder
UPLOAD = re.compile("^[0-9a-f]{8}(-|__)")  # what Label Studio puts in front of a file's name


class Folder:
    """The files under `root`, with the images by name, and the `encoding` of its label files."""

    def __init__(self, root: Path, files: Sequence[Path], encoding: Encoding) -> None:
        self.root, self.files, self.encoding = root, files, encoding
        self.images = with_suffix(files, *SUFFIXES)
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        self._by_folder: dict[str, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
        for path in self.images:
            self._by_stem[key(path)].append(path)
            self._by_folder[fold(path.parent.name)][key(path)].append(path)
        self._splits = {folder: split_of_folder(folder, root) for folder in {p.parent for p in self.images}}

    def has(self, name: str) -> bool:
        """Whether a folder of this name holds images."""
        return fold(name) in self._by_folder

    def named(self, name: PurePath) -> list[Path]:
        """The images of this name, in any folder."""
        return self._by_stem.get(key(name), [])

    def images_without(self, entries: Iterable[Entry]) -> list[Path]:
        """The images that have none of these entries."""
        paths = {entry.path for entry in entries}
        left = [path for path in self.images if path not in paths and path.parent.name not in MASK_FOLDERS]
        respelled = set(map(place, paths.difference(self.images)))  # as a YAML file's absolute paths are
        return [path for path in left if place(path) not in respelled]

    def split_of(self, image: Path) -> str | None:
        """The split that an image's folder is named for."""
        return self._splits[image.parent]

    def find(self, names: Sequence[PurePath], near: Path, split: str | None) -> list[list[Path]]:
        """The best matches for each of the names in one annotation file or folder, `near`.

        A name is tried as written, without its URL escapes, and as it was before Label Studio got the file.
        """
        found = self._find(names, near, split)
        for respell in (lambda name: written_path(unquote(str(name))), self.before_upload):
            if not all(found):
                others = self._find([respell(name) for name in names], near, split)
                found = [matches or other for matches, other in zip(found, others, strict=True)]
        return found

    def before_upload(self, name: PurePath) -> PurePath:
        """The name of the one image that Label Studio may have given this name, if there is one."""
        name = written_path(unquote(str(name)))
        bare = UPLOAD.sub("", name.name)
        originals = self._by_upload.get(uploaded(stem(bare)), set())
        return name.parent / (min(originals) + name.suffix if len(originals) == 1 else bare)

    @cached_property
    def _by_upload(self) -> dict[str, set[str]]:
        originals = defaultdict(set)
        for name in self._by_stem:
            originals[uploaded(name)].add(name)
        return originals

    def _find(self, names: Sequence[PurePath], near: Path, split: str | None) -> list[list[Path]]:
        """A missing image must not be replaced by its namesake.

        So a match is in the folder that the name gives, if there is one; in no other split's folder, if
        `split` has its own; and under the innermost folder around `near` that has a match for any name.
        """
        has_own = split in self._splits.values() or split == split_of_folder(near, self.root)
        others = APART - {split} if has_own and split in APART else set()
        found = [
            [
                path
                for path in self._by_folder.get(fold(name.parent.name), self._by_stem).get(key(name), [])
                if self.split_of(path) not in others or path.parent.name == name.parent.name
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


def key(path: PurePath) -> str:
    """What an image's name shares with the name of its annotation."""
    return fold(stem(path.name))


def best_matches(name: PurePath, paths: Sequence[P], near: Path | None = None) -> list[P]:
    """Those of the paths, all with the `key` of `name`, that agree with it most."""
    if len(paths) < 2:
        return list(paths)
    ranks = [
        (
            _shared(map(fold, reversed(path.parent.parts)), map(fold, reversed(name.parent.parts))),
            near is not None and path.parent == near / name.parent,
            fold(path.name) == fold(name.name),
            any(part.lower() in USUAL_FOLDERS for part in path.parent.parts[-2:]),
            stem(path.name) == stem(name.name),
            path.name == name.name,
        )
        for path in paths
    ]
    best = max(ranks)
    return [path for path, rank in zip(paths, ranks, strict=True) if rank == best]


def _shared(a: Iterable[str], b: Iterable[str]) -> int:
    """The length of the common start."""
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False)))
