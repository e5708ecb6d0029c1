"""Boxes drawn on their image, so that they hide as little as they can."""

import colorsys
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import product

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from detector.predict.fonts import font_file
from detector.text import printable

MIN_FONT = 9
MAX_HIDDEN = 0.15  # the share of a box that a caption may cover
CELL = 64  # pixels to a side of the cells in which a caption looks for what it would hide


def draw_detections(image: Image.Image, found: dict[str, Tensor], classes: Sequence[str]) -> None:
    """Draw on `image` each of `boxes`, its class and, if there are `scores`, its score.

    Outlines lie around their box and grow with it. A caption that would hide an object or the caption of
    an earlier box is left out, and the colour tells the class.
    """
    pen = ImageDraw.Draw(image)
    boxes, labels = np.array(found["boxes"].tolist()).reshape(-1, 4), found["labels"].tolist()
    sides = (boxes[:, 2:] - boxes[:, :2]).clip(1)
    lines = np.minimum(sides.min(axis=1) / 12, min(image.size) / 250).round().clip(1).astype(int)
    outlines = boxes + np.outer(lines - 1, [-1, -1, 1, 1])
    for outline, line, label in reversed(list(zip(outlines.tolist(), lines.tolist(), labels, strict=True))):
        pen.rectangle(outline, outline=class_colour(label), width=line)
    taken = _Taken()
    for box, area in zip(boxes.tolist(), sides.prod(axis=1).tolist(), strict=True):
        taken.add(box, MAX_HIDDEN * area)
    for i, (left, top, _, bottom) in enumerate(outlines.tolist()):
        score = f" {float(found['scores'][i]):.2f}" if "scores" in found else ""
        name = classes[labels[i] - 1]
        name = name if font_file(name) else f"class {labels[i]}"
        caption, line = printable(name) + score, int(lines[i])
        font = _font(font_file(name), max(round(min(min(image.size) / 40, sides[i].max() / 3)), MIN_FONT))
        width, height = (edge + line for edge in pen.textbbox((line, 0), caption, font)[2:])
        x = max(min(left, image.width - width), 0)
        for y in (max(top - height, 0), min(bottom, image.height - height), top):
            if taken.has_room(plate := [x, y, x + width, y + height]):
                taken.add(plate, 0)
                pen.rectangle(plate, fill=class_colour(labels[i]))
                pen.text((x + line, y), caption, "black", font)
                break


class _Taken:
    """Boxes and captions, each with the area of it that may be covered, by the grid cells that it touches."""

    def __init__(self) -> None:
        self.cells: dict[tuple[int, int], list[tuple[float, ...]]] = defaultdict(list)

    def add(self, box: Sequence[float], spare: float) -> None:
        for cell in self._touched(box):
            cell.append((*box, spare))

    def has_room(self, box: Sequence[float]) -> bool:
        left, top, right, bottom = box
        return all(
            max(min(right, x2) - max(left, x1), 0) * max(min(bottom, y2) - max(top, y1), 0) <= spare
            for cell in self._touched(box)
            for x1, y1, x2, y2, spare in reversed(cell)  # in a pile, the last caption is in the way
        )

    def _touched(self, box: Sequence[float]) -> list[list[tuple[float, ...]]]:
        x1, y1, x2, y2 = (int(edge // CELL) for edge in box)
        return [self.cells[place] for place in product(range(x1, x2 + 1), range(y1, y2 + 1))]


def class_colour(label: int) -> tuple[int, int, int]:
    """A light colour. Golden-ratio steps of hue keep any few classes far apart."""
    red, green, blue = (round(255 * value) for value in colorsys.hsv_to_rgb(label * 0.618 % 1, 0.65, 1))
    return red, green, blue


@lru_cache
def _font(file: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(file, size)
