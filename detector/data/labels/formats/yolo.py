"""YOLO: one text file for each image, with the classes and splits in `data.yaml` or the classes in a list."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from urllib.parse import unquote

from detector.data.images import SUFFIXES
from detector.data.images.walk import walk, with_suffix
from detector.data.labels.formats.recognition import is_class_list, is_yolo_config
from detector.data.labels.formats.yolo_classes import ClassLists, Config
from detector.data.labels.formats.yolo_rows import hold_polygons, read_labels
from detector.data.labels.pairing import UPLOAD, Folder, best_by, key, place, stem, uploaded
from detector.data.labels.reading import MAX_LIST_BYTES, read_lines, written_path
from detector.data.labels.split_names import read_lists, split_named, split_of_folder
from detector.data.types import Entry, Labels, grouped
from detector.errors import DetectorError
from detector.text import fold, some

LABEL_FOLDERS = re.compile(r"(?i)(yolo[-_ ]?)?(labels?|annotations?|anns?|txts?)([-_ ]?yolo)?|yolo|labeltxt")


def read(folder: Folder, paths: Sequence[Path]) -> Iterator[Entry]:
    """Read the splits that the topmost YAML file gives, or else the folder. `download` is never looked at."""
    topmost = best_by(lambda path: (-len(path.parts), is_yolo_config(path)), paths)
    if len(topmost) > 1:
        raise DetectorError(f"found {' and '.join(map(str, topmost))}; give one of them as DATA")
    config = Config(topmost[0], folder.encoding) if topmost else None
    reader = _Reader(folder, config)
    yield from reader.from_config(config) if config else reader.from_folder(folder.root)
    if spare := reader.unused_labels():
        folder.notes.append(f"{some(spare)}: skipped, as no split has an image of that name")


class _Reader:
    """Finds the images of each split, and each image's label file."""

    def __init__(self, folder: Folder, config: Config | None) -> None:
        self.notes, self.encoding = folder.notes, folder.encoding
        self.keypoints = config is not None and "kpt_shape" in config.content  # then no row is a polygon
        self.class_names = cache(ClassLists(folder, config).names)
        self.label_folders, self.texts = cache(_label_folders), cache(_label_files)
        self.uploads = cache(lambda labels, images: _uploads(self.texts(labels), images))
        self.polygons = cache(lambda labels: hold_polygons(list(self.texts(labels).values()), self.encoding))
        self.wanted: dict[Path, set[str]] = defaultdict(set)  # the names that each folder was asked for
        self.spellings: dict[Path, Path] = {}  # an image keeps one path, so that splits can be compared

    def from_config(self, config: Config) -> Iterator[Entry]:
        path, home = config.path, config.path.parent
        bases = [home]
        for text in config.paths("path"):
            given = Path(os.path.normpath(home / os.path.expanduser(written_path(text))))
            bases = [given, home] if os.path.isdir(given) else [home, home / given.name, home.parent]
        places = [(name, text) for name in config.content if split_named(name) for text in config.paths(name)]
        if not places:
            yield from self.from_folder(bases[0])
        for name, text in places:
            split, found = split_named(name), _locate(text, bases)
            if found and (local := _locate(text, [home])) and not local.samefile(found):
                self.notes.append(f"{path}: its 'path' leads to {found}, so {local} is not read")
            if found and (found.is_dir() or found.suffix.lower() in SUFFIXES):
                images = with_suffix(walk(found), *SUFFIXES) if found.is_dir() else [found]
                yield from self._entries(split, images)
            elif found:
                lines = read_lines(found, self.encoding, MAX_LIST_BYTES)
                yield from self._from_list(split, lines, [found.parent, *bases])
            elif split == "train":
                yield Entry.broken(home / text, f"not found, though {path.name} names it", split)
            else:  # exports name a test folder whether or not they have one
                self.notes.append(f"{path}: skipped '{name}: {text}', which is not there")

    def from_folder(self, root: Path) -> Iterator[Entry]:
        files = walk(root)
        lists = read_lists(files, root, self.encoding)
        for name, path, lines in lists:
            yield from self._from_list(name, lines, [path.parent, root])
        for folder, images in grouped((p.parent, p) for p in with_suffix(files, *SUFFIXES)).items():
            split = split_of_folder(folder, root)
            if any(map(self._labels_of, images)) or split:
                yield from self._entries(None if lists else split, images)

    def unused_labels(self) -> list[Path]:
        return [
            path
            for folder, wanted in self.wanted.items()
            for name, path in self.texts(folder).items()
            if name not in wanted and not name.startswith("readme") and not split_named(name)
        ]

    def _from_list(self, split: str | None, lines: Sequence[str], bases: Sequence[Path]) -> Iterator[Entry]:
        found = {line: _locate(line, bases) for line in lines if line}
        yield from self._entries(split, [path for path in found.values() if path])
        for line in (line for line, path in found.items() if path is None):
            yield Entry.broken(bases[0] / written_path(line), "no such image, though it is listed", split)

    def _entries(self, split: str | None, images: Sequence[Path]) -> Iterator[Entry]:
        images = [self.spellings.setdefault(place(image), image) for image in images]
        labels = [self._labels_of(image) for image in images]
        folders = [self.label_folders(image.parent)[0] for image in images]
        lost = not any(labels) and not any(folder.is_dir() for folder in set(folders))
        for image, found, folder in zip(images, labels, folders, strict=True):
            if lost:
                fault = DetectorError(f"{folder}: no such folder, so {image} has no labels")
                yield Entry.broken(image, fault, split, labelled=False)
            elif not found:
                yield Entry(image, partial(Labels, str(image), ()), split, labelled=False, background=True)
            elif found[1:]:
                yield Entry.broken(image, f"both {found[0]} and {found[1]} label it; keep one", split)
            else:
                polygons = None if self.keypoints else partial(self.polygons, found[0].parent)
                try:
                    names = self.class_names(found[0].parent, image.parent)
                    yield Entry(image, partial(read_labels, found[0], self.encoding, names, polygons), split)
                except DetectorError as error:
                    yield Entry.broken(image, error, split)

    def _labels_of(self, image: Path) -> list[Path]:
        """The label file of an image's name, or else those that Label Studio named after it and no other."""
        folders = self.label_folders(image.parent)
        for folder in folders:
            texts = self.texts(folder)
            self.wanted[folder].update((key(image), fold(image.stem), fold(image.name)))
            if found := texts.get(fold(image.stem)) or texts.get(fold(image.name)):
                exact = folder / f"{image.stem}.txt"
                return [exact if found != exact and exact.exists() else found]
        for folder in folders:
            if uploads := self.uploads(folder, image.parent)[uploaded(image.stem)]:
                self.wanted[folder].update(fold(path.stem) for path in uploads)
                return uploads
        return []


def _label_files(folder: Path) -> dict[str, Path]:
    paths = with_suffix(sorted(folder.glob("[!.]*")), ".txt")
    return {fold(path.stem): path for path in paths if not is_class_list(path)}


def _uploads(texts: dict[str, Path], images: Path) -> dict[str, list[Path]]:
    """The label files such as `0a1b2c3d-a.txt` that no image is named for, by what follows the prefix."""
    taken = set(map(key, with_suffix(images.glob("*"), *SUFFIXES)))
    names = (name for name in texts if UPLOAD.match(name) and stem(name) not in taken)
    return grouped((uploaded(stem(unquote(UPLOAD.sub("", name)))), texts[name]) for name in names)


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
