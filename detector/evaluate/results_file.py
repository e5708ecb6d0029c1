"""A COCO results file from any detector, matched to the images and classes of a data set."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch

from detector.data import Dataset, open_splits, read_split
from detector.data.labels.pairing import key
from detector.data.labels.reading import read_json, written_path
from detector.data.types import Entry, Source
from detector.errors import DetectorError
from detector.model.config import MIN_SHOWN_SCORE
from detector.model.rcnn import Detections
from detector.predict.result_ids import name_index
from detector.text import clean, counted

Reference = tuple[str, str]  # how a record refers to its image: the field, and its value
Candidates = dict[Reference, list[Path]]  # the images that each could mean


class Record(msgspec.Struct):
    """One detection. The optional fields are those that `rcnn detect`, Ultralytics and SAHI add."""

    image_id: int | str
    category_id: int | str
    bbox: tuple[float, float, float, float]
    score: float
    file: str = ""
    file_name: str = ""
    category: str = ""
    category_name: str = ""
    drawing: str = ""

    def __post_init__(self) -> None:
        if not math.isfinite(sum(self.bbox) + self.score) or min(self.bbox[2:]) < 0:
            raise ValueError("needs a finite score, and a bbox of x, y, width and height")

    @property
    def image(self) -> Reference:
        name = self.file or self.file_name
        return ("file", name) if name else ("image_id", str(self.image_id))


class Results(NamedTuple):
    """What `evaluate` needs: each image's detections, the split, and the classes that the labels index."""

    found: dict[Path, Detections]
    dataset: Dataset
    classes: list[str]
    min_score: float  # 0 for a file of `rcnn detect`, which lists only what it reports


def read_results(path: Path, root: Path, split: str | None = None, encoding: str = "utf-8") -> Results:
    """Read the file and the split that it is for, which by default is the one that holds its images."""
    try:
        records = msgspec.convert(read_json(path, encoding), list[Record], strict=False)
    except msgspec.ValidationError as error:
        raise DetectorError(f"{path}: not a list of COCO results: {error}") from error
    source = open_splits(root := root.absolute(), encoding)[0]
    entries = {entry.path: entry for entry in source.entries()}
    ids = {image: _image_ids(entry) for image, entry in entries.items()}
    candidates = _candidates({record.image for record in records}, ids)
    # Nothing is known of the detector's training images, so no image is taken for one.
    dataset = read_split(root, split or _split_of(path, candidates, source), {"unknown"}, encoding)
    images = _images(path, candidates, dataset)
    records = [record for record in records if record.image in images]
    names = _class_names(path, records, dataset, (entries[sample.path] for sample in dataset.samples))

    numbers = {name: label for label, name in enumerate(sorted(set(names)), 1)}
    rows: dict[Path, list[tuple[float, ...]]] = {sample.path: [] for sample in dataset.samples}
    for record, name in zip(records, names, strict=True):
        x, y, width, height = record.bbox
        rows[images[record.image]].append((x, y, x + width, y + height, record.score, numbers[name]))
    tables = {image: torch.tensor(each).reshape(-1, 6) for image, each in rows.items()}
    found = {image: {"boxes": t[:, :4], "scores": t[:, 4], "labels": t[:, 5]} for image, t in tables.items()}

    notes = [*dataset.notes]
    if others := len(candidates) - len(images):
        notes.append(f"left out the detections in {counted(others, 'image')} outside '{dataset.split}'")
    if empty := len(dataset.samples) - len(images):
        notes.append(f"{path} has no detection in {counted(empty, 'image')} of '{dataset.split}'")
    # pycocotools ranks equal scores by the ids of their images.
    order = {image: [(len(n) * n.isdecimal(), n) for n in ids[image]] for image in rows}
    samples = sorted(dataset.samples, key=lambda sample: order[sample.path])
    least = 0.0 if any(record.drawing for record in records) else MIN_SHOWN_SCORE
    return Results(found, replace(dataset, samples=samples, notes=notes, held_out=None), [*numbers], least)


def _image_ids(entry: Entry) -> Sequence[str]:
    with suppress(DetectorError):  # reported when its split is read
        return () if entry.category_ids is None else entry.read().image_ids
    return ()


