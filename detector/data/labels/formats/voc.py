"""PASCAL VOC: one XML file for each image."""

import re
from pathlib import Path
from xml.etree.ElementTree import Element

from detector.data.labels.formats.per_image import PerImage
from detector.data.labels.formats.unread import why_unread
from detector.data.labels.reading import (
    MAX_LABEL_BYTES,
    Encoding,
    class_name,
    coordinate,
    flag,
    head,
    number,
    read_xml,
)
from detector.data.types import Label, Labels
from detector.errors import DetectorError
from detector.text import clean

CORNERS = ("xmin", "ymin", "xmax", "ymax")


def claims(path: Path) -> object:
    """Whether an XML file lies or starts as VOC's do."""
    return path.parent.name == "Annotations" or re.search(r"(?i)<(\w+:)?annotation[\s>/]", head(path))


def _image_name(path: Path, encoding: Encoding) -> str:
    return clean(read_xml(path, MAX_LABEL_BYTES, encoding).findtext("filename"))


def _labels(path: Path, encoding: Encoding) -> Labels:
    root = read_xml(path, MAX_LABEL_BYTES, encoding)
    if root.tag != "annotation":
        raise DetectorError(f"{path}: not a VOC annotation, as it starts with <{root.tag}>")
    items = root.findall("object") + root.findall("objects/object")
    if any(item.find("bndbox") is None for item in items) and (advice := why_unread(path)):
        raise DetectorError(f"{path}: {advice}")
    objects = [_label(f"{path}: object {i}", item) for i, item in enumerate(items, 1)]
    return Labels(
        str(path), objects, (number(root.findtext("size/width")), number(root.findtext("size/height")))
    )


def _label(where: str, item: Element) -> Label:
    name = class_name(where, "<name>", item.findtext("name"))
    x1, y1, x2, y2 = (coordinate(where, f"<{tag}>", clean(item.findtext(f"bndbox/{tag}"))) for tag in CORNERS)
    attributes = {
        clean(a.findtext("name")): a.findtext("value") for a in item.findall("attributes/attribute")
    }
    difficult = flag(where, "<difficult>", item.findtext("difficult"))
    angle = coordinate(where, "rotation", clean(attributes.get("rotation")) or 0, {".", ","})  # CVAT's
    return Label(name, (x1, y1, x2, y2), difficult, angle=angle)


VOC = PerImage(".xml", claims, _image_name, _labels)
