"""Carrying boxes from the picture that they were drawn on to the image as it is now: upright, at its size.

One file seldom shows what was done to it, so the files that are read together speak for each other.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from detector.data.labels.shapes import around_rotated
from detector.data.types import Labels
from detector.text import some

Boxes = NDArray[np.float64]
Size = tuple[float, float]  # width, height

QUARTER_TURNS = (5, 6, 7, 8)  # the EXIF orientations that swap the sides
CHANCE = 1e-4  # below which it is no accident that boxes keep to one corner


class Opened(NamedTuple):
    """An image's labels, with what its file says."""

    path: Path
    labels: Labels
    boxes: Boxes  # as written
    size: tuple[int, int]  # width and height, upright
    orientation: int

    @property
    def declared(self) -> Size | None:
        """The size in the labels, if they have a real one."""
        return size if (size := self.labels.size) and all(side > 0 for side in size) else None

    def fits(self, size: Size) -> bool:
        """Whether the boxes lie within a picture of this size, give or take a slip of the hand."""
        return self.labels.relative or bool((self.boxes <= np.array(size * 2) * 1.01 + 1).all())


class Placer:
    """Places the boxes of `opened` images. `doubtful` gathers those whose files do not settle it."""

    def __init__(self, opened: Sequence[Opened]) -> None:
        self.doubtful: list[Path] = []
        self._remarks: dict[str, list[str]] = defaultdict(list)
        self._verdicts = {_on_stored_pixels(one) for one in opened} - {None}
        self._peers: dict[tuple[Size | None, Size], list[Opened]] = defaultdict(list)
        for one in opened:
            self._peers[one.declared, one.size].append(one)
        self._stale = cache(lambda sizes, frame: _only_size_is_stale(self._peers[sizes], sizes[0], frame))

    def place(self, one: Opened) -> tuple[Boxes, float]:
        """The boxes in the upright image's pixels, with ordered corners, and the factor for areas."""
        boxes = np.sort(one.boxes.reshape(-1, 2, 2), axis=1).reshape(-1, 4)
        if not len(boxes):
            return boxes, 1
        for i, label in enumerate(one.labels.objects):
            if abs(label.angle) > 0:
                boxes[i] = around_rotated(label.box, label.angle)
        stored = self._is_on_stored_pixels(one)
        frame = one.size[::-1] if stored and one.orientation in QUARTER_TURNS else one.size
        scale = frame if one.labels.relative else self._scale(one, frame)
        boxes *= scale * 2
        return _upright(boxes, one.orientation, one.size) if stored else boxes, math.prod(scale)

    def notes(self) -> list[str]:
        """One for each thing that was done or doubted, however many images it concerns."""
        return [f"{some(origins, 1)}: {remark}" for remark, origins in self._remarks.items()]

    def _remark(self, one: Opened, text: str) -> None:
        self._remarks[text].append(one.labels.origin)
        self.doubtful.append(one.path)

    def _is_on_stored_pixels(self, one: Opened) -> bool:
        if one.orientation not in range(2, 9):
            return False
        stored = _on_stored_pixels(one)
        if stored is None and len(self._verdicts) == 1:
            (stored,) = self._verdicts
        if stored:
            self._remark(one, "labelled before the image's EXIF rotation, so the boxes were rotated too")
        elif stored is None:
            self._remark(
                one,
                "the image has an EXIF orientation, and the labels do not say whether their tool applied it. "
                "They are read on the upright image: look at `rcnn inspect --preview DIR`, and if the boxes "
                "miss, remove the images' orientation tag",
            )
        return bool(stored)

    def _scale(self, one: Opened, frame: tuple[int, int]) -> Size:
        declared = one.declared
        if declared is None or max(abs(declared[0] - frame[0]), abs(declared[1] - frame[1])) <= 1:
            return 1, 1
        sizes = f"declares {declared[0]:g}×{declared[1]:g}, but the image is {frame[0]}×{frame[1]}"
        if self._stale((declared, one.size), frame):
            self._remark(one, f"{sizes}; the boxes suit the image and not that size, so they stay as written")
        elif _same_shape(declared, frame):
            self._remark(one, f"{sizes}, so it was resized since labelling, and its boxes were scaled too")
            return frame[0] / declared[0], frame[1] / declared[1]
        else:
            risk = "and miss if the image was cropped, rotated or resized to another shape since labelling"
            self._remark(one, f"{sizes}; the boxes are taken as written, {risk}")
        return 1, 1


def _on_stored_pixels(one: Opened) -> bool | None:
    """Whether the labelling tool ignored a quarter turn, if the declared size or the boxes tell."""
    stored = one.size[::-1]
    if one.orientation not in QUARTER_TURNS or _same_shape(one.size, stored):
        return None
    if one.declared and one.fits(one.declared):
        for verdict, size in ((True, stored), (False, one.size)):
            if _same_shape(one.declared, size):
                return verdict
    return None if one.fits(stored) == one.fits(one.size) else one.fits(stored)


def _only_size_is_stale(peers: Sequence[Opened], declared: Size, frame: Size) -> bool:
    """Whether boxes were drawn on, or already scaled to, the images as they are now."""
    if sum(one.fits(frame) for one in peers) > sum(one.fits(declared) for one in peers):
        return sum(not one.fits(declared) for one in peers) * 10 >= len(peers)  # more than the odd stray box
    share = math.prod(frame) / math.prod(declared)
    count = len({box for one in peers for box in map(tuple, one.boxes.tolist())})
    return share <= 0.5 and share**count < CHANCE and all(one.fits(frame) for one in peers)


def _same_shape(a: Size, b: Size) -> bool:
    return math.isclose(a[0] / a[1], b[0] / b[1], rel_tol=0.02)


def _upright(boxes: Boxes, orientation: int, size: Size) -> Boxes:
    """Carry boxes from the stored pixels to the upright image of this size."""
    if orientation in QUARTER_TURNS:
        boxes = boxes[:, [1, 0, 3, 2]]
    if orientation in (2, 3, 6, 7):
        boxes[:, [0, 2]] = size[0] - boxes[:, [2, 0]]
    if orientation in (3, 4, 7, 8):
        boxes[:, [1, 3]] = size[1] - boxes[:, [3, 1]]
    return boxes
