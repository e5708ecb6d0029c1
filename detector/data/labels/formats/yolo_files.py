"""The content of YOLO's files: the YAML, the class names and each image's rows."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from detector.data.labels.reading import MAX_LABEL_BYTES, MAX_YAML_BYTES, head, number, read_lines, read_text
from detector.data.types import Label, Labels
from detector.errors import DetectorError
from detector.text import clean

YAML = (".yaml", ".yml")
MAX_SHARE = 2  # a box may hang over the edge, but a larger number is in pixels
MAX_CLASSES = 100_000


def read_yaml(path: Path) -> dict[str, Any]:
    """A YAML mapping in which every value stays text, so that `no` and `007` are names and no tag runs."""
    try:
        content = yaml.load(read_text(path, MAX_YAML_BYTES), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise DetectorError(f"{path}: cannot read the YAML: {error}") from error
    if not isinstance(content, dict):
        raise DetectorError(f"{path}: needs the keys train, val and names")
    return content


def class_names(path: Path, config: Mapping[str, Any]) -> dict[int, str]:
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


def listed_names(path: Path) -> dict[int, str]:
    """The names in a YAML file or in one such as `classes.txt`: one a line, or all on one with commas."""
    if path.suffix.lower() in YAML:
        return class_names(path, read_yaml(path))
    lines = list(filter(None, read_lines(path, MAX_YAML_BYTES)))
    return dict(enumerate(filter(None, map(clean, lines[0].split(","))) if len(lines) == 1 else lines))


def has_rows(path: Path) -> bool:
    """Whether a text file has a line such as a label's."""
    return bool(re.search(rb"(?m)^\W*?\d+(\.0*)?([ \t]+-?[\d.,][-\d.,eE]*){4}", head(path)[:512]))


def read_labels(path: Path, names: Mapping[int, str] | None, keypoints: bool) -> Labels:
    """The objects in one text file. With `keypoints`, a long row is a box and its points, not a polygon."""
    lines = enumerate(read_lines(path, MAX_LABEL_BYTES), 1)
    objects = [
        _label(f"{path}: line {i}", line, names, keypoints) for i, line in lines if line and line[0] != "#"
    ]
    return Labels(str(path), objects, relative=True)


def _label(where: str, line: str, names: Mapping[int, str] | None, keypoints: bool) -> Label:
    # Shares have no thousands, so a comma within one is a decimal comma.
    category, *values = (number(word.replace(",", ".")) for word in line.split())
    if keypoints or len(values) == 5:  # a fifth is a confidence or a track
        values = values[:4]
    if len(values) < 4 or len(values) % 2 or math.isnan(category + sum(values)):
        raise DetectorError(f"{where} needs 'class x y width height' or a polygon, got {line[:60]!r}")
    if names is None:
        names = {int(category): str(int(category))} if category >= 0 else {}
    if category not in names:
        raise DetectorError(f"{where} has class {category:g}, which is not among the {len(names)} names")
    if (largest := max(map(abs, values))) > MAX_SHARE:
        raise DetectorError(
            f"{where} has {largest:g}, which looks like pixels; YOLO needs shares from 0 to 1"
        )
    if len(values) == 4:
        x, y, width, height = values
        return Label(names[int(category)], (x - width / 2, y - height / 2, x + width / 2, y + height / 2))
    xs, ys = values[0::2], values[1::2]
    return Label(names[int(category)], (min(xs), min(ys), max(xs), max(ys)))
