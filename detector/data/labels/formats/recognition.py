"""Telling from a file's name and start which format it is in, before its encoding is known."""

import re
from pathlib import Path

from detector.data.labels.formats.table_header import find_header
from detector.data.labels.reading import head
from detector.data.labels.split_names import split_named

YAML = (".yaml", ".yml")
TABLES = (".csv", ".tsv")
CONFIG_NAMES = ("data", "dataset")
LIST_NAMES = r"_?(class(es)?|labels?|names|(class|label)[-_]?(names|list))\.txt|.+\.names|_darknet\.labels"
LABEL_STUDIO_KEYS = "original_width|annotation_id|was_cancelled|from_name|rectanglelabels|total_annotations"
COCO_KEYS = "file_name|category_id|categories"  # some tools' COCO files have Label Studio's keys too
# The suffixes of each format's files, and what their start holds. The first that fits counts.
SIGNS = (
    ((".xml",), r"(?s)<annotations[\s>].*<(meta|image|track)[\s>]", "CVAT"),
    ((".xml",), r"(?i)<(\w+:)?annotation[\s>/]", "PASCAL VOC"),
    ((".json",), r'"shapes"\s*:\s*\[|"imageData"\s*:', "LabelMe"),
    ((".json",), rf'(?s)\A(?!.*"({COCO_KEYS})"\s*:).*"({LABEL_STUDIO_KEYS})"\s*:', "Label Studio"),
    ((".json",), r'"(images|annotations|licenses)"\s*:\s*\[|"supercategory"', "COCO"),
    (YAML, r"\bnames[\"']?\s*:", "YOLO"),
)
STORAGE_FILE = "is one of Label Studio's storage files; export the project as JSON"
# The same for the formats that are not read, with what to tell the user.
ADVICE = (
    ((".xlsx", ".xls", ".ods"), "", "is a spreadsheet; save it as CSV"),
    ((".xml", ".json", *YAML, *TABLES), r"\A\s*\Z", "empty"),
    (
        (".xml",),
        "<robndbox",
        "has roLabelImg's <robndbox>; convert it to VOC's <bndbox>, or to YOLO rows of four corners",
    ),
    (
        (".txt",),
        r"(?m)^[ \t]*(-?[\d.]+[ ,\t]+){8}[^-\d\s.,]",
        "is in DOTA's labelTxt format; export it as YOLO rows of four corners (YOLOv8 OBB), or as COCO",
    ),
    ((".json", ""), r'(?s)\A\s*\{(?=.*"result"\s*:\s*\[)(?=.*"task"\s*:\s*\{)', STORAGE_FILE),
    (
        (".json",),
        r'(?s)\A(?!.*"result"\s*:)\s*\[\s*\{.*"data"\s*:\s*\{',
        "is a Label Studio list of images with no annotations; label them, and export the project as JSON",
    ),
    (TABLES, r'[,;\t]"?(\{|\[[-{\d ])', "has JSON in a cell; export Label Studio's JSON, or COCO from VIA"),
    (
        TABLES,
        "",
        "needs a header that names the image, the class, and xmin, ymin, xmax, ymax or x, y, width, height; "
        "with a column of scores, it is read only if it is given as DATA",
    ),
)


def format_of(path: Path) -> str | None:
    """A file's format. One that is too damaged to show it may still be named or placed as a format's are."""
    suffix, stem = path.suffix.lower(), path.stem.lower()
    if suffix in TABLES and (header := find_header(head(path))):
        # Scores mean detections, unless the file marks crowds as Open Images does.
        return "CSV" if "score" not in header.columns or "crowd" in header.columns else None
    if found := _first_fit(SIGNS, path):
        return found
    if suffix == ".xml" and path.parent.name == "Annotations":
        return "PASCAL VOC"
    if suffix == ".json" and (split_named(stem) or re.search("instances|annotations|coco", stem)):
        return "COCO"
    return "YOLO" if is_yolo_config(path) else None


def why_unread(path: Path) -> str | None:
    """Which format a file is in and what to give in its place, if that is known. Ask once reading failed."""
    return _first_fit(ADVICE, path)


def is_yolo_config(path: Path) -> bool:
    """Whether a file has one of the usual names, such as `data.yaml`."""
    return path.suffix.lower() in YAML and path.stem.lower() in CONFIG_NAMES


def has_yolo_rows(path: Path) -> bool:
    """Whether a text file has a line such as a label's."""
    return bool(re.search(r"(?m)^\W*?\d+(\.\d*)?([ \t]+-?[\d.,][-\d.,eE]*){4}", head(path)[:512]))


def is_class_list(path: Path) -> bool:
    """Whether a file is named as a list of classes, and is not the labels of an image of that name."""
    return bool(re.fullmatch(LIST_NAMES, path.name.lower())) and not has_yolo_rows(path)


def _first_fit(table: tuple[tuple[tuple[str, ...], str, str], ...], path: Path) -> str | None:
    rows = [(sign, answer) for suffixes, sign, answer in table if path.suffix.lower() in suffixes]
    start = head(path) if rows else ""
    return next((answer for sign, answer in rows if re.search(sign, start)), None)
