"""Checking labels against their images. Each image is decoded once, then let go."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np
from tqdm import tqdm

from detector.data.images import read_size
from detector.data.labels.placing import Boxes, Opened, place_boxes
from detector.data.types import Dataset, Entry, Sample, grouped
from detector.errors import DetectorError
from detector.text import counted, some

Result = TypeVar("Result")

MAX_OBJECTS = 50_000  # in one image
THREADS = min(os.cpu_count() or 1, 4)
CHUNK = 32


@dataclass
class Reading:
    """The outcome for some entries."""

    samples: list[Sample] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)  # one for each entry that has no sample
    skipped: list[str] = field(default_factory=list)  # one for each empty box
    notes: list[str] = field(default_factory=list)
    clipped: int = 0
    corrected: set[Path] = field(default_factory=set)  # images whose boxes are not simply those written
    doubtful: list[Path] = field(default_factory=list)  # images whose boxes may miss their objects


def each_entry(work: Callable[[Entry], Result], entries: Sequence[Entry], title: str) -> Iterator[Result]:
    """Map over entries on several threads, with a progress bar."""
    progress = tqdm(None, title, len(entries), unit="image", leave=False, delay=1, disable=None)
    with ThreadPoolExecutor(THREADS) as pool, progress:
        for start in range(0, len(entries), CHUNK):
            yield from pool.map(work, chunk := entries[start : start + CHUNK])
            progress.update(len(chunk))


def read_samples(entries: Sequence[Entry], title: str) -> Reading:
    """Read every entry, going on past the broken ones so that all are named at once."""
    outcomes = list(each_entry(_open, entries, title))
    reading = Reading(errors=[one for one in outcomes if isinstance(one, str)])
    opened = [one for one in outcomes if isinstance(one, Opened)]
    remarked = []
    for one, (boxes, area_scale, remarks) in zip(opened, place_boxes(opened), strict=True):
        _add(reading, one, boxes, area_scale)
        remarked += [(remark, one.labels.origin) for remark in remarks]
        reading.doubtful += [one.path] if remarks else []
    notes = [f"{some(origins, 1)}: {remark}" for remark, origins in grouped(remarked).items()]
    spellings = grouped((name.casefold(), repr(name)) for name in Dataset(reading.samples).classes).values()
    notes += [f"{' and '.join(names)} are read as different classes" for names in spellings if names[1:]]
    reading.notes[:0] = notes
    return reading


def _open(entry: Entry) -> Opened | str:
    try:
        labels = entry.read()
        if len(labels.objects) > MAX_OBJECTS:
            raise DetectorError(f"{labels.origin}: over the limit of {MAX_OBJECTS:,} objects in an image")
        size, orientation = read_size(entry.path)
    except DetectorError as error:
        return str(error)
    boxes = np.array([label.box for label in labels.objects], np.float64).reshape(-1, 4)
    if not labels.relative and len(boxes) and abs(boxes).max() <= 1 < min(size) and (boxes % 1).any():
        return f"{labels.origin}: its boxes look like shares from 0 to 1, and must be in pixels"
    if len(boxes) and np.allclose(boxes[:, 2:] - boxes[:, :2], size) and (boxes[:, :2] > 2).any():
        return f"{labels.origin}: its boxes have the width and height of the image, and need their own"
    return Opened(entry.path, labels, boxes, size, orientation)


def _add(reading: Reading, one: Opened, boxes: Boxes, area_scale: float) -> None:
    """Keep each box that has an area in the image, once."""
    origin = one.labels.origin
    clipped = boxes.clip(0, one.size * 2).astype(np.float32)
    firsts: dict[tuple[object, ...], int] = {}
    repeats = 0
    for i, (label, (x1, y1, x2, y2)) in enumerate(zip(one.labels.objects, clipped.tolist(), strict=True)):
        if x2 > x1 and y2 > y1:
            repeats += firsts.setdefault((label.name, *(round(v, 2) for v in (x1, y1, x2, y2))), i) != i
        else:
            corners = ", ".join(f"{value:g}" for value in boxes[i])
            box = f"the {label.name} box ({corners})"
            reading.skipped.append(f"{origin}: skipped {box}, which has no area in the image")
    usable = list(firsts.values())
    kept = [one.labels.objects[i] for i in usable]
    names, crowd = tuple(label.name for label in kept), np.array([label.crowd for label in kept], bool)
    ignored = crowd | np.array([label.difficult for label in kept], bool)
    areas = np.array([label.area if label.area > 0 else math.nan for label in kept]) * area_scale
    areas = areas.clip(max=1e9).astype(np.float32)
    reading.samples.append(Sample(one.path, one.size[::-1], clipped[usable], names, ignored, crowd, areas))
    reading.clipped += int((abs(boxes - clipped)[usable] > 0.5).any(axis=1).sum())
    reading.notes += one.labels.notes
    if repeats:
        reading.notes.append(f"{origin}: skipped {counted(repeats, 'repeated box')}")
    if repeats or not np.allclose(boxes, one.boxes * (one.size * 2 if one.labels.relative else 1)):
        reading.corrected.add(one.path)
