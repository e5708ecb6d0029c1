"""A COCO results file from any detector, matched to the images and classes of a data set."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch

from detector.data import Dataset, read_split
from detector.data.labels.formats import open_source
from detector.data.labels.pairing import best_matches, key
from detector.data.labels.reading import read_json, written_path
from detector.data.types import Entry, Source
from detector.errors import DetectorError
from detector.model.config import MIN_SHOWN_SCORE
from detector.model.rcnn import Detections
from detector.text import clean, counted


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
    def image(self) -> tuple[str, str]:
        """How it refers to its image."""
        name = self.file or self.file_name
        return ("file", name) if name else ("image_id", str(self.image_id))


class Results(NamedTuple):
    """What `evaluate` needs: `evaluate(found.__getitem__, dataset, classes, min_scores=min_scores)`."""

    found: dict[Path, Detections]
    dataset: Dataset
    classes: list[str]
    min_scores: list[float]  # 0 for a file of `rcnn detect`, which lists only what it reports


def read_results(path: Path, root: Path, split: str | None = None, encoding: str = "utf-8") -> Results:
    """Read the file and the split that it is for, which by default is the one that holds its images."""
    try:
        records = msgspec.convert(read_json(path, encoding), list[Record], strict=False)
    except msgspec.ValidationError as error:
        raise DetectorError(f"{path}: not a list of COCO results: {error}") from error
    source = open_source(root, encoding)
    ids = _image_ids(source.entries())
    candidates = _candidates({record.image for record in records}, source.entries(), ids)
    # Nothing is known of the detector's training images, so no image is taken for one.
    dataset = read_split(root, split or _split_of(path, candidates, source), {"unknown"}, encoding)
    images = _images(path, candidates, dataset)
    records = [record for record in records if record.image in images]
    names = _class_names(path, records, dataset)

    labels = {name: label for label, name in enumerate(sorted(set(names)), 1)}
    rows = defaultdict(list)
    for record, name in zip(records, names, strict=True):
        x, y, width, height = record.bbox
        rows[images[record.image]].append((x, y, x + width, y + height, record.score, labels[name]))
    found = {}
    for sample in dataset.samples:
        table = torch.tensor(rows[sample.path], dtype=torch.float32).reshape(-1, 6)
        found[sample.path] = {"boxes": table[:, :4], "scores": table[:, 4], "labels": table[:, 5].long()}

    notes = [*dataset.notes]
    if others := len(candidates) - len(images):
        notes.append(f"left out the detections in {counted(others, 'image')} outside '{dataset.split}'")
    if empty := len(dataset.samples) - len(images):
        notes.append(f"{path} has no detection in {counted(empty, 'image')} of '{dataset.split}'")
    # pycocotools ranks equal scores by the ids of their images.
    order = {image: (len(name) * name.isdecimal(), name) for name in ids for image in ids[name]}
    samples = sorted(dataset.samples, key=lambda sample: order.get(sample.path, ()))
    least = 0.0 if any(record.drawing for record in records) else MIN_SHOWN_SCORE
    dataset = replace(dataset, samples=samples, notes=notes, held_out=None)
    return Results(found, dataset, [*labels], [least] * len(labels))


Candidates = dict[tuple[str, str], list[Path]]  # the images that each `Record.image` could mean


def _image_ids(entries: Sequence[Entry]) -> dict[str, list[Path]]:
    """The images with each id, in COCO labels. Each split's file may number its images anew."""
    ids = defaultdict(list)
    for entry in entries:
        with suppress(DetectorError):  # reported when its split is read
            for name in entry.read().image_ids if entry.category_ids is not None else ():
                ids[name].append(entry.path)
    return dict(ids)


def _candidates(
    wanted: set[tuple[str, str]], entries: Sequence[Entry], ids: dict[str, list[Path]]
) -> Candidates:
    """An `image_id` is the labels' own id if they have ids of its kind, and otherwise the image's name."""
    named = defaultdict(list)
    for entry in entries:
        name = key(entry.path)
        named[name.lstrip("0") if name.isdecimal() else name].append(entry.path.absolute())
    given = {entry.path.absolute(): entry.path for entry in entries}
    own_ids = any(text in ids or (ids and text.isdecimal()) for field, text in wanted if field == "image_id")

    def images(field: str, text: str) -> list[Path]:
        if field == "image_id" and own_ids:
            return ids.get(text, [])
        name = key(path := written_path(text))
        alike = named.get(name.lstrip("0") if name.isdecimal() else name, [])
        alike = [image for image in alike if key(image) == name] or alike * (field == "image_id")
        return [given[image] for image in best_matches(path, alike)]

    return {each: images(*each) for each in sorted(wanted)}


def _split_of(path: Path, candidates: Candidates, source: Source) -> str | None:
    """The first split that has any of the images, with held-out ones first."""
    for (field, text), images in candidates.items():
        if len(images) > 1:
            raise DetectorError(
                f"{path}: its {field} {text} could be {images[0]} or {images[1]}; "
                "name the split that it is for with --split"
            )
    images = [images[0] for images in candidates.values() if images]
    for name in ("test", "val", "train"):
        if not {entry.path for entry in source.splits.get(name, ())}.isdisjoint(images):
            return name
    return "all" if images else None


def _images(path: Path, candidates: Candidates, dataset: Dataset) -> dict[tuple[str, str], Path]:
    """Those that lie in the split. Others are passed over only where they surely mean another image."""
    inside = {sample.path for sample in dataset.samples}
    shared = any(len(images) > 1 for images in candidates.values())
    owners: dict[Path, tuple[str, str]] = {}
    for (field, text), images in candidates.items():
        here = [image for image in images if image in inside]
        if not here and field == "image_id" and (shared or not images):
            raise DetectorError(
                f"{path}: its image_id {text} is no image of '{dataset.split}'. An image_id must be an id in "
                "DATA's COCO labels or, with other labels, the name of an image; a file_name also serves"
            )
        if len(here) > 1:
            raise DetectorError(f"{path}: its {field} {text} could be {here[0]} or {here[1]}")
        if here and (owner := owners.setdefault(here[0], (field, text))) != (field, text):
            raise DetectorError(f"{path}: both {owner[1]} and {text} could be {here[0]}")
    if candidates and not owners:
        raise DetectorError(f"{path}: none of its images is in '{dataset.split}'; check DATA and --split")
    return {owner: image for image, owner in owners.items()}


def _class_names(path: Path, records: Sequence[Record], dataset: Dataset) -> list[str]:
    """Each record's class: by its name, by the id in COCO labels, or as the only class on both sides."""
    known = {name: name for name in dataset.classes if not name.isdecimal()}
    known |= {str(number): name for name, number in dataset.category_ids.items()}
    used = {str(record.category_id) for record in records}
    if not dataset.category_ids and len(used) == len(dataset.classes) == 1:
        known = dict.fromkeys(used, dataset.classes[0])
    elif not dataset.category_ids and "0" in used <= set(dataset.classes):  # YOLO labels that name no class
        known |= {name: name for name in used}
    names = [clean(r.category or r.category_name) or known.get(str(r.category_id), "") for r in records]
    if "" in names:
        raise DetectorError(
            f"{path}: its category_id {records[names.index('')].category_id} is no id in DATA's labels. Give "
            "the COCO labels that the detector was run on, or add each detection's class name as category"
        )
    return names
