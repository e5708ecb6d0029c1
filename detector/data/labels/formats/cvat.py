"""CVAT's own XML, "for images" and "for video", of a job, a task or a project."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

from detector.data.labels.formats.listings import Listed, Listing
from detector.data.labels.reading import (
    MAX_LIST_BYTES,
    coordinate,
    flag,
    head,
    number,
    read_xml,
    written_path,
)
from detector.data.labels.shapes import around_ellipse, around_points, read_points, unboxed
from detector.data.labels.split_names import split_named
from detector.data.types import Label, Labels
from detector.errors import DetectorError
from detector.text import clean

FIELDS = {
    "box": ("xtl", "ytl", "xbr", "ybr"),
    "ellipse": ("cx", "cy", "rx", "ry"),
    "mask": ("left", "top", "width", "height"),
    "polygon": (),
}


def is_cvat(path: Path) -> bool:
    """Whether an XML file starts as CVAT's do."""
    return bool(re.search(rb"<annotations[\s>].*<(meta|image|track)[\s>]", head(path), re.DOTALL))


def parse_cvat(path: Path) -> Listing:
    """The images of a file, and the frames that its tracks pass through."""
    root = read_xml(path, MAX_LIST_BYTES)
    shapes: dict[tuple[str, str], list[Element]] = defaultdict(list)  # by subset and name
    sizes = {}
    for place, image in enumerate(root.findall("image"), 1):
        if not (name := clean(image.get("name"))):
            raise DetectorError(f"{path}: image {place} has no name")
        shapes[image.get("subset", ""), name] += [shape for shape in image if shape.tag != "tag"]
        sizes[image.get("subset", ""), name] = number(image.get("width")), number(image.get("height"))
    tasks = {task.findtext("id"): task for task in root.iterfind("meta//task")}
    for track in root.findall("track"):
        meta = tasks.get(track.get("task_id"), root)
        width, height = (number(meta.findtext(f".//original_size/{side}")) for side in ("width", "height"))
        for shape in track:
            if not flag(shape.get("outside")):
                frame = coordinate(f"{path}: track {track.get('id')}", "frame", shape.get("frame"))
                image_key = track.get("subset", ""), f"frame_{frame:06.0f}"
                shape.set("label", track.get("label", ""))
                shapes[image_key].append(shape)
                sizes[image_key] = width, height
    # A project keeps each subset's images in a folder of that name.
    return Listing(
        [
            Listed(
                written_path(subset) / written_path(name),
                partial(_labels, f"{path}: {name}", items, sizes[subset, name]),
                split_named(subset),
            )
            for (subset, name), items in shapes.items()
        ]
    )


def _labels(origin: str, shapes: Sequence[Element], size: tuple[float, float]) -> Labels:
    objects, notes = [], []
    for place, shape in enumerate(shapes, 1):
        where = f"{origin}: shape {place}"
        if shape.tag in FIELDS:
            objects.append(_label(where, shape))
        else:
            notes.append(unboxed(where, shape.tag))
    return Labels(origin, objects, size, notes=notes)


def _label(where: str, shape: Element) -> Label:
    if not (name := clean(shape.get("label"))):
        raise DetectorError(f"{where} has no label")
    hard = bool(flag(shape.findtext("attribute[@name='difficult']")))
    if shape.tag == "polygon":
        pairs = [pair.split(",") for pair in shape.get("points", "").split(";") if pair.strip()]
        return Label(name, around_points(read_points(where, pairs)), hard)
    x, y, u, v = (coordinate(where, field, shape.get(field)) for field in FIELDS[shape.tag])
    angle = coordinate(where, "rotation", shape.get("rotation") or 0)
    if shape.tag == "box":
        return Label(name, (x, y, u, v), hard, angle=angle)
    return Label(
        name, (x, y, x + u, y + v) if shape.tag == "mask" else around_ellipse(x, y, u, v, angle), hard
    )
