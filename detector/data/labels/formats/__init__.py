"""Telling which formats a folder or file holds."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from detector.data.images import SUFFIXES
from detector.data.images.walk import walk, with_suffix
from detector.data.labels.formats.box_table import NEEDED, is_box_table, parse_box_table
from detector.data.labels.formats.coco import is_coco, read_coco
from detector.data.labels.formats.cvat import is_cvat, parse_cvat
from detector.data.labels.formats.label_studio import is_label_studio, parse_label_studio
from detector.data.labels.formats.labelme import LABELME
from detector.data.labels.formats.listings import read_listings
from detector.data.labels.formats.mixed import fill_in
from detector.data.labels.formats.per_image import read_per_image
from detector.data.labels.formats.voc import VOC
from detector.data.labels.formats.yolo import is_config, read_yolo, read_yolo_folder
from detector.data.labels.formats.yolo_classes import CONFIG_NAMES, is_class_list
from detector.data.labels.formats.yolo_files import YAML, has_rows
from detector.data.labels.pairing import ImageIndex, place
from detector.data.labels.reading import head
from detector.data.types import Source
from detector.errors import DetectorError

TABLES = (".csv", ".tsv")
# A file is of the first format that claims it.
CLAIMS: dict[str, tuple[Sequence[str], Callable[[Path], bool]]] = {
    "CVAT": ([".xml"], is_cvat),
    "PASCAL VOC": ([".xml"], lambda path: path.parent.name == "Annotations" or VOC.claims(path)),
    "LabelMe": ([".json"], LABELME.claims),
    "Label Studio": ([".json"], is_label_studio),
    "COCO": ([".json"], is_coco),
    "YOLO": (YAML, is_config),
    "CSV": (TABLES, is_box_table),
}
LISTINGS: dict[str, Callable[[Path, Sequence[Path], ImageIndex], Source]] = {
    "COCO": read_coco,
    "CVAT": partial(read_listings, "CVAT", parse_cvat),
    "Label Studio": partial(read_listings, "Label Studio", parse_label_studio),
    "CSV": partial(read_listings, "CSV", parse_box_table),
}
FOR_TRAINING = ("PASCAL VOC", "COCO", "YOLO")  # what the others are converted to, so the later word

Found = tuple[Path, Callable[[], Source]]  # a format's file nearest the top, and its reader


def open_source(path: Path) -> Source:
    """Find the images and annotations in a folder, or those that one file names."""
    if not path.exists():
        raise DetectorError(f"{path}: no such folder or file")
    suffix = path.suffix.lower()
    if path.is_dir():
        source = _open_folder(path)
    elif suffix in YAML:
        source = read_yolo(path)
    elif (
        name := _format_of(path) or ("COCO" if suffix == ".json" else "CSV" if suffix in TABLES else "")
    ) in LISTINGS:
        root, files = _with_images(path.parent)
        source = LISTINGS[name](root, [_under(root, path)], ImageIndex(root, with_suffix(files, *SUFFIXES)))
        folders = {entry.path.parent for entry in source.entries()}
        source.unannotated = [image for image in source.unannotated if image.parent in folders]
    else:
        raise DetectorError(
            f"{path}: give the data set's folder, or one YAML, JSON, XML or CSV file for all its images"
        )
    if not source.entries():
        raise DetectorError("\n  ".join([f"{path}: found no labelled images", *source.notes[:10]]))
    return source


def _format_of(path: Path) -> str | None:
    suffix = path.suffix.lower()
    return next(
        (name for name, (suffixes, claims) in CLAIMS.items() if suffix in suffixes and claims(path)), None
    )


def _open_folder(folder: Path) -> Source:
    """The first format is read whole, and the others for the images that it leaves without labels."""
    root, files = _with_images(folder)
    top = _under(root, folder)
    own = [path for path in files if path.is_relative_to(top)]
    if not (formats := _formats(root, own, files)):
        heading = (
            f"{folder}: found no PASCAL VOC XML, and no COCO, YOLO, LabelMe, CVAT, Label Studio or CSV labels"
        )
        passed = with_suffix(own, ".xml", ".json", ".xlsx", ".xls", ".ods", *YAML, *TABLES)[:10]
        raise DetectorError("\n  ".join([heading, *(f"{path}: {_why_not(path)}" for path in passed)]))
    notes: list[str] = []
    while not (source := formats.pop(0)[1]()).entries() and formats:
        notes += source.notes
    source.notes[:0] = notes
    for origin, read in formats:
        wanted = bool(source.unannotated) or not all(entry.labelled for entry in source.entries())
        try:
            other = read() if wanted else Source("")
        except DetectorError as error:
            source.notes.insert(0, f"{error}; skipped")
        else:
            fill_in(
                source, other, set(map(place, with_suffix(files, *SUFFIXES))) if wanted else set(), origin
            )
    return source


def _formats(root: Path, own: Sequence[Path], files: Sequence[Path]) -> list[Found]:
    """The formats that the files in `own` are in, in the order in which they count."""
    claimed = defaultdict(list)
    for path in own:
        if name := _format_of(path):
            claimed[name].append(path)
    index = ImageIndex(root, with_suffix(files, *SUFFIXES))
    readers = {name: partial(read, root, claimed.get(name, []), index) for name, read in LISTINGS.items()}
    cvat = claimed.get("CVAT", [])
    xml = [path for path in with_suffix(files, ".xml") if path not in cvat]
    # A file that is named for an image is meant as its labels, even if it is too damaged to be claimed.
    taken = {path for name, paths in claimed.items() if name != "LabelMe" for path in paths}
    named = [p for p in with_suffix(own, ".json") if p not in taken and index.named(p)]
    readers |= {
        "PASCAL VOC": partial(read_per_image, VOC, root, xml, files),
        "LabelMe": partial(
            read_per_image, LABELME, root, sorted({*claimed.get("LabelMe", []), *named}), files
        ),
        "YOLO": partial(_read_one_config, claimed.get("YOLO", []), files),
    }
    tops = {name: min(paths, key=_depth) for name, paths in claimed.items()}
    first = sorted((name for name in FOR_TRAINING if name in tops), key=lambda name: _depth(tops[name]))
    last = sorted(
        (name for name in CLAIMS if name in tops and name not in first), key=lambda name: _depth(tops[name])
    )
    found: list[Found] = [(tops[name], readers[name]) for name in first + last]
    if "YOLO" not in claimed:
        texts = (path for path in with_suffix(own, ".txt") if index.named(path.with_suffix("")))
        bare = next(filter(has_rows, texts), None) or (
            None if found else next(filter(is_class_list, files), None)
        )
        if bare:
            has_names = any(map(is_class_list, files))
            found.insert(
                len(first) if has_names else len(found), (bare.parent, partial(read_yolo_folder, root, files))
            )
    return found


def _why_not(path: Path) -> str:
    if not head(path).strip():
        return "empty"
    if path.suffix.lower() in TABLES:
        return f"{NEEDED}; with a column of scores, it is read only if it is given as DATA"
    return (
        "save it as CSV" if path.suffix.lower() in (".xlsx", ".xls", ".ods") else "in none of these formats"
    )


def _read_one_config(configs: Sequence[Path], files: Sequence[Path]) -> Source:
    ranks = {path: (_depth(path), path.stem.lower() not in CONFIG_NAMES) for path in configs}
    best = [path for path in configs if ranks[path] == min(ranks.values())]
    if len(best) > 1:
        raise DetectorError(f"found {' and '.join(map(str, best))}; give one of them as DATA")
    return read_yolo(best[0], files)


def _with_images(folder: Path) -> tuple[Path, list[Path]]:
    """A folder and its files, or its parent's if it is a folder of annotations beside the images."""
    files = walk(folder)
    whole = Path(os.path.abspath(folder))
    beside = re.search("annot|label|json|xml|csv", whole.name.lower()) or (whole.parent / "images").is_dir()
    if with_suffix(files, *SUFFIXES) or not beside:
        return folder, files
    return whole.parent, walk(whole.parent)


def _under(root: Path, path: Path) -> Path:
    """`path` as `walk(root)` spells it."""
    return root / os.path.relpath(path, root)


def _depth(path: Path) -> int:
    """Folders above a file, not counting one named for annotations."""
    return len(path.parts) - (path.parent.name.lower() == "annotations")
