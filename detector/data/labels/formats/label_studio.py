"""Label Studio's JSON and JSON-MIN exports. Its coordinates are percentages of the image's sides."""

from collections.abc import Iterator, Sequence, Set
from functools import partial
from pathlib import Path

from detector.data.images import SUFFIXES
from detector.data.labels.formats.recognition import STORAGE_FILE
from detector.data.labels.pairing import UPLOAD, Folder
from detector.data.labels.reading import Record, coordinate, number, read_json, records, written_path
from detector.data.labels.shapes import around_ellipse, around_outline, around_rotated, read_outline, unboxed
from detector.data.types import Box, Entry, Label, Labels, grouped
from detector.errors import DetectorError
from detector.text import clean

GEOMETRY = ("x", "y", "width", "height", "radiusX", "radiusY", "rotation", "points")
SHAPES = {"height", "radiusX", "points"}  # a region with an area has one of these


def parse(path: Path, folder: Folder) -> Iterator[Entry]:
    """The images that someone has annotated."""
    annotations = list(_annotations(path, read_json(path, folder.encoding)))
    targets = {str(r.get("to_name")) for *_, regions in annotations for r in regions if r.keys() & SHAPES}
    versions = grouped(
        (name, (annotation, [region for region in regions if target in (None, region.get("to_name"))]))
        for where, data, annotation, regions in annotations
        for target, name in _images(where, data, targets).items()
    )
    for name, found in versions.items():
        where, (_, regions) = f"{path}: {name.name}", max(reversed(found), key=lambda pair: _rank(pair[0]))
        if found[1:]:
            choice = "read the ground truth, else the latest"
            folder.notes.append(f"{where} has {len(found)} annotations; {choice}")
        yield Entry(name, partial(_labels, where, regions))


def _annotations(path: Path, content: object) -> Iterator[tuple[str, Record, Record, list[Record]]]:
    """Each annotation's place, task data, record and regions. Predictions, drafts and skips are left out."""
    tasks = records(path, {"tasks": content if isinstance(content, list) else [content]}, "tasks")
    for place, task in enumerate(tasks, 1):
        where = f"{path}: task {task.get('id', place)}"
        if isinstance(task.get("task"), dict) and "result" in task:
            raise DetectorError(f"{path}: {STORAGE_FILE}")
        if isinstance(task.get("data"), dict):
            for done in records(where, task, "annotations") or records(where, task, "completions"):
                if not done.get("was_cancelled") and not done.get("skipped"):
                    results = [r for r in records(where, done, "result") if isinstance(r.get("value"), dict)]
                    yield where, task["data"], done, [result | result["value"] for result in results]
        else:  # JSON-MIN has a record for each annotation, with its regions under the names of their tools
            items = (item for value in task.values() if isinstance(value, list) for item in value)
            regions = [item for item in items if isinstance(item, dict)]
            if regions or task.get("annotation_id"):
                yield where, task, task, regions


def _rank(annotation: Record) -> tuple[bool, str]:
    time = annotation.get("updated_at") or annotation.get("created_at") or ""
    return bool(annotation.get("ground_truth")), str(time)


def _images(where: str, data: Record, targets: Set[str]) -> dict[str | None, Path]:
    """A task's image under None. Of several, each that regions are drawn on, under their `to_name`."""
    names = {key: written_path(value) for key, value in data.items() if isinstance(value, str)}
    # The project chooses the keys, so an image is known by its suffix.
    images = {key: name for key, name in names.items() if key == "image" or name.suffix.lower() in SUFFIXES}
    # A bare name beside a path to that file only says what the image was called.
    called = {UPLOAD.sub("", name.name) for name in images.values() if name.parent.parts}
    images = {key: name for key, name in images.items() if str(name) not in called}
    if len(images) > 1 and targets <= images.keys():
        return {key: name for key, name in images.items() if key in targets}
    if len(set(images.values())) == 1:
        return {None: next(iter(images.values()))}
    cause = f"the images {', '.join(images)}, and its regions do not say which they are on"
    raise DetectorError(
        f"{where} has {cause if images else 'no image, or a list of images'}; "
        "give each Label Studio task one image, and export the project as JSON"
    )


def _labels(origin: str, regions: Sequence[Record]) -> Labels:
    objects, notes, size = [], [], None
    # A region is repeated for each tool that says something about it, and only one of them need be its class.
    named: dict[str, bool] = {}
    for place, region in enumerate(regions, 1):
        where = f"{origin}: region {place}"
        classes = [v for key, v in region.items() if key.endswith("labels") and isinstance(v, list)]
        names = [name for group in classes for value in group if (name := clean(str(value)))]
        if not region.keys() & SHAPES:
            notes += [unboxed(where, region.get("type", "point or brush"))] if names else []
            continue
        geometry = str([region.get(key) for key in GEOMETRY])
        named[geometry] = named.get(geometry, False) or bool(names)
        width, height = number(region.get("original_width")), number(region.get("original_height"))
        if width > 0 and height > 0:
            size = width, height
        elif abs(number(region.get("rotation"))) > 0:
            raise DetectorError(f"{where} is rotated, so it needs original_width and original_height")
        objects += [Label(name, _shares(where, region, size[0] / size[1] if size else 1)) for name in names]
    if not all(named.values()):
        raise DetectorError(f"{origin}: has a region with no label")
    return Labels(origin, objects, size, relative=True, notes=notes)


def _shares(where: str, region: Record, aspect: float) -> Box:
    """Shapes rotate in pixels, so x is measured in the image's heights meanwhile."""
    if "points" in region:
        return around_outline([value / 100 for value in read_outline(where, region["points"])])
    sides = ("radiusX", "radiusY") if "radiusX" in region else ("width", "height")
    x, y, u, v = (coordinate(where, key, region.get(key)) / 100 for key in ("x", "y", *sides))
    x, u, angle = x * aspect, u * aspect, coordinate(where, "rotation", region.get("rotation") or 0)
    if "radiusX" in region:
        box = around_ellipse(x, y, u, v, angle)
    else:
        box = around_rotated((x, y, x + u, y + v), angle, (x, y))
    return box[0] / aspect, box[1], box[2] / aspect, box[3]
