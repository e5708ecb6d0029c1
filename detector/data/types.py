"""Labelled images, whatever format they were read from. Only annotations are held in memory."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import NamedTuple, NoReturn, TypeVar

import numpy as np
from numpy.typing import NDArray

from detector.errors import DetectorError
from detector.text import counted, some

Box = tuple[float, float, float, float]  # x1, y1, x2, y2
Fault = str | DetectorError  # a reason, or an error that names its own file
K = TypeVar("K")
V = TypeVar("V")


@dataclass(frozen=True)
class Sample:
    """An image file and its objects, in the pixels of the upright image."""

    path: Path
    size: tuple[int, int]  # height, width
    boxes: NDArray[np.float32]  # [M, 4]
    names: tuple[str, ...]  # [M]
    ignored: NDArray[np.bool_]  # [M], VOC's difficult objects and COCO's crowds
    crowd: NDArray[np.bool_] | None = None  # [M], the ignored boxes that are crowds
    areas: NDArray[np.float32] | None = None  # [M], COCO's mask areas; NaN where there is none


@dataclass(frozen=True)
class Dataset:
    """One split, and notes on how it was chosen and on each thing that was skipped or changed."""

    samples: Sequence[Sample]
    notes: Sequence[str] = ()
    split: str = "all"
    category_ids: Mapping[str, int] = field(default_factory=dict)  # by class name; empty unless COCO
    held_out: bool | None = None  # whether it shares no image with a model's training; None if unknown

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, sorted."""
        return tuple(sorted({name for sample in self.samples for name in sample.names}))

    @property
    def has_objects(self) -> bool:
        """Whether any box is left once the ignored ones are set aside."""
        return not all(sample.ignored.all() for sample in self.samples)


class Label(NamedTuple):
    """An object as its annotation file gives it."""

    name: str
    box: Box  # any two opposite corners
    difficult: bool = False
    crowd: bool = False
    area: float = 0  # of COCO's mask; it counts only if it is above 0
    angle: float = 0  # degrees by which the box is rotated about its centre; NaN counts as 0


class Labels(NamedTuple):
    """An image's objects, before they are checked against the image."""

    origin: str  # where they are written, for messages
    objects: Sequence[Label]
    size: tuple[float, float] | None = None  # the width and height that the file declares
    relative: bool = False  # whether boxes are shares of the image's sides
    notes: Sequence[str] = ()
    image_ids: Sequence[str] = ()  # COCO's, by which a results file refers to the image
    class_list: Mapping[int, str] | None = None  # YOLO's, by which a results file refers to the classes
    image_name: str = ""  # what a file for one image says that it is called


class Entry(NamedTuple):
    """An image that has been found but not opened. `read` raises `DetectorError` if its labels are broken."""

    path: Path
    read: Callable[[], Labels]
    split: str | None = None
    category_ids: Mapping[str, int] | None = None  # COCO's
    labelled: bool = True  # false if `read` only stands in for labels, which another format may have
    background: bool = False  # whether it stands in with no objects, rather than with a fault

    @staticmethod
    def broken(path: Path, why: Fault, split: str | None = None, labelled: bool = True) -> "Entry":
        """A fault, which stops only the work that needs this entry's split."""

        def fail() -> NoReturn:
            raise DetectorError(f"{path}: {why}" if isinstance(why, str) else str(why))

        return Entry(path, fail, split, labelled=labelled)


@dataclass
class Source:
    """All that a format's reader found."""

    format: str = ""
    found: list[Entry] = field(default_factory=list)  # an image may be here once for each of its splits
    notes: list[str] = field(default_factory=list)
    unannotated: list[Path] = field(default_factory=list)  # images that have no entry

    @property
    def splits(self) -> dict[str, list[Entry]]:
        """The images of each split that the files give."""
        groups = grouped((entry.split, entry) for entry in self.found if entry.split)
        return {name: _distinct(entries) for name, entries in groups.items()}

    @property
    def backgrounds(self) -> list[Path]:
        """The images that are read though they have no label file."""
        return [entry.path for entry in self.entries() if entry.background]

    def entries(self) -> list[Entry]:
        """Each image once: those of each split, and then those in none."""
        return _distinct([*chain(*self.splits.values()), *self.found])

    def all_notes(self) -> list[str]:
        """One note for all the images that are skipped, one for all the `backgrounds`, and `notes`."""
        lacking = {
            "skipped {} with no annotation: {}": self.unannotated,
            "read {} with no label file as background: {}": self.backgrounds,
        }
        notes = [text.format(counted(len(ps), "image"), some(ps)) for text, ps in lacking.items() if ps]
        return [*notes, *dict.fromkeys(self.notes)]


def grouped(pairs: Iterable[tuple[K, V]]) -> defaultdict[K, list[V]]:
    """The values of each key, in the order in which they come."""
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return groups


def _distinct(entries: Iterable[Entry]) -> list[Entry]:
    return [same[0] for same in grouped((entry.path, entry) for entry in entries).values()]
