"""CVAT's own XML, "for images" and "for video", of a job, a task or a project."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from xml.etree.ElementTree import Element

from detector.data.labels import reading
from detector.data.labels.pairing import Folder
from detector.data.labels.reading import class_name, coordinate, flag, number, written_path
from detector.data.labels.shapes import around_ellipse, around_outline, read_outline, unboxed
from detector.data.labels.split_names import split_named
from detector.data.types import Entry, Label, Labels
from detector.errors import DetectorError

FIELDS = {
    "box": ("xtl", "ytl", "xbr", "ybr"),
    "ellipse": ("cx", "cy", "rx", "ry"),
    "mask": ("left", "top", "width", "height"),
    "polygon": (),
}


def parse(path: Path, folder: Folder) -> Iterator[Entry]:
    """The images of a file, and the frames that its tracks pass through."""
    root = reading.read_xml(path, folder.encoding, reading.MAX_LIST_BYTES)
    shapes: dict[tuple[str, str], list[Element]] = defaultdict(list)  # by subset and name
    sizes = {}
    for place, image in enumerate(root.findall("image"), 1):
        image_key = image.get("subset", ""), class_name(f"{path}: image {place}", "name", image.get("name"))
        shapes[image_key] += [shape for shape in image if shape.tag != "tag"]
        sizes[image_key] = number(image.get("width")), number(image.get("height"))
    tasks = {task.findtext("id"): task for task in root.iterfind("meta//task")}
    first_still = cache(partial(_first_still, path, folder))
    for track in root.findall("track"):
        meta, subset = tasks.get(track.get("task_id"), root), track.get("subset", "")
        width, height = (number(meta.findtext(f".//original_size/{side}")) for side in ("width", "height"))
        where = f"{path}: track {track.get('id')}"
        for shape in track:
            if not flag(where, "outside", shape.get("outside")):
                name = _still(coordinate(where, "frame", shape.get("frame")) + first_still(meta, subset))
                shape.set("label", track.get("label", ""))
                shapes[subset, name].append(shape)
                sizes[subset, name] = width, height
    for (subset, name), items in shapes.items():  # a project has a folder of images for each subset
        read = partial(_labels, f"{path}: {name}", items, sizes[subset, name])
        yield Entry(written_path(subset) / written_path(name), read, split_named(subset))


def _still(frame: float) -> str:
    return f"frame_{frame:06.0f}"


def _first_still(path: Path, folder: Folder, meta: Element, subset: str) -> int:
    """The number in the name of frame 0. CVAT counts from 0 and ffmpeg from 1, so its last is one higher."""
    start, stop, size = (number(meta.findtext(f".//{tag}")) for tag in ("start_frame", "stop_frame", "size"))
    names = [written_path(subset) / _still(frame) for frame in (0, 1, stop + 1 if stop >= 0 else size)]
    zero, one, past_the_end = folder.find(names, path.parent, split_named(subset))
    if zero or not one or (start == 1 and not past_the_end):
        return 0
    if past_the_end:
        return 1
    raise DetectorError(
        f"{path}: its frames count from 0, and the first image, {one[0].name}, could be frame 0 or 1; "
        "add the video's missing frames, or export the images from CVAT"
    )


def _labels(origin: str, shapes: Sequence[Element], size: tuple[float, float]) -> Labels:
    placed = {f"{origin}: shape {place}": shape for place, shape in enumerate(shapes, 1)}
    objects = [_label(where, shape) for where, shape in placed.items() if shape.tag in FIELDS]
    notes = [unboxed(where, shape.tag) for where, shape in placed.items() if shape.tag not in FIELDS]
    return Labels(origin, objects, size, notes=notes)


def _label(where: str, shape: Element) -> Label:
    name = class_name(where, "label", shape.get("label"))
    hard = flag(where, "difficult", shape.findtext("attribute[@name='difficult']"))
    if shape.tag == "polygon":
        pairs = [pair.split(",") for pair in shape.get("points", "").split(";") if pair.strip()]
        return Label(name, around_outline(read_outline(where, pairs)), hard)
    x, y, u, v = (coordinate(where, field, shape.get(field)) for field in FIELDS[shape.tag])
    angle = coordinate(where, "rotation", shape.get("rotation") or 0)
    if shape.tag == "box":
        return Label(name, (x, y, u, v), hard, angle=angle)
    box = (x, y, x + u, y + v) if shape.tag == "mask" else around_ellipse(x, y, u, v, angle)
    return Label(name, box, hard)
