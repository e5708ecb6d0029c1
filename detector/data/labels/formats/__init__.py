"""Telling which formats a folder or file holds."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from detector.data.images import SUFFIXES
from detector.data.images.walk import walk, with_suffix
from detector.data.labels.formats import box_table, coco, cvat, label_studio, labelme, voc, yolo
from detector.data.labels.formats.listings import read_listings
from detector.data.labels.formats.mixed import fill_in
from detector.data.labels.formats.per_image import read_per_image
from detector.data.labels.formats.unread import TABLES, why_unread
from detector.data.labels.formats.yolo_classes import YAML, is_class_list
from detector.data.labels.formats.yolo_rows import has_rows
from detector.data.labels.pairing import Folder
from detector.data.labels.reading import Encoding
from detector.data.types import Source
from detector.errors import DetectorError


class Format(NamedTuple):
    """How a format's files are known, and how those of a folder are read."""

    suffixes: Sequence[str]
    claims: Callable[[Path], object]
    read: Callable[[Folder, Sequence[Path]], Source]


# A file is of the first format that claims it.
FORMATS = {
    "CVAT": Format([".xml"], cvat.claims, partial(read_listings, cvat.parse)),
    "PASCAL VOC": Format([".xml"], voc.claims, partial(read_per_image, voc.VOC)),
    "LabelMe": Format([".json"], labelme.claims, partial(read_per_image, labelme.LABELME)),
    "Label Studio": Format([".json"], label_studio.claims, partial(read_listings, label_studio.parse)),
    "COCO": Format([".json"], coco.claims, coco.read),
    "YOLO": Format(YAML, yolo.claims, yolo.read),
    "CSV": Format(TABLES, box_table.claims, partial(read_listings, box_table.parse)),
}
FOR_TRAINING = ("PASCAL VOC", "COCO", "YOLO")  # what the others are converted to, so the later word


def open_source(path: Path, encoding: Encoding) -> Source:
    """Find the images and annotations in a folder, or those that one file names."""
    if not path.exists():
        raise DetectorError(f"{path}: no such folder or file")
    source = _open_folder(path, encoding) if path.is_dir() else _open_file(path, encoding)
    if not source.entries():
        raise DetectorError("\n  ".join([f"{path}: found no labelled images", *source.notes[:10]]))
    return source


def _open_file(path: Path, encoding: Encoding) -> Source:
    suffix = path.suffix.lower()
    if suffix in YAML:
        return _read("YOLO", Folder(path.parent, [], encoding), [path])
    name = _format_of(path) or ("COCO" if suffix == ".json" else "CSV" if suffix in TABLES else None)
    if name in (None, "PASCAL VOC", "LabelMe"):
        wanted = "give the data set's folder, or one YAML, JSON, XML or CSV file for all its images"
        raise DetectorError(f"{path}: {why_unread(path) or wanted}")
    folder = _with_images(path.parent, encoding)
    source = _read(str(name), folder, [_under(folder.root, path)])
    parents = {entry.path.parent for entry in source.entries()}
    source.unannotated = [p for p in folder.images_without(source.entries()) if p.parent in parents]
    return source


def _open_folder(path: Path, encoding: Encoding) -> Source:
    """The first format is read whole, and the others for the images that it leaves without labels."""
    folder = _with_images(path, encoding)
    top = _under(folder.root, path)
    own = [file for file in folder.files if file.is_relative_to(top)]
    if not (found := _formats(folder, own)):
        heading = "found no PASCAL VOC XML, and no COCO, YOLO, LabelMe, CVAT, Label Studio or CSV labels"
        reasons = list(islice((f"{file}: {why}" for file in own if (why := why_unread(file))), 10))
        others = [f"{file}: in none of these formats" for file in with_suffix(own, ".xml", ".json", *YAML)]
        raise DetectorError("\n  ".join([f"{path}: {heading}", *(reasons or others[:10])]))
    source = Source()
    for name, origin, paths in found:
        if not (entries := source.entries()):
            notes, source = source.notes, _read(name, folder, paths)
            source.notes[:0] = notes
            continue
        wanted = folder.images_without(entries) or not all(entry.labelled for entry in entries)
        try:
            if not wanted or not fill_in(source, _read(name, folder, paths), folder.images):
                source.notes.insert(0, f"read the {source.format} annotations, and not those in {origin}")
        except DetectorError as error:
            source.notes.insert(0, f"{error}; skipped")
    source.unannotated = folder.images_without(source.entries())
    return source


def _read(name: str, folder: Folder, paths: Sequence[Path]) -> Source:
    source = FORMATS[name].read(folder, paths)
    source.format = name
    return source


def _format_of(path: Path) -> str | None:
    suffix = path.suffix.lower()
    return next((name for name, one in FORMATS.items() if suffix in one.suffixes and one.claims(path)), None)


def _formats(folder: Folder, own: Sequence[Path]) -> list[tuple[str, Path, list[Path]]]:
    """Each format among the files in `own`, its file nearest the top and all its files, best first."""
    formats = {path: _format_of(path) for path in own}
    claimed = defaultdict(list)
    for path, name in formats.items():
        claimed[name].append(path)
    tops = {name: min(claimed[name], key=_depth) for name in (*FOR_TRAINING, *FORMATS) if name in claimed}
    # A file that is named for an image is meant as its labels, even if it is too damaged to be claimed.
    named = filter(folder.named, with_suffix(claimed[None], ".json"))
    claimed["LabelMe"] = sorted([*claimed["LabelMe"], *named])
    claimed["PASCAL VOC"] = [p for p in with_suffix(folder.files, ".xml") if formats.get(p) != "CVAT"]
    order = sorted(tops, key=lambda name: (name not in FOR_TRAINING, _depth(tops[name])))
    if "YOLO" not in tops:  # it needs no YAML file, and then counts last unless it has a class list
        names = {path: path.with_suffix("") for path in with_suffix(own, ".txt")}
        texts = (
            p for p, name in names.items() if folder.named(name) or folder.named(folder.before_upload(name))
        )
        class_list = next(filter(is_class_list, folder.files), None)
        if bare := next(filter(has_rows, texts), None if tops else class_list):
            order.insert(len(tops.keys() & FOR_TRAINING) if class_list else len(order), "YOLO")
            tops["YOLO"] = bare.parent
    return [(name, tops[name], claimed[name]) for name in order]


def _with_images(path: Path, encoding: Encoding) -> Folder:
    """A folder, or its parent if it is a folder of annotations beside the images."""
    files, whole = walk(path), Path(os.path.abspath(path))
    beside = re.search("annot|label|json|xml|csv", whole.name.lower()) or (whole.parent / "images").is_dir()
    if beside and not with_suffix(files, *SUFFIXES):
        return Folder(whole.parent, walk(whole.parent), encoding)
    return Folder(path, files, encoding)


def _under(root: Path, path: Path) -> Path:
    """`path` as `walk(root)` spells it."""
    return root / os.path.relpath(path, root)


def _depth(path: Path) -> int:
    """Folders above a file, not counting one named for annotations."""
    return len(path.parts) - (path.parent.name.lower() == "annotations")
