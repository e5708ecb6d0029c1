"""The content of one COCO JSON file."""

import math
from collections import Counter, defaultdict
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from detector.data.labels.formats.unread import why_unread
from detector.data.labels.reading import (
    Encoding,
    Record,
    coordinate,
    flag,
    number,
    read_json,
    records,
    written_path,
)
from detector.data.types import Label, Labels
from detector.errors import DetectorError
from detector.text import clean, counted


class NotCocoError(DetectorError):
    """A sound JSON file of another kind."""


class CocoFile:
    """`images` has the records of each file name, and `labels` gives that image's objects."""

    def __init__(self, path: Path, encoding: Encoding = "utf-8") -> None:
        self.path, content = path, read_json(path, encoding, _without_mask)
        if not isinstance(content, dict) or not isinstance(content.get("images"), list):
            raise NotCocoError(
                f"{path}: {why_unread(path) or 'not a COCO file, as it has no list of images'}"
            )
        images, annotations, categories = (
            records(str(path), content, key) for key in ("images", "annotations", "categories")
        )
        self.has_labels = "annotations" in content and not any(
            "caption" in item or "segments_info" in item for item in annotations[:1]
        )
        self.has_keypoints = any(item.get("keypoints") for item in categories)

        self.images: dict[PurePosixPath, list[Record]] = defaultdict(list)
        self._owners: dict[str, set[PurePosixPath]] = defaultdict(set)
        for place, image in enumerate(images, 1):
            text = image.get("file_name") or unquote(str(image.get("coco_url") or ""))
            if not isinstance(text, str) or not text.strip() or image.get("id") is None:
                raise DetectorError(f"{path}: image {place} of the list needs an id and a file_name")
            self.images[written_path(text)].append(image)
            self._owners[_id(image["id"])].add(written_path(text))
        self._annotations: dict[str, list[Record]] = defaultdict(list)
        for item in annotations:
            self._annotations[_id(item.get("image_id"))].append(item)

        self._names: dict[str, str] = {}
        for item in categories:
            name, category = clean(str(item.get("name"))), _id(item.get("id"))
            if not name or None in (item.get("name"), item.get("id")):
                raise DetectorError(f"{path}: each category needs an id and a name")
            if (other := self._names.setdefault(category, name)) != name:
                raise DetectorError(f"{path}: category id {category} is both {other!r} and {name!r}")
        # Roboflow adds a parent category with no boxes, often under the name of a real one.
        self._uses = Counter(_id(item.get("category_id")) for item in annotations)
        by_use = sorted(self._names, key=lambda category: self._uses[category])
        ids = {self._names[category]: number(category) for category in by_use}
        whole = all(value.is_integer() for value in ids.values())
        self.category_ids = {name: int(value) for name, value in ids.items()} if whole else {}

    def notes(self) -> list[str]:
        """What is skipped or merged in reading the file."""
        used = Counter(name for category, name in self._names.items() if self._uses[category])
        notes = [f"{n} categories named {name!r} are read as one class" for name, n in used.items() if n > 1]
        notes += [
            f"{name} is listed {len(listed)} times, and read once with all its boxes"
            for name, listed in self.images.items()
            if len(listed) > 1
        ]
        notes += [
            f"skipped {counted(len(items), 'annotation')} of image id {image}, which is not among its images"
            for image, items in self._annotations.items()
            if image not in self._owners
        ]
        return [f"{self.path}: {note}" for note in notes]

    def labels(self, name: PurePosixPath) -> Labels:
        """The objects of the image with this file name."""
        where, listed = f"{self.path}: {name}", self.images[name]
        objects: list[Label] = []
        for image in (ids := list(dict.fromkeys(_id(record["id"]) for record in listed))):
            items = self._annotations.get(image, [])
            if items and (others := self._owners[image] - {name}):
                raise DetectorError(f"{where}: shares image id {image} with {min(others)}; give each its own")
            objects += [self._label(where, item) for item in items]
        size = number(listed[0].get("width")), number(listed[0].get("height"))
        return Labels(where, objects, size, image_ids=ids)

    def _label(self, where: str, item: Record) -> Label:
        where = f"{where}: annotation {_id(item.get('id', ''))}".rstrip()
        if (category := _id(item.get("category_id"))) not in self._names:
            raise DetectorError(f"{where} has category_id {category}, which is not among the categories")
        box = item.get("bbox")
        if not isinstance(box, list) or len(box) != 4:
            raise DetectorError(f"{where} needs a bbox of x, y, width and height, got {box!r:.60}")
        crowd, ignore = (flag(where, field, item.get(field)) for field in ("iscrowd", "ignore"))
        x, y, width, height = (coordinate(where, "bbox", value) for value in box)
        area = number(item.get("area"))
        corners = x, y, x + width, y + height
        attributes = item.get("attributes")  # CVAT's
        angle = number(attributes.get("rotation") or 0) if isinstance(attributes, dict) else 0
        return Label(self._names[category], corners, ignore, crowd, area if area > 0 else None, angle)


def _without_mask(item: Record) -> Record:
    """Drop each mask as it is parsed, as masks are most of a file. A polygon stands in for a missing box."""
    polygons = item.pop("segmentation", None)
    if not item.get("bbox") and isinstance(polygons, list) and all(isinstance(p, list) for p in polygons):
        xs, ys = ([number(value) for polygon in polygons for value in polygon[axis::2]] for axis in (0, 1))
        if ys and not math.isnan(sum(xs) + sum(ys)):
            item["bbox"] = [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
    return item


def _id(value: object) -> str:
    """The same for 7, 7.0 and "7"."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
