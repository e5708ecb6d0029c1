"""Which list names the class numbers in a YOLO label file. Each batch of labels may have its own."""

import os
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import yaml

from detector.data.labels.formats.yolo_rows import has_rows
from detector.data.labels.pairing import Folder
from detector.data.labels.reading import MAX_YAML_BYTES, Encoding, Record, number, read_lines, read_text
from detector.errors import DetectorError
from detector.text import clean

YAML = (".yaml", ".yml")
MAX_CLASSES = 100_000
CONFIG_NAMES = ("data", "dataset")
LIST_NAMES = re.compile(
    r"_?(class(es)?|labels?|names|(class|label)[-_]?(names|list))\.txt|.+\.names|_darknet\.labels"
)

Names = Mapping[int, str]


def read_yaml(path: Path, encoding: Encoding) -> Record:
    """A YAML mapping in which every value stays text, so that `no` and `007` are names and no tag runs."""
    try:
        content = yaml.load(read_text(path, MAX_YAML_BYTES, encoding), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise DetectorError(f"{path}: cannot read the YAML: {error}") from error
    if not isinstance(content, dict):
        raise DetectorError(f"{path}: needs the keys train, val and names")
    return content


def class_names(path: Path, config: Record) -> Names:
    """The names in a YAML file, by class number."""
    names, count = config.get("names"), number(config.get("nc"))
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
    return {int(number(key)): clean(name) for key, name in names.items()}


def is_class_list(path: Path) -> bool:
    """Whether a file is named as a list of classes, and is not the labels of an image of that name."""
    return bool(LIST_NAMES.fullmatch(path.name.lower())) and not has_rows(path)


def _has_names(path: Path) -> bool:
    return is_class_list(path) or (path.suffix.lower() in YAML and path.stem.lower() in CONFIG_NAMES)


class ClassLists:
    """The class lists in a folder and beside the labels. `config` is the YAML file in use and its names."""

    def __init__(self, folder: Folder, notes: list[str], config: tuple[Path, Names] | None = None) -> None:
        self._encoding, self._notes, self._config = folder.encoding, notes, config
        self._root = _whole(config[0].parent if config else folder.root)
        self._lists = list(filter(_has_names, folder.files))
        self.names = cache(self._names)

    def _names(self, labels: Path, images: Path) -> Names | None:
        """The names for a folder of labels, or None if there is no list."""
        nearest = self._nearest(labels, images)
        if not self._config and not nearest:
            self._notes.append(
                f"{self._root}: has no classes.txt or data.yaml, so YOLO's class numbers are the names"
            )
            return None
        path, names = self._config or (nearest[0], self._read(nearest[0]))
        for other in nearest:
            home = _whole(other.parent)
            local = home != self._root and any(_whole(f).is_relative_to(home) for f in (labels, images))
            try:
                own = self._read(other)
            except DetectorError:
                if not self._config or (
                    local and other.suffix.lower() not in YAML
                ):  # it may be the one that counts
                    raise
                continue
            if not self._config and other.name == path.name and own != names:
                raise DetectorError(f"{labels}: its classes could be those of {path} or of {other}; keep one")
            # Other names mean that the YAML file renamed the classes. The same ones in another order do not.
            if any(name in names.values() and names.get(i) != name for i, name in own.items()):
                used = self._config and local and set(own.values()) <= set(names.values())
                outcome = f"is used for {labels}" if used else "is not read"
                self._notes.append(f"{other}: numbers the classes otherwise than {path}, and {outcome}")
                if used:
                    return own
        return names

    def _read(self, path: Path) -> Names:
        """The names in a YAML file or in one such as `classes.txt`: one a line, or all on one with commas."""
        if path.suffix.lower() in YAML:
            return class_names(path, read_yaml(path, self._encoding))
        text = "\n".join(read_lines(path, MAX_YAML_BYTES, self._encoding)).strip()
        names = text.split("\n") if "\n" in text else [clean(name) for name in text.rstrip(", ").split(",")]
        if text and "" in names:
            raise DetectorError(
                f"{path}: class {names.index('')} is empty, and some tools count it; name it or remove it"
            )
        return dict(enumerate(names)) if text else {}

    def _nearest(self, labels: Path, images: Path) -> list[Path]:
        """The lists in the innermost folder around the labels that holds any, at the least depth in it."""
        # A YAML file may lead out of its folder, which is not searched if the file was named.
        around = {labels, images, labels.parent, labels.parent.parent} if self._config else set()
        beside = sorted(path for folder in around for path in folder.glob("[!.]*") if _has_names(path))
        homes = {path: _whole(path.parent) for path in [*self._lists, *beside]}
        ranks = {
            path: (
                home == _whole(labels),
                home == _whole(images),
                len(Path(os.path.commonpath([home, _whole(labels)])).parts),
                -len(home.parts),
            )
            for path, home in homes.items()
        }
        best = max(ranks.values(), default=None)
        nearest = (path for path in ranks if ranks[path] == best)
        return sorted(nearest, key=lambda path: not path.name.startswith(("classes", "obj")))


def _whole(path: Path) -> Path:
    return Path(os.path.abspath(path))
