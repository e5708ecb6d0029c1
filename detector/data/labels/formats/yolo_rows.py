"""The rows of a YOLO label file. Nothing in a long row says whether it is a polygon, or a box and more."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from detector.data.labels.formats.recognition import why_unread
from detector.data.labels.reading import Encoding, number, read_lines
from detector.data.labels.shapes import around_outline
from detector.data.types import Label, Labels
from detector.errors import DetectorError

MAX_SHARE = 2  # a box may hang over the edge, but a larger number is in pixels
SAMPLED = 100  # the files that tell what a folder's long rows are, and the rows taken from each
BY_CHANCE = 0.25  # the share of true polygons that may look like a box and more
MAX_POSE_VALUES = 500  # a box and a whole body's 133 keypoints take 403
NO_POLYGON = (
    "is a box followed by keypoints or by an angle's cosine and sine, rather than a polygon; give keypoints "
    "a kpt_shape in data.yaml, and write a rotated box as its four corners"
)


def read_labels(
    path: Path, encoding: Encoding, names: Mapping[int, str] | None, polygons: Callable[[], bool] | None
) -> Labels:
    """The objects in one file. `polygons` tells whether long rows are; None says that they hold keypoints."""
    objects = []
    for line, (category, *values) in _rows(path, encoding).items():
        where = f"{path}: line {line}"
        if len(values) == 5 and polygons and not 0 <= values[4] <= 1 and not math.isnan(values[4]):
            advice = "write a rotated box as its four corners, and remove a track's id"
            raise DetectorError(f"{where} ends in {values[4]:g}, which is no score; {advice}")
        if len(values) == 5 or not polygons:
            values = values[:4]
        if len(values) < 4 or math.isnan(category + sum(values)):
            fault = f"line {line} needs the numbers 'class x y width height', or a polygon"
            raise DetectorError(f"{path}: {why_unread(path) or fault}")
        if not (category in names if names is not None else category >= 0 and category.is_integer()):
            raise DetectorError(f"{where} has class {category:g}, not one of the {len(names or ())} names")
        if (largest := max(map(abs, values))) > MAX_SHARE:
            raise DetectorError(
                f"{where} has {largest:g}, which looks like pixels; YOLO needs shares from 0 to 1"
            )
        if len(values) == 4:
            x, y, width, height = values
            box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        elif polygons and _could_be_polygon(values) and polygons():
            box = around_outline(values)
        else:
            raise DetectorError(f"{where} {NO_POLYGON}")
        objects.append(Label(names[int(category)] if names else str(int(category)), box))
    return Labels(str(path), objects, relative=True, class_list=names)


def hold_polygons(paths: Sequence[Path], encoding: Encoding) -> bool:
    """Whether the long rows of a folder's files are polygons. One row can look like either by chance."""
    rows: list[list[float]] = []
    for path in paths[:: len(paths) // SAMPLED + 1]:
        with suppress(DetectorError):  # reported when its image is read
            rows += [row[1:] for row in _rows(path, encoding).values() if len(row) > 6][:SAMPLED]
    # The outline of a mask in several parts crosses itself too, but only poses keep to one length.
    lengths = Counter(map(len, rows))
    common = {size for size, n in lengths.items() if n >= max(BY_CHANCE * len(rows), min(len(lengths), 2))}
    return sum(_is_box_and_more(row, len(row) in common) for row in rows) <= BY_CHANCE * len(rows)


def _rows(path: Path, encoding: Encoding) -> dict[int, list[float]]:
    lines = enumerate(read_lines(path, encoding), 1)
    return {i: [number(word) for word in line.split()] for i, line in lines if line and line[0] != "#"}


def _could_be_polygon(values: Sequence[float]) -> bool:
    """A keypoint's visibility may be 2, and a missing landmark is at -1."""
    return len(values) % 2 == 0 and all(-1 < value < 2 for value in values)


def _is_box_and_more(values: Sequence[float], common_length: bool) -> bool:
    """Whether a row ends in a unit vector, or in points within its box that make a senseless outline."""
    if not _could_be_polygon(values) or (len(values) == 6 and abs(math.hypot(*values[4:]) - 1) < 0.01):
        return True
    if len(values) > MAX_POSE_VALUES:
        return False
    row = np.array(values)
    keypoints = (row[4:].reshape(-1, n)[:, :2] for n in (2, 3) if len(row[4:]) % n == 0)
    if not any((abs(points[points.any(1)] - row[:2]) <= 0.6 * row[2:4]).all() for points in keypoints):
        return False
    if len(row) % 3 == 1 and np.isin(row[6::3], (0, 1)).all():  # each keypoint's visibility
        return True
    # As a polygon, the box's size is a corner far from all the others, or the outline crosses itself.
    corners = row[::2] + 1j * row[1::2]
    others = np.delete(corners, 1)
    if abs(others - corners[1]).min() > 2 * abs(others - others[0]).max() or not row[4:].any():
        return True
    sides = ((np.roll(corners, -1) - corners).conj()[:, None] * (corners - corners[:, None])).imag
    straddles = sides * np.roll(sides, -1, axis=1) < -1e-18  # edge j has an end on each side of edge i
    return common_length and bool((straddles & straddles.T).any())
