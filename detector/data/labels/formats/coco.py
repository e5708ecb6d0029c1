"""COCO: a JSON file for each split, or one for all, with the images somewhere near."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from urllib.parse import unquote

from detector.data.labels import reading
from detector.data.labels.formats.listings import read_listings
from detector.data.labels.formats.recognition import why_unread
from detector.data.labels.pairing import Folder
from detector.data.labels.reading import Record, coordinate, flag, number, records, written_path
from detector.data.labels.split_names import splits_of_files
from detector.data.types import Entry, Label, Labels, grouped
from detector.errors import DetectorError
from detector.text import clean, counted

# The files of a COCO download that lie beside the instances. Some are too long to parse for nothing.
COMPANIONS = ("captions_", "person_keypoints_", "image_info_", "stuff_", "panoptic_")
DOWNLOAD = re.compile(r"instances_((?:train|val)20\d\d)")
SECTIONS = ("images", "annotations", "categories")


class NotCocoError(DetectorError):
    """A sound JSON file of another kind."""


def read(folder: Folder, paths: Sequence[Path]) -> Iterable[Entry]:
    """Read the files that hold boxes. One with keypoints counts only if its split has no other."""
    splits, skipped = splits_of_files(paths, folder.root), _not_worth_parsing(paths, folder)
    load = cache(lambda path: CocoFile(path, folder.encoding))

    def has_only_boxes(path: Path) -> bool:
        try:
            return path not in skipped and load(path).has_labels and not load(path).has_keypoints
        except DetectorError:  # `parse` meets it again
            return False

    def parse(path: Path, folder: Folder) -> Iterator[Entry]:
        siblings = (other for other in paths if other.parent == path.parent and splits[other] == splits[path])
        try:
            if path in skipped:
                folder.notes.append(f"{path}: skipped, as {skipped[path]}")
            elif not (file := load(path)).has_labels:
                folder.notes.append(f"{path}: has no object annotations; skipped")
            elif file.has_keypoints and any(map(has_only_boxes, siblings)):
                folder.notes.append(f"{path}: skipped, as it holds keypoints")
            else:
                folder.notes += [f"{path}: {note}" for note in file.notes()]
                for name in file.images:
                    yield Entry(name, partial(file.labels, name), category_ids=file.category_ids)
        except NotCocoError as error:
            folder.notes.append(f"{error}; skipped")

    return read_listings(parse, folder, paths)


def _not_worth_parsing(paths: Sequence[Path], folder: Folder) -> dict[Path, str]:
    """Those files, each with the reason."""
    wanted = [path for path in paths if not path.name.startswith(COMPANIONS)] or list(paths)
    reasons = {path: "it is not an instances file" for path in paths if path not in wanted}
    # The download has every split's annotations, but people fetch only some of the images.
    names = {path: match[1] for path in wanted if (match := DOWNLOAD.fullmatch(path.stem))}
    absent = {p: f"there is no {n} folder of images" for p, n in names.items() if n not in folder.by_folder}
    return reasons | absent if len(absent) < len(names) else reasons


class CocoFile:
    """The content of one file. `images` has the records of each file name."""

    def __init__(self, path: Path, encoding: reading.Encoding = "utf-8") -> None:
        self.path, content = path, reading.read_json(path, encoding, _without_mask)
        if not isinstance(content, dict) or not isinstance(content.get("images"), list):
            reason = why_unread(path) or "not a COCO file, as it has no list of images"
            raise NotCocoError(f"{path}: {reason}")
        images, items, categories = (records(path, content, key) for key in SECTIONS)
        other_task = items and items[0].keys() & {"caption", "segments_info"}
        self.has_labels = "annotations" in content and not other_task
        self.has_keypoints = any(category.get("keypoints") for category in categories)

        self.images = grouped((self._file_name(i, image), image) for i, image in enumerate(images, 1))
        self._owners = grouped((_id(r["id"]), name) for name, listed in self.images.items() for r in listed)
        self._annotations = grouped((_id(item.get("image_id")), item) for item in items)

        self._names: dict[str, str] = {}
        for item in categories:
            name, category = clean(str(item.get("name"))), _id(item.get("id"))
            if not name or None in (item.get("name"), item.get("id")):
                raise DetectorError(f"{path}: each category needs an id and a name")
            if (other := self._names.setdefault(category, name)) != name:
                raise DetectorError(f"{path}: category id {category} is both {other!r} and {name!r}")
        # Roboflow adds a parent category with no boxes, often under the name of a real one.
        self._uses = Counter(_id(item.get("category_id")) for item in items)
        ids = {self._names[c]: number(c) for c in sorted(self._names, key=self._uses.__getitem__)}
        whole = all(value.is_integer() for value in ids.values())
        self.category_ids = {name: int(value) for name, value in ids.items()} if whole else {}

    def notes(self) -> Iterator[str]:
        """What is skipped or merged in reading the file."""
        used = Counter(name for category, name in self._names.items() if self._uses[category])
        yield from (
            f"{n} categories named {name!r} are read as one class" for name, n in used.items() if n > 1
        )
        for name, listed in self.images.items():
            if listed[1:]:
                yield f"{name} is listed {len(listed)} times, and read once with all its boxes"
        for image, items in self._annotations.items():
            if image not in self._owners:
                yield f"skipped {counted(len(items), 'annotation')} of image id {image}, which is not listed"

    def labels(self, name: Path) -> Labels:
        """The objects of the image with this file name."""
        where, listed = f"{self.path}: {name}", self.images[name]
        objects: list[Label] = []
        for image in (ids := list(dict.fromkeys(_id(record["id"]) for record in listed))):
            items = self._annotations.get(image, [])
            if items and (others := set(self._owners[image]) - {name}):
                raise DetectorError(f"{where}: shares image id {image} with {min(others)}; give each its own")
            objects += [self._label(where, item) for item in items]
        size = number(listed[0].get("width")), number(listed[0].get("height"))
        return Labels(where, objects, size, image_ids=ids)

    def _file_name(self, place: int, image: Record) -> Path:
        text = image.get("file_name") or unquote(str(image.get("coco_url") or ""))
        if not isinstance(text, str) or not text.strip() or image.get("id") is None:
            raise DetectorError(f"{self.path}: image {place} of the list needs an id and a file_name")
        return written_path(text)

    def _label(self, where: str, item: Record) -> Label:
        where = f"{where}: annotation {_id(item.get('id', ''))}".rstrip()
        if (category := _id(item.get("category_id"))) not in self._names:
            raise DetectorError(f"{where} has category_id {category}, which is not among the categories")
        if not isinstance(box := item.get("bbox"), list) or len(box) != 4:
            raise DetectorError(f"{where} needs a bbox of x, y, width and height, got {box!r:.60}")
        crowd, ignore = (flag(where, field, item.get(field)) for field in ("iscrowd", "ignore"))
        x, y, w, h = (coordinate(where, "bbox", value) for value in box)
        area, cvat = number(item.get("area")), item.get("attributes")
        angle = number(cvat.get("rotation") or 0) if isinstance(cvat, dict) else 0
        return Label(self._names[category], (x, y, x + w, y + h), ignore, crowd, area, angle)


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
