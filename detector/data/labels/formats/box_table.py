"""A CSV file with a row for each box, under a header that names its columns."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path, PurePosixPath

from detector.data.labels.formats.listings import Listed, Listing
from detector.data.labels.reading import (
    GROUPED,
    MAX_LIST_BYTES,
    coordinate,
    flag,
    head,
    number,
    read_text,
    written_path,
)
from detector.data.labels.split_names import split_named
from detector.data.types import Label, Labels
from detector.errors import DetectorError
from detector.text import clean

# Each column's spellings, the likeliest first, in lower case, without punctuation or a unit.
SPELLINGS = {
    "image": "imagepath filepath imgpath filename imagename imagefile imagefilename imgname "
    "path file image img imageid imgid photo picture frame",
    "class": "classname labelname categoryname class label category classes labels species "
    "objectclass object celltype type tag name classid categoryid labelid",
    "xmin": "xmin x1 minx left xtl xleft topleftx",
    "ymin": "ymin y1 miny top ytl ytop toplefty",
    "xmax": "xmax x2 maxx right xbr xright bottomrightx",
    "ymax": "ymax y2 maxy bottom ybr ybottom bottomrighty",
    "x": "x",
    "y": "y",
    "cx": "cx xc xcenter xcentre centerx centrex",
    "cy": "cy yc ycenter ycentre centery centrey",
    "w": "boxwidth boxw w width",
    "h": "boxheight boxh h height",
    "image width": "imagewidth imgwidth imagew imgw width",
    "image height": "imageheight imgheight imageh imgh height",
    "x0": "x0",
    "y0": "y0",
    "split": "split subset set",
    "difficult": "difficult",
    "crowd": "iscrowd",
    "rotation": "rotation",
    "score": "score confidence conf",
}
LAYOUTS = (
    ("xmin", "ymin", "xmax", "ymax"),
    ("x0", "y0", "xmin", "ymin"),  # x0, y0, x1, y1
    ("xmin", "ymin", "w", "h"),
    ("cx", "cy", "w", "h"),
    ("x", "y", "w", "h"),
)
NO_VALUE = ("", "na", "n/a", "nan", "null", "none", "-")
MAX_TITLE_ROWS = 30
NEEDED = "needs a header that names the image, the class, and xmin, ymin, xmax, ymax or x, y, width, height"

Row = dict[str, str]


def is_box_table(path: Path) -> bool:
    """Whether a file has such a header. With a column of scores it holds detections, which are no labels."""
    header = _header(head(path).decode("ascii", "ignore"))
    return header is not None and "score" not in header[2]


def parse_box_table(path: Path) -> Listing:
    """The images that the rows name. A row with no box marks an image with no object."""
    text = read_text(path, MAX_LIST_BYTES)
    if (header := _header(text)) is None:
        raise DetectorError(f"{path}: {NEEDED}")
    delimiter, start, columns, layout = header
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    rows: dict[tuple[PurePosixPath, str | None], dict[int, Row]] = defaultdict(dict)
    try:
        *_, titles = islice(reader, start + 1)
        for cells in reader:
            row = {role: clean(cells[i]) if i < len(cells) else "" for role, i in columns.items()}
            where = f"{path}: line {reader.line_num}"
            if cells == titles or not any(row.values()) or row["image"].lower() in ("total", "sum"):
                continue
            if any(map(clean, cells[len(titles) :])):
                raise DetectorError(f"{where} has more cells than the header; quote those with {delimiter!r}")
            if not row["image"]:
                raise DetectorError(f"{where} names no image")
            split = row.get("split", "")
            rows[written_path(row["image"]), split_named(split) or split or None][reader.line_num] = row
    except csv.Error as error:
        raise DetectorError(f"{path}: line {reader.line_num}: cannot read the CSV: {error}") from error

    values = {row[role] for group in rows.values() for row in group.values() for role in layout}
    comma = any("," in value and not GROUPED.fullmatch(value) for value in values)
    numbers = [abs(n) for value in values if (n := number(value.replace(",", "."))) == n]
    relative = max(numbers, default=0) < 1.5 and any(n % 1 for n in numbers)
    if relative and "x" in layout:
        raise DetectorError(
            f"{path}: its shares could be of a box's centre or corner; head them cx, cy or xmin, ymin"
        )
    read = partial(_labels, path, layout, comma, relative)
    images = [Listed(name, partial(read, group), split) for (name, split), group in rows.items()]
    return Listing(
        images, [] if "class" in columns else [f"{path}: has no class column, so its class is 'object'"]
    )


def _header(text: str) -> tuple[str, int, dict[str, int], Sequence[str]] | None:
    """The delimiter, the header's row, each column's place, and the columns that make a box."""
    for delimiter in ",;\t|":
        reader = csv.reader(
            io.StringIO(text[: 2**16], newline=None), delimiter=delimiter, skipinitialspace=True
        )
        for start, cells in enumerate(islice(reader, MAX_TITLE_ROWS)):
            plain = [re.sub(r"\(.*\)|\[.*\]|[\W_]px$|[\W_]", "", cell.lower()) for cell in cells]
            plain = [re.sub("^(bbox|boundingbox)", "box", title) for title in plain]
            places = {title.removeprefix("box"): i for i, title in enumerate(plain)}
            places |= {title: i for i, title in reversed(list(enumerate(plain)))}
            columns: dict[str, int] = {}
            for role, spellings in SPELLINGS.items():
                if found := [places[title] for title in spellings.split() if title in places]:
                    columns[role] = found[0]
            if "image" not in columns and "name" in places and columns["class"] != places["name"]:
                columns["image"] = places["name"]
            layout = next((roles for roles in LAYOUTS if columns.keys() >= set(roles)), None)
            if layout and "image" in columns:
                # `width` and `height` are the image's, unless the box needs them.
                taken = {columns[role] for role in layout}
                return (
                    delimiter,
                    start,
                    {r: i for r, i in columns.items() if r in layout or i not in taken},
                    layout,
                )
    return None


def _labels(
    path: Path, layout: Sequence[str], comma: bool, relative: bool, rows: Mapping[int, Row]
) -> Labels:
    def value(where: str, role: str, text: str) -> float:
        if comma and "," not in text and GROUPED.fullmatch(text.replace(".", ",")):
            text = text.replace(
                ".", ","
            )  # among decimal commas a point may part thousands, so this is refused
        elif comma and "." not in text:
            text = text.replace(",", ".")
        return coordinate(where, role, text)

    objects = []
    for line, row in rows.items():
        where = f"{path}: line {line}"
        if all(row[role].lower() in NO_VALUE for role in layout):
            continue
        if not (name := row.get("class", "object")):
            raise DetectorError(f"{where} has a box but no class")
        x, y, u, v = (value(where, role, row[role]) for role in layout)
        if "cx" in layout:
            x, y = x - u / 2, y - v / 2
        box = (x, y, x + u, y + v) if "w" in layout else (x, y, u, v)
        angle = 0 if relative else number(row.get("rotation", "").replace(",", "."))
        objects.append(
            Label(name, box, bool(flag(row.get("difficult"))), bool(flag(row.get("crowd"))), angle=angle)
        )
    first = next(iter(rows.values()))
    width, height = (number(first.get(f"image {side}", "").replace(",", ".")) for side in ("width", "height"))
    return Labels(f"{path}: {first['image']}", objects, (width, height), relative)
