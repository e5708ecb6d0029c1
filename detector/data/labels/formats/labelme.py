"""LabelMe: one JSON file for each image. AnyLabeling writes the same."""

import math
import re
from pathlib import Path

from detector.data.labels.formats.per_image import PerImage
from detector.data.labels.reading import Record, flag, head, number, read_json, records
from detector.data.labels.shapes import Point, around_ellipse, around_points, read_points, unboxed
from detector.data.types import Label, Labels
from detector.errors import DetectorError
from detector.text import clean, fold

NO_AREAS = ("point", "points", "line", "linestrip")
NO_OBJECTS = ("__ignore__", "_background_")  # LabelMe's own names


def _claims(path: Path) -> bool:
    return bool(re.search(rb'"shapes"\s*:\s*\[|"imageData"\s*:', head(path)))


def _load(path: Path) -> Record:
    content = read_json(path)
    if not isinstance(content, dict) or "shapes" not in content:
        raise DetectorError(f"{path}: not a LabelMe file, as it has no list of shapes")
    return content


def _labels(path: Path) -> Labels:
    content, notes = _load(path), []
    objects: dict[tuple[str, bool, str], list[Point]] = {}
    for place, shape in enumerate(records(str(path), content, "shapes"), 1):
        where, kind = f"{path}: shape {place}", fold(str(shape.get("shape_type") or "polygon"))
        if shape.get("label") is None or not (name := clean(str(shape["label"]))):
            raise DetectorError(f"{where} has no label")
        if kind in NO_AREAS or name in NO_OBJECTS:
            notes.append(unboxed(where, kind if kind in NO_AREAS else name))
            continue
        points = read_points(where, shape.get("points"))
        if kind == "circle":  # its centre, and a point of its rim
            radius = math.dist(points[0], points[-1])
            x1, y1, x2, y2 = around_ellipse(*points[0], radius, radius)
            points = [(x1, y1), (x2, y2)]
        # Polygons of one label and group are the parts of one object.
        whole = kind != "polygon" or shape.get("group_id") is None
        identity = where if whole else str(shape["group_id"])
        objects.setdefault((name, bool(flag(shape.get("difficult"))), identity), []).extend(points)
    labels = [Label(name, around_points(points), hard) for (name, hard, _), points in objects.items()]
    size = number(content.get("imageWidth")), number(content.get("imageHeight"))
    return Labels(str(path), labels, size, notes=notes)


LABELME = PerImage("LabelMe", ".json", _claims, lambda path: str(_load(path).get("imagePath") or ""), _labels)
