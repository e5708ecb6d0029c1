"""Carrying boxes from the picture that they were drawn on to the image as it is now: upright, at its size.

One file seldom shows what was done to it, so the files that are read together speak for each other.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from detector.data.images import MIRRORED_X, MIRRORED_Y, TRANSPOSED
from detector.data.labels.shapes import around_rotated
from detector.data.types import Labels, grouped

Boxes = NDArray[np.float64]
Size = tuple[float, float]  # width, height

CHANCE = 1e-4  # below which it is no accident that boxes keep to one corner
ROTATED = "labelled before the image's EXIF rotation, so the boxes were rotated too"
UNDECIDED = (
    "the image has an EXIF orientation, and the labels do not say whether their tool applied it. They are "
    "read on the upright image: look at `rcnn inspect --preview DIR`, and if the boxes miss, remove the "
    "images' orientation tag"
)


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


def place_boxes(opened: Sequence[Opened]) -> Iterator[tuple[Boxes, float, list[str]]]:
    """Each image's boxes in its upright pixels, the factor for their areas, and what was done or doubted."""
    verdicts = {_on_stored_pixels(one) for one in opened} - {None}
    consensus = verdicts.pop() if len(verdicts) == 1 else None
    peers = grouped(((one.declared, one.size), one) for one in opened)
    stale = cache(lambda size, declared, frame: _only_size_is_stale(peers[declared, size], declared, frame))
    for one in opened:
        corners = [around_rotated(o.box, o.angle) if abs(o.angle) > 0 else o.box for o in one.labels.objects]
        boxes = np.sort(np.array(corners, np.float64).reshape(-1, 2, 2), axis=1).reshape(-1, 4)
        stored, remarks = None, []
        if corners and one.orientation in range(2, 9):
            stored = consensus if (own := _on_stored_pixels(one)) is None else own
            remarks += [UNDECIDED] if stored is None else [ROTATED] if stored else []
        frame = one.size[::-1] if stored and one.orientation in TRANSPOSED else one.size
        scale: Size = frame if one.labels.relative else (1, 1)
        declared = one.declared if corners and not one.labels.relative else None
        if declared and abs(np.subtract(declared, frame)).max() > 1:
            scale, remark = _rescale(declared, frame, stale(one.size, declared, frame))
            remarks.append(remark)
        boxes *= scale * 2
        yield _upright(boxes, one.orientation, one.size) if stored else boxes, math.prod(scale), remarks


def _rescale(declared: Size, frame: Size, is_stale: bool) -> tuple[Size, str]:
    """The factors for boxes whose file declares another size than the image has, and the reason."""
    sizes = f"declares {declared[0]:g}×{declared[1]:g}, but the image is {frame[0]}×{frame[1]}"
    if is_stale:
        return (1, 1), f"{sizes}; the boxes suit the image and not that size, so they stay as written"
    if _same_shape(declared, frame):
        scale = frame[0] / declared[0], frame[1] / declared[1]
        return scale, f"{sizes}, so it was resized since labelling, and its boxes were scaled too"
    risk = "and miss if the image was cropped, rotated or resized to another shape since labelling"
    return (1, 1), f"{sizes}; the boxes are taken as written, {risk}"


def _on_stored_pixels(one: Opened) -> bool | None:
    """Whether the labelling tool ignored a 90° rotation, if the declared size or the boxes tell."""
    stored = one.size[::-1]
    if one.orientation not in TRANSPOSED or _same_shape(one.size, stored):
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
    if orientation in TRANSPOSED:
        boxes = boxes[:, [1, 0, 3, 2]]
    if orientation in MIRRORED_X:
        boxes[:, [0, 2]] = size[0] - boxes[:, [2, 0]]
    if orientation in MIRRORED_Y:
        boxes[:, [1, 3]] = size[1] - boxes[:, [3, 1]]
    return boxes
