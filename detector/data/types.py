"""Labelled images, whatever format they were read from. Only annotations are held in memory."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from detector.errors import DetectorError
from detector.text import counted, some

Box = tuple[float, float, float, float]  # x1, y1, x2, y2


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
    area: float | None = None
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


@dataclass(frozen=True)
class Entry:
    """An image that has been found but not opened. `read` raises `DetectorError` if its labels are broken."""

    path: Path
    read: Callable[[], Labels]
    category_ids: Mapping[str, int] | None = None
    labelled: bool = True  # false if `read` only stands in for labels that its format lacks
    background: bool = False  # whether it stands in with no objects, rather than with a fault

    @staticmethod
    def broken(path: Path, reason: str | DetectorError) -> "Entry":
        """A fault, which stops only the work that needs this entry's split. An error names its own file."""
        return Entry(path, partial(_fail, f"{path}: {reason}" if isinstance(reason, str) else str(reason)))

    @staticmethod
    def wanting(image: Path, message: str) -> "Entry":
        """An image that is a fault unless another format has labels for it."""
        return Entry(image, partial(_fail, message), labelled=False)


def _fail(message: str) -> NoReturn:
    raise DetectorError(message)


@dataclass
class Source:
    """All that a format's reader found."""

    format: str = ""
    splits: dict[str, list[Entry]] = field(default_factory=dict)
    unsplit: list[Entry] = field(default_factory=list)  # may repeat those in `splits`
    unannotated: list[Path] = field(default_factory=list)  # images that have no entry
    notes: list[str] = field(default_factory=list)

    def add(self, split: str | None, entries: Sequence[Entry]) -> None:
        """Put entries in a split, or in none."""
        if entries:
            (self.splits.setdefault(split, []) if split else self.unsplit).extend(entries)

    @property
    def backgrounds(self) -> list[Path]:
        """The images that are read though they have no label file."""
        return [entry.path for entry in self.entries() if entry.background]

    def all_notes(self) -> list[str]:
        """One note for all the images that are skipped, one for all the `backgrounds`, and `notes`."""
        notes = []
        if paths := self.unannotated:
            notes.append(f"skipped {counted(len(paths), 'image')} with no annotation: {some(paths)}")
        if paths := self.backgrounds:
            notes.append(
                f"read {counted(len(paths), 'image')} with no label file as background: {some(paths)}"
            )
        return [*notes, *dict.fromkeys(self.notes)]

    def entries(self) -> list[Entry]:
        """Each image once."""
        return distinct([entry for group in (*self.splits.values(), self.unsplit) for entry in group])


def distinct(entries: Sequence[Entry]) -> list[Entry]:
    """The first entry of each image."""
    first: dict[Path, Entry] = {}
    for entry in entries:
        first.setdefault(entry.path, entry)
    return list(first.values())