def _candidates(wanted: set[Reference], ids: Mapping[Path, Sequence[str]]) -> Candidates:
    """An `image_id` is the labels' own id if they have ids of its kind, and otherwise the image's name."""
    named, by_id, by_number = name_index(ids), defaultdict(list), defaultdict(list)
    for image, texts in ids.items():
        by_number[key(image).lstrip("0")].append(image)
        for text in texts:  # each split's file may number its images anew
            by_id[text].append(image)
    own_ids = by_id and any(
        text in by_id or text.isdecimal() for field, text in wanted if field == "image_id"
    )

    def images(field: str, text: str) -> list[Path]:
        if field == "image_id" and own_ids:
            return by_id[text]
        is_number = field == "image_id" and text.isdecimal()
        return named(written_path(text)) or (by_number[text.lstrip("0")] if is_number else [])

    return {each: images(*each) for each in sorted(wanted)}


def _split_of(path: Path, candidates: Candidates, source: Source) -> str | None:
    """The first split that has any of the images, with held-out ones first."""
    images = _only(path, candidates, "; name the split that it is for with --split").values()
    for name in ("test", "val", "train"):
        if not {entry.path for entry in source.splits.get(name, ())}.isdisjoint(images):
            return name
    return "all" if images else None


def _images(path: Path, candidates: Candidates, dataset: Dataset) -> dict[Reference, Path]:
    """Those that lie in the split. Others are passed over only where they surely mean another image."""
    inside = {sample.path for sample in dataset.samples}
    images = _only(path, {each: sorted(inside.intersection(paths)) for each, paths in candidates.items()})
    shared = any(len(paths) > 1 for paths in candidates.values())
    for (field, text), paths in candidates.items():
        if (field, text) not in images and field == "image_id" and (shared or not paths):
            raise DetectorError(
                f"{path}: its image_id {text} is no image of '{dataset.split}'. An image_id must be an id in "
                "DATA's COCO labels or, with other labels, the name of an image; a file_name also serves"
            )
    if candidates and not images:
        raise DetectorError(f"{path}: none of its images is in '{dataset.split}'; check DATA and --split")
    return images


def _only(path: Path, candidates: Candidates, way_out: str = "") -> dict[Reference, Path]:
    """The one image of each reference that has any. Raises if one has two, or two have the same."""
    owners: dict[Path, Reference] = {}
    for (field, text), images in candidates.items():
        if len(images) > 1:
            raise DetectorError(f"{path}: its {field} {text} could be {images[0]} or {images[1]}{way_out}")
        if images and (owner := owners.setdefault(images[0], (field, text))) != (field, text):
            raise DetectorError(f"{path}: both {owner[1]} and {text} could be {images[0]}")
    return {owner: image for image, owner in owners.items()}


def _class_names(
    path: Path, records: Sequence[Record], dataset: Dataset, entries: Iterable[Entry]
) -> list[str]:
    """Each record's class: by its name, or by the one numbering of the classes that fits every id."""
    used = {str(record.category_id) for record in records}
    lists = {tuple(listed.items()) for entry in entries if (listed := entry.read().class_list)}
    if dataset.category_ids:
        numberings = [{str(number): name for name, number in dataset.category_ids.items()}]
    elif len(used) == len(dataset.classes) == 1 and all(len(pairs) == 1 for pairs in lists):
        numberings = [dict.fromkeys(used, dataset.classes[0])]
    elif lists:  # YOLO's. Some releases of Ultralytics count them from 0, and others from 1.
        numberings = [{str(first + n): name for n, name in pairs} for pairs in lists for first in (0, 1)]
        numberings = [each for each in numberings if used <= each.keys()]
    else:  # YOLO's numbers are the names if there is no list
        numberings = [{name: name for name in dataset.classes}] if "0" in used else []
    known = {name: name for name in dataset.classes if not name.isdecimal()}
    known |= numberings[0] if len(numberings) == 1 else {}
    names = [clean(r.category or r.category_name) or known.get(str(r.category_id), "") for r in records]
    if "" in names:
        fault = "could be either of two classes in" if len(numberings) > 1 else "is no id in"
        raise DetectorError(
            f"{path}: its category_id {records[names.index('')].category_id} {fault} DATA's labels. Give "
            "the COCO labels that the detector was run on, or add each detection's class name as category"
        )
    return names
