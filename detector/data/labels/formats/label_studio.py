"""Label Studio's JSON and JSON-MIN exports. Its coordinates are percentages of the image's sides."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path, PurePosixPath

from detector.data.images import SUFFIXES
from detector.data.labels.formats.listings import Listed, Listing
from detector.data.labels.reading import Record, coordinate, head, number, read_json, records, written_path
from detector.data.labels.shapes import around_ellipse, around_points, around_turned, read_points, unboxed
from detector.data.types import Box, Label, Labels
from detector.errors import DetectorError
from detector.text import clean

GEOMETRY = ("x", "y", "width", "height", "radiusX", "radiusY", "rotation", "points")
SIGNS = rb'"(original_width|annotation_id|was_cancelled|from_name|rectanglelabels|total_annotations)"\s*:'


def is_label_studio(path: Path) -> bool:
    """Whether a JSON file starts as an export does. Other tools' COCO files have some of its keys."""
    start = head(path)
    return bool(re.search(SIGNS, start)) and not re.search(
        rb'"(file_name|category_id|categories)"\s*:', start
    )


def parse_label_studio(path: Path) -> Listing:
    """The tasks that someone has annotated. Predictions, drafts and skipped tasks are no labels."""
    content = read_json(path)
    tasks = records(str(path), {"tasks": content if isinstance(content, list) else [content]}, "tasks")
    versions: dict[PurePosixPath, list[tuple[Record, list[Record]]]] = defaultdict(list)
    for place, task in enumerate(tasks, 1):
        where = f"{path}: task {task.get('id', place)}"
        if isinstance(task.get("data"), dict):
            for done in records(where, task, "annotations") or records(where, task, "completions"):
                if not done.get("was_cancelled") and not done.get("skipped"):
                    results = [r for r in records(where, done, "result") if isinstance(r.get("value"), dict)]
                    versions[_image(where, task["data"])].append((done, [r | r["value"] for r in results]))
        else:  # JSON-MIN has a record for each annotation, with its regions under the names of their tools
            items = (item for value in task.values() if isinstance(value, list) for item in value)
            regions = [item for item in items if isinstance(item, dict)]
            if regions or task.get("annotation_id"):
                versions[_image(where, task)].append((task, regions))
    images, notes = [], []
    for name, found in versions.items():
        _, regions = max(reversed(found), key=lambda version: _rank(version[0]))
        images.append(Listed(name, partial(_labels, f"{path}: {name.name}", regions)))
        if len(found) > 1:
            notes.append(
                f"{path}: {name.name} has {len(found)} annotations; read the ground truth, else the latest"
            )
    return Listing(images, notes)


def _rank(annotation: Record) -> tuple[bool, str]:
    return bool(annotation.get("ground_truth")), str(
        annotation.get("updated_at") or annotation.get("created_at") or ""
    )


def _image(where: str, data: Record) -> PurePosixPath:
    """The project chooses the key, so the image is known by its suffix."""
    names = {key: written_path(value) for key, value in data.items() if isinstance(value, str)}
    images = {name for name in names.values() if name.suffix.lower() in SUFFIXES}
    if "image" not in names and len(images) != 1:
        raise DetectorError(f"{where} needs one image in its data, found {len(images)}")
    return names["image"] if "image" in names else images.pop()


def _labels(origin: str, regions: Sequence[Record]) -> Labels:
    objects, notes, size = [], [], None
    # A region is repeated for each tool that says something about it, and only one of them need be its class.
    named: dict[str, bool] = {}
    for place, region in enumerate(regions, 1):
        where = f"{origin}: region {place}"
        classes = [
            value for key, value in region.items() if key.endswith("labels") and isinstance(value, list)
        ]
        names = [name for group in classes for value in group if (name := clean(str(value)))]
        if not region.keys() & {"height", "radiusX", "points"}:
            notes += [unboxed(where, region.get("type", "point or brush"))] if names else []
            continue
        geometry = str([region.get(key) for key in GEOMETRY])
        named[geometry] = named.get(geometry, False) or bool(names)
        width, height = number(region.get("original_width")), number(region.get("original_height"))
        if width > 0 and height > 0:
            size = width, height
        elif number(region.get("rotation")) > 0 or number(region.get("rotation")) < 0:
            raise DetectorError(f"{where} is turned, so it needs original_width and original_height")
        objects += [Label(name, _shares(where, region, size[0] / size[1] if size else 1)) for name in names]
    if not all(named.values()):
        raise DetectorError(f"{origin}: has a region with no label")
    return Labels(origin, objects, size, relative=True, notes=notes)


def _shares(where: str, region: Record, aspect: float) -> Box:
    """Shapes turn in pixels, so x is measured in the image's heights meanwhile."""
    if "points" in region:
        return around_points([(x / 100, y / 100) for x, y in read_points(where, region["points"])])
    sides = ("radiusX", "radiusY") if "radiusX" in region else ("width", "height")
    x, y, u, v = (coordinate(where, key, region.get(key)) / 100 for key in ("x", "y", *sides))
    x, u, angle = x * aspect, u * aspect, coordinate(where, "rotation", region.get("rotation") or 0)
    box = (
        around_ellipse(x, y, u, v, angle)
        if "radiusX" in region
        else around_turned((x, y, x + u, y + v), angle, (x, y))
    )
    return box[0] / aspect, box[1], box[2] / aspect, box[3]
