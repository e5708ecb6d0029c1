"""Which list names the class numbers in a YOLO label file. Each batch of labels may have its own."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from detector.data.labels.formats.yolo_files import YAML, has_rows, listed_names
from detector.errors import DetectorError

CONFIG_NAMES = ("data", "dataset")
LIST_NAMES = re.compile(
    r"_?(class(es)?|labels?|names|(class|label)[-_]?(names|list))\.txt|.+\.names|_darknet\.labels"
)

Names = Mapping[int, str]


def is_class_list(path: Path) -> bool:
    """Whether a file is named as a list of classes, and is not the labels of an image of that name."""
    return bool(LIST_NAMES.fullmatch(path.name.lower())) and not has_rows(path)


def _has_names(path: Path) -> bool:
    return is_class_list(path) or (path.suffix.lower() in YAML and path.stem.lower() in CONFIG_NAMES)


class ClassLists:
    """The class lists among `files` and beside the labels. `config` is the YAML file in use and its names."""

    def __init__(
        self, root: Path, files: Sequence[Path], notes: list[str], config: tuple[Path, Names] | None = None
    ) -> None:
        self._root, self._notes, self._config = _whole(root), notes, config
        self._lists = list(filter(_has_names, files))
        self.names = cache(self._names)

    def _names(self, labels: Path, images: Path) -> Names | None:
        """The names for a folder of labels, or None if there is no list."""
        if self._config is None:
            nearest = self._nearest(labels, images)
            if not nearest:
                self._note(
                    f"{self._root}: has no classes.txt or data.yaml, so YOLO's class numbers are the names"
                )
                return None
            names: Names = listed_names(nearest[0])
            for other in nearest[1:]:
                if other.name == nearest[0].name and listed_names(other) != names:
                    raise DetectorError(
                        f"its classes could be those of {nearest[0]} or of {other}; put one in {labels}"
                    )
                if _reordered(listed_names(other), names):
                    self._note(
                        f"{other}: not read, though it numbers the classes otherwise than {nearest[0]}"
                    )
            return names
        path, names = self._config
        for other in self._nearest(labels, images):
            try:
                own = listed_names(other)
            except DetectorError:
                continue
            # Other names mean that the YAML file renamed the classes. The same ones in another order do not.
            if _reordered(own, names):
                home = _whole(other.parent)
                around = home != self._root and any(_whole(f).is_relative_to(home) for f in (labels, images))
                if around and set(own.values()) <= set(names.values()):
                    self._note(
                        f"{other}: numbers the classes otherwise than {path}, and is used for {labels}"
                    )
                    return own
                self._note(f"{other}: not read, though it numbers the classes otherwise than {path}")
        return names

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
        return sorted(
            (path for path in ranks if ranks[path] == best),
            key=lambda p: not p.name.startswith(("classes", "obj")),
        )

    def _note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.append(text)


def _reordered(a: Names, b: Names) -> bool:
    """Whether a name has different numbers in two lists."""
    return any(name in b.values() and b.get(number) != name for number, name in a.items())


def _whole(path: Path) -> Path:
    return Path(os.path.abspath(path))
