"""YOLO: one text file for each image, with the classes and splits in `data.yaml` or the classes in a list."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from detector.data.images import SUFFIXES
from detector.data.images.walk import walk, with_suffix
from detector.data.labels.formats.yolo_classes import CONFIG_NAMES, ClassLists, is_class_list
from detector.data.labels.formats.yolo_files import class_names, read_labels, read_yaml
from detector.data.labels.pairing import key, place
from detector.data.labels.reading import MAX_LIST_BYTES, head, read_lines, written_path
from detector.data.labels.split_names import read_lists, split_named, split_of_folder
from detector.data.types import Entry, Labels, Source
from detector.errors import DetectorError
from detector.text import fold

LABEL_FOLDERS = re.compile(
    r"(yolo[-_ ]?)?(labels?|annotations?|anns?|txts?)([-_ ]?yolo)?|yolo", re.IGNORECASE
)
NULLS = ("", "~", "null", "Null", "NULL", "None")


def is_config(path: Path) -> bool:
    """Whether a YAML file is named as a data set's, or has class names."""
    return path.stem.lower() in CONFIG_NAMES or bool(re.search(rb"\bnames[\"']?\s*:", head(path)))


def read_yolo(path: Path, files: Sequence[Path] = ()) -> Source:
    """Read the splits that a YAML file gives. Its `download` key is never looked at."""
    config, folder, source = read_yaml(path), path.parent, Source("YOLO")
    lists = ClassLists(folder, files, source.notes, (path, class_names(path, config)))
    reader = _Reader(source, lists, "kpt_shape" in config)
    bases = [folder]
    for text in _texts(path, config, "path"):
        given = Path(os.path.normpath(folder / os.path.expanduser(written_path(text))))
        bases = [given, folder] if os.path.isdir(given) else [folder, folder / given.name, folder.parent]
    if not (keys := [name for name in config if split_named(name) and _texts(path, config, name)]):
        return reader.read_folder(bases[0])
    for name in keys:
        split = split_named(name)
        for text in _texts(path, config, name):
            if (found := _locate(text, bases)) is None:
                if split == "train":
                    source.add(
                        split, [Entry.broken(folder / text, f"not found, though {path.name} names it")]
                    )
                else:  # exports name a test folder whether or not they have one
                    source.notes.append(f"{path}: skipped '{name}: {text}', which is not there")
                continue
            if (local := _locate(text, [folder])) and not local.samefile(found):
                source.notes.append(f"{path}: its 'path' leads to {found}, so {local} is not read")
            if found.is_dir():
                reader.add(split, with_suffix(walk(found), *SUFFIXES))
            else:
                reader.add_list(split, read_lines(found, MAX_LIST_BYTES), [found.parent, *bases])
    return reader.finish(files)


def read_yolo_folder(root: Path, files: Sequence[Path]) -> Source:
    """Read a folder that has no YAML file."""
    source = Source("YOLO")
    return _Reader(source, ClassLists(root, files, source.notes), keypoints=False).read_folder(root)


