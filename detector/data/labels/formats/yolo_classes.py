"""Which list names the class numbers in a YOLO label file. Each batch of labels may have its own."""

import os
from pathlib import Path

from detector.data.labels.formats.recognition import YAML, is_class_list, is_yolo_config
from detector.data.labels.pairing import Folder, best_by
from detector.data.labels.reading import MAX_YAML_BYTES, Encoding, number, read_lines, read_yaml
from detector.errors import DetectorError
from detector.text import clean

MAX_CLASSES = 100_000
NULLS = ("", "~", "null", "Null", "NULL", "None")


class Config:
    """A file such as `data.yaml`, with its `names` by class number."""

    def __init__(self, path: Path, encoding: Encoding) -> None:
        self.path, self.content = path, read_yaml(path, encoding)
        if not isinstance(self.content, dict):
            raise DetectorError(f"{path}: needs the keys train, val and names")
        names, count = self.content.get("names"), number(self.content.get("nc"))
        if not names and count.is_integer() and 0 < count <= MAX_CLASSES:
            names = [str(i) for i in range(int(count))]
        if isinstance(names, list):
            names = dict(enumerate(names))
        if not isinstance(names, dict) or not names:
            raise DetectorError(
                f"{path}: needs 'names', a list of class names or a mapping from 0, 1, ... to them"
            )
        for key, name in names.items():
            if not number(key).is_integer() or not isinstance(name, str) or not clean(name):
                raise DetectorError(f"{path}: 'names' needs a whole number and a name for class {key}")
        self.names = {int(number(key)): clean(name) for key, name in names.items()}

    def paths(self, key: str) -> list[str]:
        """The paths under a key, which may have none, one or a list."""
        value = self.content.get(key, [])
        values = value if isinstance(value, list) else [value]
        if not all(isinstance(item, str) for item in values):
            raise DetectorError(f"{self.path}: {key!r} must be a path or a list of paths")
        return [item for item in dict.fromkeys(values) if item.strip() not in NULLS]


class ClassLists:
    """The class lists in a folder and beside the labels. `config` is the YAML file in use."""

    def __init__(self, folder: Folder, config: Config | None) -> None:
        self._encoding, self._notes, self._config = folder.encoding, folder.notes, config
        self._root = _whole(config.path.parent if config else folder.root)
        self._lists = list(filter(_has_names, folder.files))

    def names(self, labels: Path, images: Path) -> dict[int, str] | None:
        """The names for a folder of labels, or None if there is no list."""
        config, nearest = self._config, self._nearest(labels, images)
        if not config and not nearest:
            outcome = "so YOLO's class numbers are the names"
            self._notes.append(f"{self._root}: has no classes.txt or data.yaml, {outcome}")
            return None
        path, names = (config.path, config.names) if config else (nearest[0], self._read(nearest[0]))
        for other in nearest:
            home = _whole(other.parent)
            local = home != self._root and any(_whole(f).is_relative_to(home) for f in (labels, images))
            try:
                own = self._read(other)
            except DetectorError:
                if not config or (local and other.suffix.lower() not in YAML):
                    raise  # it may be the one that counts
                continue
            if not config and other.name == path.name and own != names:
                raise DetectorError(f"{labels}: its classes could be those of {path} or of {other}; keep one")
            # Other names mean that the YAML file renamed the classes. The same ones in another order do not.
            if any(name in names.values() and names.get(i) != name for i, name in own.items()):
                used = config and local and set(own.values()) <= set(names.values())
                outcome = f"is used for {labels}" if used else "is not read"
                self._notes.append(f"{other}: numbers the classes otherwise than {path}, and {outcome}")
                if used:
                    return own
        return names

    def _read(self, path: Path) -> dict[int, str]:
        """The names in a YAML file or in one such as `classes.txt`: one a line, or all on one with commas."""
        if path.suffix.lower() in YAML:
            return Config(path, self._encoding).names
        text = "\n".join(read_lines(path, self._encoding, MAX_YAML_BYTES)).strip()
        names = text.split("\n") if "\n" in text else [clean(name) for name in text.rstrip(", ").split(",")]
        if text and "" in names:
            advice = "and some tools count it; name it or remove it"
            raise DetectorError(f"{path}: class {names.index('')} is empty, {advice}")
        return dict(enumerate(names)) if text else {}

    def _nearest(self, labels: Path, images: Path) -> list[Path]:
        """The lists in the innermost folder around the labels that holds any, at the least depth in it."""
        # A YAML file may lead out of its folder, which is not searched if the file was named.
        around = {labels, images, labels.parent, labels.parent.parent} if self._config else set()
        beside = sorted(path for folder in around for path in folder.glob("[!.]*") if _has_names(path))
        labels, images = _whole(labels), _whole(images)

        def nearness(path: Path) -> tuple[bool, bool, int, int]:
            home = _whole(path.parent)
            shared = len(Path(os.path.commonpath([home, labels])).parts)
            return home == labels, home == images, shared, -len(home.parts)

        nearest = best_by(nearness, dict.fromkeys([*self._lists, *beside]))
        return sorted(nearest, key=lambda path: not path.name.startswith(("classes", "obj")))


def _has_names(path: Path) -> bool:
    return is_class_list(path) or is_yolo_config(path)


def _whole(path: Path) -> Path:
    return Path(os.path.abspath(path))
