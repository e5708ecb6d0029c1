"""What to tell a user whose labels are in a format that is not read."""

import re
from pathlib import Path

from detector.data.labels.reading import head

TABLES = (".csv", ".tsv")
STORAGE_FILE = "is one of Label Studio's storage files; export the project as JSON"
# The suffixes of such files, what their start holds, and the advice. The first that fits is given.
UNREAD = (
    ((".xlsx", ".xls", ".ods"), "", "is a spreadsheet; save it as CSV"),
    ((".xml", ".json", ".yaml", ".yml", *TABLES), r"\A\s*\Z", "empty"),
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
    (
        (".json", ""),
        r'(?s)\A\s*\{(?=.*"result"\s*:\s*\[)(?=.*"task"\s*:\s*\{)',
        STORAGE_FILE,
    ),
    (
        (".json",),
        r'(?s)\A(?!.*"result"\s*:)\s*\[\s*\{.*"data"\s*:\s*\{',
        "is a Label Studio list of images with no annotations; label them, and export the project as JSON",
    ),
    (
        TABLES,
        r'[,;\t]"?(\{|\[[-{\d ])',
        "has JSON in a cell, as the CSV of Label Studio and of VIA has; export Label Studio's JSON, or COCO",
    ),
    (
        TABLES,
        "",
        "needs a header that names the image, the class, and xmin, ymin, xmax, ymax or x, y, width, height; "
        "with a column of scores, it is read only if it is given as DATA",
    ),
)


def why_unread(path: Path) -> str | None:
    """Which format a file is in and what to give in its place, if that is known. Ask once reading failed."""
    fitting = ((sign, advice) for suffixes, sign, advice in UNREAD if path.suffix.lower() in suffixes)
    return next((advice for sign, advice in fitting if re.search(sign, head(path))), None)
