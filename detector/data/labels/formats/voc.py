"""PASCAL VOC: one XML file for each image."""

from pathlib import Path
from xml.etree.ElementTree import Element

from detector.data.labels.formats.recognition import why_unread
from detector.data.labels.reading import Encoding, class_name, coordinate, flag, number, read_xml
from detector.data.types import Label, Labels
from detector.errors import DetectorError
from detector.text import clean

CORNERS = ("xmin", "ymin", "xmax", "ymax")


def parse(path: Path, encoding: Encoding) -> Labels:
    """The objects in one file."""
    root = read_xml(path, encoding)
    if root.tag != "annotation":
        raise DetectorError(f"{path}: not a VOC annotation, as it starts with <{root.tag}>")
    items = root.findall("object") + root.findall("objects/object")
    if any(item.find("bndbox") is None for item in items) and (advice := why_unread(path)):
        raise DetectorError(f"{path}: {advice}")
    objects = [_label(f"{path}: object {i}", item) for i, item in enumerate(items, 1)]
    size = number(root.findtext("size/width")), number(root.findtext("size/height"))
    return Labels(str(path), objects, size, image_name=clean(root.findtext("filename")))


def _label(where: str, item: Element) -> Label:
    name = class_name(where, "<name>", item.findtext("name"))
    x1, y1, x2, y2 = (coordinate(where, f"<{tag}>", clean(item.findtext(f"bndbox/{tag}"))) for tag in CORNERS)
    difficult = flag(where, "<difficult>", item.findtext("difficult"))
    cvat = {clean(a.findtext("name")): a.findtext("value") for a in item.findall("attributes/attribute")}
    angle = coordinate(where, "rotation", clean(cvat.get("rotation")) or 0, {".", ","})
    return Label(name, (x1, y1, x2, y2), difficult, angle=angle)
