"""A CSV file with a row for each box."""

import csv
import math
import re
from collections.abc import Iterator, Sequence, Set
from functools import partial
from itertools import islice
from pathlib import Path

from detector.data.labels import reading
from detector.data.labels.formats.recognition import why_unread
from detector.data.labels.formats.table_header import Header, csv_rows, find_header
from detector.data.labels.pairing import Folder
from detector.data.labels.reading import NO_VALUE, class_name, coordinate, flag, number
from detector.data.labels.shapes import around_outline
from detector.data.labels.split_names import split_named
from detector.data.types import Entry, Label, Labels, grouped
from detector.errors import DetectorError
from detector.text import clean

Row = dict[str, str]  # the cell of each role, and under "where" the file and line


def parse(path: Path, folder: Folder) -> Iterator[Entry]:
    """The images that the rows name. A row with no box marks an image with no object."""
    text = reading.read_text(path, folder.encoding, reading.MAX_LIST_BYTES)
    if (header := find_header(text)) is None:
        raise DetectorError(f"{path}: {why_unread(path)}")
    rows = list(_rows(path, text, header))
    table = _Table(path, header, rows)
    if "class" not in header.columns:
        folder.notes.append(f"{path}: has no class column, so its class is 'object'")
    images = grouped(((reading.written_path(row["image"]), _split(row)), row) for row in rows)
    return (Entry(name, partial(table.labels, group), split) for (name, split), group in images.items())


def _split(row: Row) -> str | None:
    return split_named(row.get("split", "")) or row.get("split") or None


def _rows(path: Path, text: str, header: Header) -> Iterator[Row]:
    """Each row, but for totals, units, empty rows and a joined file's headers."""
    reader = csv_rows(text, mark := header.delimiter)
    try:
        for cells in islice(reader, header.rows, None):
            row = {role: clean(cells[i]) if i < len(cells) else "" for role, i in header.columns.items()}
            where = f"{path}: line {reader.line_num}"
            is_total = (row["image"] or "".join(cells[:1])).strip().lower() in ("total", "sum")
            is_blank = not (row["image"] or re.search(r"\d", "".join(row.values())))
            if cells == header.titles or is_total or is_blank:
                continue
            if any(map(clean, cells[len(header.titles) :])):
                raise DetectorError(f"{where} has more cells than the header; quote those with {mark!r}")
            if not row["image"]:
                raise DetectorError(f"{where} names no image")
            yield row | {"where": where}
    except csv.Error as error:
        raise DetectorError(f"{path}: line {reader.line_num}: cannot read the CSV: {error}") from error


class _Table:
    """What only the whole file tells: how it writes numbers, and the units of its boxes and angles."""

    def __init__(self, path: Path, header: Header, rows: Sequence[Row]) -> None:
        self.path, self.header = path, header
        values = {row[role] for row in rows for role in header.layout}
        self.decimal, self.thousands = _marks(values)
        numbers = [abs(n) for value in values if not math.isnan(n := number(value, self.thousands))]
        self.relative = max(numbers, default=0) < 1.5 and any(n % 1 for n in numbers)
        if self.relative and "x" in header.layout:
            raise DetectorError(
                f"{path}: its shares could be of a box's centre or corner; head them cx, cy or xmin, ymin"
            )
        cells = {row.get("angle", "").rstrip("°") for row in rows}
        angles = [number(cell) for cell in cells if re.search(r"\d", cell)]  # not words, such as "front"
        self.to_degrees = self._angle_unit(angles) if any(angles) else 0

    def _angle_unit(self, angles: Sequence[float]) -> float:
        title = self.header.titles[self.header.columns["angle"]].strip()
        if self.relative:
            raise DetectorError(f"{self.path}: its boxes are rotated by {title!r}, so they must be in pixels")
        if re.search("(?<!g)rad", title.lower()):  # "Grad" is German for degrees
            return 180 / math.pi
        no_radians = any(abs(angle) > math.tau for angle in angles) or not any(angle % 1 for angle in angles)
        if re.search("deg|°", title.lower()) or (title.lower() == "rotation" and no_radians):
            return 1
        raise DetectorError(
            f"{self.path}: its column {title!r} could be in degrees or radians; head it angle_deg or "
            "angle_rad, or remove it if it does not rotate the boxes"
        )

    def labels(self, rows: Sequence[Row]) -> Labels:
        boxed = [row for row in rows if any(row[role].lower() not in NO_VALUE for role in self.header.layout)]
        width, height = (number(rows[0].get(f"image {side}"), {","}) for side in ("width", "height"))
        origin = f"{self.path}: {rows[0]['image']}"
        return Labels(origin, [self._label(row) for row in boxed], (width, height), self.relative)

    def _label(self, row: Row) -> Label:
        where, layout = row["where"], self.header.layout
        name = class_name(where, "class for its box", row.get("class", "object"))
        values = [coordinate(where, role, row[role], self.decimal, self.thousands) for role in layout]
        x, y, u, v = values if len(layout) == 4 else around_outline(values)
        if self.header.implied and "xmax" in layout and (u < x or v < y):
            raise DetectorError(f"{where} is not keras-retinanet's x1, y1, x2, y2; give the file a header")
        if "cx" in layout:
            x, y = x - u / 2, y - v / 2
        box = (x, y, x + u, y + v) if "w" in layout else (x, y, u, v)
        difficult, crowd = (flag(where, role, row.get(role)) for role in ("difficult", "crowd"))
        angle = row["angle"].rstrip("°") if self.to_degrees and row["angle"].lower() not in NO_VALUE else "0"
        degrees = coordinate(where, "angle", angle, {".", ","}) * self.to_degrees
        return Label(name, box, difficult, crowd, angle=degrees)


def _marks(values: Set[str]) -> tuple[set[str], set[str]]:
    """The marks that a file's unambiguous numbers have before their decimals, and between their thousands."""
    decimal, thousands = set(), set()
    for value in values:
        if not reading.AMBIGUOUS.fullmatch(value) and not math.isnan(number(value)):
            marks = re.findall("[.,]", value)
            decimal.update(marks[-1:])
            thousands.update(marks[:-1])
    # Among whole numbers that are all below 1000, 1.500 may be how a spreadsheet shows 1500.
    whole = [int(value) for value in values if value.isdecimal() and len(value) < 20]
    grouped = 1 < max(whole, default=0) < 1000 and all(number(value) < 20 for value in values if "." in value)
    return decimal or (set() if grouped else {"."}), thousands