class _Reader:
    """Fills a source with images and their label files."""

    def __init__(self, source: Source, lists: ClassLists, keypoints: bool) -> None:
        self.source, self.lists, self.keypoints = source, lists, keypoints
        self.label_folders = cache(_label_folders)
        self.texts: dict[Path, dict[str, Path]] = {}  # the text files of each folder that was looked in
        self.images: dict[Path, set[str]] = defaultdict(set)  # and the images that they may belong to
        self.backgrounds: set[Path] = set()
        self.spellings: dict[Path, Path] = {}  # an image keeps one path, so that splits can be compared

    def read_folder(self, root: Path) -> Source:
        files = walk(root)
        lists = read_lists(files, root)
        for name, path, lines in lists:
            self.add_list(name, lines, [path.parent, root])
        groups = defaultdict(list)
        for image in with_suffix(files, *SUFFIXES):
            groups[image.parent].append(image)
        for folder, images in groups.items():
            if any(map(self._label_file, images)) or split_of_folder(folder, root):
                self.add(None if lists else split_of_folder(folder, root), images)
        return self.finish(files)

    def add_list(self, split: str | None, lines: Sequence[str], bases: Sequence[Path]) -> None:
        found = {line: _locate(line, bases) for line in lines if line}
        self.add(split, [path for path in found.values() if path])
        missing = (bases[0] / written_path(line) for line, path in found.items() if path is None)
        self.source.add(split, [Entry.broken(path, "no such image, though it is listed") for path in missing])

    def add(self, split: str | None, images: Sequence[Path]) -> None:
        images = [self.spellings.setdefault(place(image), image) for image in images]
        labels = [self._label_file(image) for image in images]
        folders = [self.label_folders(image.parent)[0] for image in images]
        lost = not any(labels) and not any(folder.is_dir() for folder in set(folders))
        for image, label, folder in zip(images, labels, folders, strict=True):
            if lost:
                entry = Entry.wanting(image, f"{folder}: no such folder, so {image} has no labels")
            elif label is None:
                self.backgrounds.add(image)
                entry = Entry(image, partial(Labels, str(image), ()), labelled=False)
            else:
                try:
                    names = self.lists.names(label.parent, image.parent)
                    entry = Entry(image, partial(read_labels, label, names, self.keypoints))
                except DetectorError as error:
                    entry = Entry.broken(image, str(error))
            self.source.add(split, [entry])

    def finish(self, files: Sequence[Path]) -> Source:
        source = self.source
        source.backgrounds = sorted(self.backgrounds)
        source.unannotated = [p for p in with_suffix(files, *SUFFIXES) if place(p) not in self.spellings]
        source.notes += [
            f"{path}: skipped, as no split has an image of its name"
            for folder, texts in self.texts.items()
            for name, path in texts.items()
            if name not in self.images[folder] and not name.startswith("readme") and not split_named(name)
        ]
        return source

    def _label_file(self, image: Path) -> Path | None:
        for folder in self.label_folders(image.parent):
            if folder not in self.texts:
                paths = with_suffix(sorted(folder.glob("[!.]*")), ".txt")
                self.texts[folder] = {fold(p.stem): p for p in paths if not is_class_list(p)}
            self.images[folder].update((key(image), fold(image.stem), fold(image.name)))
            if found := self.texts[folder].get(fold(image.stem)) or self.texts[folder].get(fold(image.name)):
                exact = folder / f"{image.stem}.txt"
                return exact if found != exact and exact.exists() else found
        return None


def _label_folders(images: Path) -> list[Path]:
    """Where a folder's labels may be: in it, or with such as `labels` for the last `images` in its path."""

    def under(parent: Path) -> list[Path]:
        found = sorted(p for p in parent.glob("*") if LABEL_FOLDERS.fullmatch(p.name) and p.is_dir())
        return sorted(found, key=lambda path: path.name.lower() != "labels") or [parent / "labels"]

    parts = images.parts
    last = max((i for i, part in enumerate(parts) if part.lower() in ("images", "jpegimages")), default=None)
    if last is None:
        beside = under(images.parent)
        return [*under(images), images, *(folder / images.name for folder in beside), *beside]
    return [*(folder.joinpath(*parts[last + 1 :]) for folder in under(Path(*parts[:last]))), images]


def _texts(path: Path, config: Mapping[str, Any], name: str) -> list[str]:
    value = config.get(name, [])
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in values):
        raise DetectorError(f"{path}: {name!r} must be a path or a list of paths")
    return [item for item in dict.fromkeys(values) if item.strip() not in NULLS]


def _locate(text: str, bases: Sequence[Path]) -> Path | None:
    """What a path means here: itself if it exists, or else its longest end that exists under a base."""
    given = written_path(os.path.expanduser(written_path(text)))
    parts = [part for part in given.parts if part not in ("/", "..")]
    # Roboflow writes ../train/images for a folder that is beside the file.
    choices = [Path(*parts), Path(given)] if given.parts[:1] == ("..",) and parts else [Path(given)]
    for start in range(0 if given.is_absolute() else 1, len(parts)):
        rest = parts[start:]
        if start and split_named(parts[start - 1]) and len(rest) <= 2 and not any(map(split_named, rest)):
            break  # the rest could be another split's
        choices.append(Path(*rest))
    places = (os.path.normpath(base / choice) for choice in choices for base in bases)
    return next((Path(place) for place in places if os.path.exists(place)), None)
