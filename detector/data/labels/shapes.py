"""The boxes around the other shapes that labelling tools draw."""

import math
from collections.abc import Sequence

from detector.data.labels.reading import coordinate
from detector.data.types import Box
from detector.errors import DetectorError


def read_outline(where: str, pairs: object) -> list[float]:
    """A list of `[x, y]`, checked, as x, y, x, y and so on."""
    if not (isinstance(pairs, list) and pairs and all(isinstance(p, list) and len(p) == 2 for p in pairs)):
        raise DetectorError(f"{where} needs points as pairs of x and y, got {pairs!r:.60}")
    return [coordinate(where, "points", value) for pair in pairs for value in pair]


def around_outline(values: Sequence[float]) -> Box:
    """The box around a polygon that is written as x, y, x, y and so on."""
    return min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])


def around_ellipse(x: float, y: float, rx: float, ry: float, degrees: float = 0) -> Box:
    """The box around an ellipse that is rotated about its centre."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    dx, dy = math.hypot(rx * cos, ry * sin), math.hypot(rx * sin, ry * cos)
    return x - dx, y - dy, x + dx, y + dy


def around_rotated(box: Box, degrees: float, pivot: tuple[float, float] | None = None) -> Box:
    """The box around one that is rotated clockwise about `pivot`, by default its centre."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    x, y = pivot or ((box[0] + box[2]) / 2, (box[1] + box[3]) / 2)
    corners = [(u - x, v - y) for u in box[0::2] for v in box[1::2]]
    return around_outline([end for u, v in corners for end in (x + u * cos - v * sin, y + u * sin + v * cos)])


def unboxed(where: str, kind: object) -> str:
    """The note for a shape that gives no box."""
    return f"{where}: skipped, as a shape of type {kind!r:.40} gives no box"
