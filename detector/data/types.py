"""Labelled images, whatever format they were read from. Only annotations are held in memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Sample:
    """An image file and its objects, in the pixels of the upright image."""

    path: Path
    size: tuple[int, int]  # height, width
    boxes: NDArray[np.float32]  # [M, 4]
    names: tuple[str, ...]  # [M]
    ignored: NDArray[np.bool_]  # [M], such as VOC's difficult objects


@dataclass(frozen=True)
class Dataset:
    """One split, and a note on each thing that was skipped or changed while reading it."""

    samples: Sequence[Sample]
    notes: Sequence[str] = ()
    split: str = "all"
    category_ids: Mapping[str, int] = field(default_factory=dict)  # by class name; empty unless COCO

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, sorted."""
        return tuple(sorted({name for sample in self.samples for name in sample.names}))

    @property
    def has_objects(self) -> bool:
        """Whether any box is left once the ignored ones are set aside."""
        return not all(sample.ignored.all() for sample in self.samples)
