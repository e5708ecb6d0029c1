"""What the columns of a CSV file of boxes hold."""

import csv
import io
import math
import re
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

from detector.data.images import SUFFIXES
from detector.data.labels.reading import number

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
    "cx": "cx xc xcenter xcentre centerx centrex",
    "cy": "cy yc ycenter ycentre centery centrey",
    "w": "boxwidth boxw bw bwidth bbw bbwidth objw objwidth objectwidth rectw rectwidth w width",
    "h": "boxheight boxh bh bheight bbh bbheight objh objheight objectheight recth rectheight h height",
    "image width": "imagewidth imgwidth imagew imgw width",
    "image height": "imageheight imgheight imageh imgh height",
    "split": "split subset set",
    "crowd": "iscrowd isgroupof",
    "score": "score confidence conf",
} | {role: role for role in ("x", "y", "x0", "y0", "difficult")}
LAYOUTS = (
    ("xmin", "ymin", "xmax", "ymax"),
    ("x0", "y0", "xmin", "ymin"),  # x0, y0, x1, y1
    ("xmin", "ymin", "w", "h"),
    ("cx", "cy", "w", "h"),
    ("x", "y", "w", "h"),
)
CORNER_X = re.compile(r"x(\d+|[tb][lr])|(top|bottom)(left|right)x")
ANGLE = re.compile(
    r"(obb)?(rot|rotation|(rotation)?angle|theta)(in)?(deg(rees)?|rad(ians)?)?|degrees|radians"
)
# The files of keras-retinanet and make-sense have no header, and are known by what their cells hold:
# an image's name, a number or other text.
HEADERLESS = {
    "innnnt": "image xmin ymin xmax ymax class",
    "[tn]nnnninn": "class xmin ymin w h image imagewidth imageheight",
}
MAX_TITLE_ROWS = 30


class Header(NamedTuple):
    """A file's columns."""

    delimiter: str
    rows: int  # how many come before the first image
    implied: bool  # whether the file has no header of its own
    titles: list[str]
    columns: dict[str, int]  # the place of each role
    layout: Sequence[str]  # the roles that make a box: one of `LAYOUTS`, or the x and y of each corner


def csv_rows(text: str, delimiter: str) -> Any:
    """A `csv.reader`, for any line ending."""
    return csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)


def find_header(text: str) -> Header | None:
    """The first row that names an image and a box, or else the columns of a tool that writes no header."""
    starts = {mark: list(islice(csv_rows(text[: 2**16], mark), MAX_TITLE_ROWS)) for mark in ",;\t|"}
    choices = [(mark, i, False, cells) for mark, rows in starts.items() for i, cells in enumerate(rows, 1)]
    for mark, rows in starts.items():
        kinds = ["".join(map(_kind, cells)).rstrip() for cells in rows]
        # Titles may come first, but a row of several cells is a header that is not understood.
        first = next((i for i, row in enumerate(kinds) if row == "i" or len(row) > 1), 0)
        for pattern, titles in HEADERLESS.items():
            if any(re.fullmatch(pattern, row) for row in kinds) and "i" in kinds[first]:
                choices.append((mark, first, True, titles.split()))
    return next((Header(*choice, *roles) for choice in choices if (roles := _roles(choice[-1]))), None)


def _kind(cell: str) -> str:
    if (cell := cell.strip().lower()).endswith(SUFFIXES):
        return "i"
    return " " if not cell else "t" if math.isnan(number(cell)) else "n"


def _roles(titles: Sequence[str]) -> tuple[dict[str, int], Sequence[str]] | None:
    plain = [re.sub(r"\(.*\)|\[.*\]|[\W_]px$|[\W_]", "", title.lower()) for title in titles]
    plain = [re.sub("^(bbox|boundingbox)", "box", title) for title in plain]
    places = {title.removeprefix("box"): i for i, title in enumerate(plain)}
    places |= {title: i for i, title in reversed(list(enumerate(plain)))}
    pairs = [(x, x.replace("x", "y")) for x in places if CORNER_X.fullmatch(x)]
    corners = [title for x, y in pairs if y in places for title in (x, y)]
    # Three or more points are an outline, or landmarks if other columns hold a box.
    outline = {title: places.pop(title) for title in corners} if len(corners) > 4 else {}
    columns = {
        role: found[0]
        for role, spellings in SPELLINGS.items()
        if (found := [places[title] for title in spellings.split() if title in places])
    }
    if angle := next(filter(ANGLE.fullmatch, places), None):
        columns["angle"] = places[angle]
    if "image" not in columns and "name" in places and columns["class"] != places["name"]:
        columns["image"] = places["name"]
    layout = next((roles for roles in LAYOUTS if columns.keys() >= set(roles)), tuple(outline))
    if not layout or "image" not in columns:
        return None
    columns = outline | columns
    taken = {columns[role] for role in layout}  # `width` and `height` are the image's, unless the box's
    return {role: i for role, i in columns.items() if role in layout or i not in taken}, layout
