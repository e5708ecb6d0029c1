"""LabelMe: one JSON file for each image. AnyLabeling writes the same."""

import math
from pathlib import Path

from detector.data.labels.reading import Encoding, class_name, flag, number, read_json, records
from detector.data.labels.shapes import around_ellipse, around_outline, read_outline, unboxed
from detector.data.types import Label, Labels
from detector.errors import DetectorError
from detector.text import fold

NO_AREAS = ("point", "points", "line", "linestrip")
NO_OBJECTS = ("__ignore__", "_background_")  # LabelMe's own names


def parse(path: Path, encoding: Encoding) -> Labels:
    """The objects in one file."""
    content, notes = read_json(path, encoding), []
    if not isinstance(content, dict) or "shapes" not in content:
        raise DetectorError(f"{path}: not a LabelMe file, as it has no list of shapes")
    objects: dict[tuple[str, bool, str], list[float]] = {}
    for place, shape in enumerate(records(path, content, "shapes"), 1):
        where, kind = f"{path}: shape {place}", fold(str(shape.get("shape_type") or "polygon"))
        name = class_name(where, "label", shape.get("label"))
        if kind in NO_AREAS or name in NO_OBJECTS:
            notes.append(unboxed(where, kind if kind in NO_AREAS else name))
            continue
        points = read_outline(where, shape.get("points"))
        if kind == "circle":  # its centre, and a point of its rim
            radius = math.dist(points[:2], points[-2:])
            points = list(around_ellipse(points[0], points[1], radius, radius))
        # Polygons of one label and group are the parts of one object.
        whole = kind != "polygon" or shape.get("group_id") is None
        identity = where if whole else str(shape["group_id"])
        hard = flag(where, "difficult", shape.get("difficult"))
        objects.setdefault((name, hard, identity), []).extend(points)
    labels = [Label(name, around_outline(points), hard) for (name, hard, _), points in objects.items()]
    size = number(content.get("imageWidth")), number(content.get("imageHeight"))
    return Labels(str(path), labels, size, notes=notes, image_name=str(content.get("imagePath") or ""))
