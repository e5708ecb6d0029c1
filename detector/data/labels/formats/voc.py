"""PASCAL VOC: one XML file for each image."""

import re
import sys
from pathlib import Path
from xml.etree.ElementTree import Element

from detector.data.labels.formats.per_image import PerImage
from detector.data.labels.reading import MAX_LABEL_BYTES, coordinate, flag, head, number, read_xml
from detector.data.types import Label, Labels
from detector.errors import DetectorError
from detector.text import clean

CORNERS = ("xmin", "ymin", "xmax", "ymax")


def _claims(path: Path) -> bool:
    return bool(re.search(rb"<(\w+:)?annotation[\s>/]", head(path), re.IGNORECASE))


def _image_name(path: Path) -> str:
    return clean(read_xml(path, MAX_LABEL_BYTES).findtext("filename"))


def _labels(path: Path) -> Labels:
    root = read_xml(path, MAX_LABEL_BYTES)
    if root.tag != "annotation":
        raise DetectorError(f"{path}: not a VOC annotation, as it starts with <{root.tag}>")
    items = root.findall("object") + root.findall("objects/object")
    objects = [_label(f"{path}: object {i}", item) for i, item in enumerate(items, 1)]
    width, height = (
        number(root.findtext(f"size/{side}", "").replace(",", ".")) for side in ("width", "height")
    )
    return Labels(str(path), objects, (width, height))


def _label(where: str, item: Element) -> Label:
    if not (name := clean(item.findtext("name"))):
        raise DetectorError(f"{where} has no <name>")
    x1, y1, x2, y2 = (coordinate(where, f"<{tag}>", clean(item.findtext(f"bndbox/{tag}"))) for tag in CORNERS)
    if (difficult := flag(text := clean(item.findtext("difficult")))) is None:
        raise DetectorError(f"{where} needs 0 or 1 in <difficult>, got {text[:40]!r}")
    attributes = {
        clean(a.findtext("name")): a.findtext("value", "") for a in item.findall("attributes/attribute")
    }
    angle = number(attributes.get("rotation", "").replace(",", "."))  # CVAT's
    return Label(sys.intern(name), (x1, y1, x2, y2), difficult, angle=angle)


VOC = PerImage("PASCAL VOC", ".xml", _claims, _image_name, _labels)
