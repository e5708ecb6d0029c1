"""YOLO: one text file for each image, with the classes and splits in `data.yaml` or the classes in a list."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from urllib.parse import unquote

from detector.data.images import SUFFIXES
from detector.data.images.walk import walk, with_suffix
from detector.data.labels.formats import yolo_classes
from detector.data.labels.formats.yolo_rows import hold_polygons, read_labels
from detector.data.labels.pairing import UPLOAD, Folder, key, place, stem, uploaded
from detector.data.labels.reading import MAX_LIST_BYTES, Record, head, read_lines, written_path
from detector.data.labels.split_names import read_lists, split_named, split_of_folder
from detector.data.types import Entry, Labels, Source
from detector.errors import DetectorError
from detector.text import fold, some

LABEL_FOLDERS = re.compile(r"(?i)(yolo[-_ ]?)?(labels?|annotations?|anns?|txts?)([-_ ]?yolo)?|yolo|labeltxt")
NULLS = ("", "~", "null", "Null", "NULL", "None")


def claims(path: Path) -> object:
    """Whether a YAML file is named as a data set's, or has class names."""
    return path.stem.lower() in yolo_classes.CONFIG_NAMES or re.search(r"\bnames[\"']?\s*:", head(path))


def read(folder: Folder, configs: Sequence[Path]) -> Source:
    """Read the splits that the topmost YAML file gives, or else the folder. `download` is never looked at."""
    if not configs:
        return _Reader(folder).read_folder(folder.root)
    ranks = {path: (len(path.parts), path.stem.lower() not in yolo_classes.CONFIG_NAMES) for path in configs}
    path, *others = (path for path in configs if ranks[path] == min(ranks.values()))
    if others:
        raise DetectorError(f"found {' and '.join(map(str, [path, *others]))}; give one of them as DATA")
    config, home = yolo_classes.read_yaml(path, folder.encoding), path.parent
    reader = _Reader(folder, (path, yolo_classes.class_names(path, config)), "kpt_shape" in config)
    source, bases = reader.source, [home]
    for text in _texts(path, config, "path"):
        given = Path(os.path.normpath(home / os.path.expanduser(written_path(text))))
        bases = [given, home] if os.path.isdir(given) else [home, home / given.name, home.parent]
    places = [(name, text) for name in config if split_named(name) for text in _texts(path, config, name)]
    if not places:
        return reader.read_folder(bases[0])
    for name, text in places:
        split, found = split_named(name), _locate(text, bases)
        if found and (local := _locate(text, [home])) and not local.samefile(found):
            source.notes.append(f"{path}: its 'path' leads to {found}, so {local} is not read")
        if found and (found.is_dir() or found.suffix.lower() in SUFFIXES):
            reader.add(split, with_suffix(walk(found), *SUFFIXES) if found.is_dir() else [found])
        elif found:
            reader.add_list(split, read_lines(found, MAX_LIST_BYTES, folder.encoding), [found.parent, *bases])
        elif split == "train":
            source.add(split, [Entry.broken(home / text, f"not found, though {path.name} names it")])
        else:  # exports name a test folder whether or not they have one
            source.notes.append(f"{path}: skipped '{name}: {text}', which is not there")
    return reader.finish()


class _Reader:
    """Fills a source with images and their label files. With `keypoints`, no row is a polygon."""

    def __init__(
        self, folder: Folder, config: tuple[Path, yolo_classes.Names] | None = None, keypoints: bool = False
    ) -> None:
        self.source, self.encoding, self.keypoints = Source(), folder.encoding, keypoints
        self.lists = yolo_classes.ClassLists(folder, self.source.notes, config)
        self.label_folders, self.texts = cache(_label_folders), cache(_label_files)
        self.uploads = cache(lambda labels: _uploads(self.texts(labels)))
        self.image_names = cache(lambda images: set(map(key, with_suffix(images.glob("*"), *SUFFIXES))))
        self.polygons = cache(lambda labels: hold_polygons(list(self.texts(labels).values()), self.encoding))
        self.wanted: dict[Path, set[str]] = defaultdict(set)  # the names that each folder was asked for
        self.spellings: dict[Path, Path] = {}  # an image keeps one path, so that splits can be compared

    def read_folder(self, root: Path) -> Source:
        files = walk(root)
        lists = read_lists(files, root, self.encoding)
        for name, path, lines in lists:
            self.add_list(name, lines, [path.parent, root])
        groups = defaultdict(list)
        for image in with_suffix(files, *SUFFIXES):
            groups[image.parent].append(image)
        for folder, images in groups.items():
            if any(map(self._labels_of, images)) or split_of_folder(folder, root):
                self.add(None if lists else split_of_folder(folder, root), images)
        return self.finish()

    def add_list(self, split: str | None, lines: Sequence[str], bases: Sequence[Path]) -> None:
        found = {line: _locate(line, bases) for line in lines if line}
        self.add(split, [path for path in found.values() if path])
        missing = (bases[0] / written_path(line) for line, path in found.items() if path is None)
        self.source.add(split, [Entry.broken(path, "no such image, though it is listed") for path in missing])

    def add(self, split: str | None, images: Sequence[Path]) -> None:
        images = [self.spellings.setdefault(place(image), image) for image in images]
        labels = [self._labels_of(image) for image in images]
        folders = [self.label_folders(image.parent)[0] for image in images]
        lost = not any(labels) and not any(folder.is_dir() for folder in set(folders))
        for image, found, folder in zip(images, labels, folders, strict=True):
            if lost:
                entry = Entry.wanting(image, f"{folder}: no such folder, so {image} has no labels")
            elif not found:
                entry = Entry(image, partial(Labels, str(image), ()), labelled=False, background=True)
            elif found[1:]:
                entry = Entry.broken(image, f"both {found[0]} and {found[1]} label it; keep one")
            else:
                entry = self._entry(image, found[0])
            self.source.add(split, [entry])

    def finish(self) -> Source:
        if spare := [
            path
            for folder, wanted in self.wanted.items()
            for name, path in self.texts(folder).items()
            if name not in wanted and not name.startswith("readme") and not split_named(name)
        ]:
            self.source.notes.append(f"{some(spare)}: skipped, as no split has an image of that name")
        return self.source

    def _entry(self, image: Path, label: Path) -> Entry:
        try:
            names = self.lists.names(label.parent, image.parent)
        except DetectorError as error:
            return Entry.broken(image, error)
        polygons = None if self.keypoints else partial(self.polygons, label.parent)
        return Entry(image, partial(read_labels, label, self.encoding, names, polygons))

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
            named = self.uploads(folder).get(uploaded(image.stem), [])
            if uploads := [p for p in named if key(p.with_suffix("")) not in self.image_names(image.parent)]:
                self.wanted[folder].update(fold(path.stem) for path in uploads)
                return uploads
        return []


def _label_files(folder: Path) -> dict[str, Path]:
    paths = with_suffix(sorted(folder.glob("[!.]*")), ".txt")
    return {fold(path.stem): path for path in paths if not yolo_classes.is_class_list(path)}


def _uploads(texts: Mapping[str, Path]) -> dict[str, list[Path]]:
    """The label files such as `0a1b2c3d-a.txt`, by what follows the prefix."""
    found = defaultdict(list)
    for name in filter(UPLOAD.match, texts):
        found[uploaded(stem(unquote(UPLOAD.sub("", name))))].append(texts[name])
    return found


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


def _texts(path: Path, config: Record, name: str) -> list[str]:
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
