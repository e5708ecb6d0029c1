"""Finding the label files in a folder, and giving each format's files to its reader."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

from detector.data.images import SUFFIXES
from detector.data.images.walk import walk, with_suffix
from detector.data.labels.formats import box_table, coco, cvat, label_studio, labelme, recognition, voc, yolo
from detector.data.labels.formats.listings import read_listings
from detector.data.labels.formats.mixed import fill_in
from detector.data.labels.formats.per_image import read_per_image
from detector.data.labels.formats.recognition import TABLES, YAML, format_of, why_unread
from detector.data.labels.pairing import Folder
from detector.data.labels.reading import Encoding
from detector.data.types import Entry, Source, grouped
from detector.errors import DetectorError

# A reader takes a folder and its format's files there, and gives an entry for each image in each split.
READERS: dict[str, Callable[[Folder, Sequence[Path]], Iterable[Entry]]] = {
    "PASCAL VOC": partial(read_per_image, voc.parse),
    "COCO": coco.read,
    "YOLO": yolo.read,
    "CVAT": partial(read_listings, cvat.parse),
    "LabelMe": partial(read_per_image, labelme.parse),
    "Label Studio": partial(read_listings, label_studio.parse),
    "CSV": partial(read_listings, box_table.parse),
}
FOR_TRAINING = ("PASCAL VOC", "COCO", "YOLO")  # the others are converted to these, so these are newer


def open_source(path: Path, encoding: Encoding) -> Source:
    """Find the images and annotations in a folder, or those that one file names."""
    if not path.exists():
        raise DetectorError(f"{path}: no such folder or file")
    source = _open_folder(path, encoding) if path.is_dir() else _open_file(path, encoding)
    if not source.found:
        raise DetectorError("\n  ".join([f"{path}: found no labelled images", *source.notes[:10]]))
    return source


def _open_file(path: Path, encoding: Encoding) -> Source:
    if (suffix := path.suffix.lower()) in YAML:
        return _read("YOLO", Folder(path.parent, [], encoding), [path])
    name = format_of(path) or ("COCO" if suffix == ".json" else "CSV" if suffix in TABLES else None)
    if name is None or name in ("PASCAL VOC", "LabelMe"):
        wanted = "give the data set's folder, or one YAML, JSON, XML or CSV file for all its images"
        raise DetectorError(f"{path}: {why_unread(path) or wanted}")
    folder = _with_images(path.parent, encoding)
    source = _read(name, folder, [folder.root / os.path.relpath(path, folder.root)])
    parents = {entry.path.parent for entry in source.found}
    source.unannotated = [image for image in folder.images_without(source.found) if image.parent in parents]
    return source


def _open_folder(path: Path, encoding: Encoding) -> Source:
    """The first format is read whole, and the others for the images that it leaves without labels."""
    folder = _with_images(path, encoding)
    top = folder.root / os.path.relpath(path, folder.root)
    own = [file for file in folder.files if file.is_relative_to(top)]
    if not (found := _formats(folder, own)):
        heading = "found no PASCAL VOC XML, and no COCO, YOLO, LabelMe, CVAT, Label Studio or CSV labels"
        reasons = list(islice((f"{file}: {why}" for file in own if (why := why_unread(file))), 10))
        others = [f"{file}: in none of these formats" for file in with_suffix(own, ".xml", ".json", *YAML)]
        raise DetectorError("\n  ".join([f"{path}: {heading}", *(reasons or others[:10])]))
    source = Source()
    for name, origin, paths in found:
        if not source.found:
            notes, source = source.notes, _read(name, folder, paths)
            source.notes[:0] = notes
            continue
        wanted = folder.images_without(source.found) or not all(e.labelled for e in source.entries())
        try:
            if not wanted or not fill_in(source, _read(name, folder, paths), folder.images):
                source.notes.insert(0, f"read the {source.format} annotations, and not those in {origin}")
        except DetectorError as error:
            source.notes.insert(0, f"{error}; skipped")
    source.unannotated = folder.images_without(source.found)
    return source


def _read(name: str, folder: Folder, paths: Sequence[Path]) -> Source:
    folder.notes = []
    return Source(name, list(READERS[name](folder, paths)), folder.notes)


def _formats(folder: Folder, own: Sequence[Path]) -> list[tuple[str, Path, list[Path]]]:
    """Each format among the files in `own`, its file nearest the top and all its files, best first."""
    files = grouped((format_of(path), path) for path in own)
    tops = {name: min(files[name], key=_depth) for name in READERS if name in files}
    # A file that is named for an image is meant as its labels, even if it is too damaged to be recognised.
    files["LabelMe"] = sorted([*files["LabelMe"], *filter(folder.named, with_suffix(files[None], ".json"))])
    files["PASCAL VOC"] = [path for path in with_suffix(folder.files, ".xml") if path not in files["CVAT"]]
    order = sorted(tops, key=lambda name: (name not in FOR_TRAINING, _depth(tops[name])))
    if "YOLO" not in tops:  # it needs no YAML file, and then counts last unless it has a class list
        names = {path: path.with_suffix("") for path in with_suffix(own, ".txt")}
        texts = (p for p, n in names.items() if folder.named(n) or folder.named(folder.before_upload(n)))
        class_list = next(filter(recognition.is_class_list, folder.files), None)
        if bare := next(filter(recognition.has_yolo_rows, texts), None if tops else class_list):
            order.insert(len(tops.keys() & FOR_TRAINING) if class_list else len(order), "YOLO")
            tops["YOLO"] = bare.parent
    return [(name, tops[name], files[name]) for name in order]


def _with_images(path: Path, encoding: Encoding) -> Folder:
    """A folder, or its parent if it is a folder of annotations beside the images."""
    files, whole = walk(path), Path(os.path.abspath(path))
    beside = re.search("annot|label|json|xml|csv", whole.name.lower()) or (whole.parent / "images").is_dir()
    if beside and not with_suffix(files, *SUFFIXES):
        return Folder(whole.parent, walk(whole.parent), encoding)
    return Folder(path, files, encoding)


def _depth(path: Path) -> int:
    """Folders above a file, not counting one named for annotations."""
    return len(path.parts) - (path.parent.name.lower() == "annotations")
