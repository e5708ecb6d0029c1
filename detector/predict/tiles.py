"""An image at one scale, run whole or in overlapping tiles."""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from detector.data.images import to_tensor
from detector.model.config import ModelConfig
from detector.model.inputs import InputConfig
from detector.model.rcnn import RCNN, Detections
from detector.model.transforms import resize_boxes
from detector.predict.counting import chosen, merged
from detector.predict.crowds import detect_all

# Lengths are in the model's pixels.
MAX_MARGIN = 576
MAX_INSET = 640  # a tile grows once its two margins would take more than this from its core
CONTEXT = 48  # around the largest object
SLACK = 0.25  # of a box's side: how far its centre may lie outside the core of the tile that reports it
GRID = 32  # tiles start at multiples of this, so that all of them cut the image into the same cells
WHOLE = 1.25  # an image runs whole up to the area of a square of this many tiles a side
UNFITTED_WHOLE_PIXELS = 1344 * 2688  # the most that models with no fitted scale were trained for


class Span(NamedTuple):
    """A tile along one axis. It reports the objects centred in its core, and sees them whole."""

    start: int
    stop: int
    core_start: float
    core_stop: float


class View:
    """An image as a model sees it at `scale`. It is never held whole at that scale, unless it is small."""

    def __init__(self, model: RCNN, image: Image.Image, scale: float) -> None:
        self.model, self.image = model, image
        self.width, self.height = (max(round(side * scale), 1) for side in image.size)

    def detect(self) -> Detections:
        """All that is found, in the image's own pixels."""
        config = self.model.config
        # Attention costs by the square of the area, so a transformer keeps to the smallest tiles.
        attends = any(hasattr(layer, "num_heads") for layer in self.model.modules())
        tile = InputConfig.tile if attends else config.inputs.tile
        most = (WHOLE * tile) ** 2 if config.inputs.scale else UNFITTED_WHOLE_PIXELS
        if self.width * self.height <= most:
            found = detect_all(self.model, self._whole(), self.image)
        else:
            margin = tile_margin(config)
            tiles = product(spans(self.width, tile, margin), spans(self.height, tile, margin))
            found = merged([self.detect_in(x, y) for x, y in tiles], config.detection_nms)
        boxes = resize_boxes(found["boxes"], (self.height, self.width), self.image.size[::-1])
        return found | {"boxes": boxes}

    def detect_in(self, x: Span, y: Span) -> Detections:
        """What one tile reports, in the view's pixels."""
        corners = np.divide([x.start, y.start, x.stop, y.stop], [self.width, self.height] * 2)
        left, top, right, bottom = corners * (self.image.size * 2)
        size = x.stop - x.start, y.stop - y.start
        tile = self.image.resize(size, Image.Resampling.BILINEAR, (left, top, right, bottom))
        found = detect_all(self.model, to_tensor(tile), tile)
        boxes = found["boxes"] + torch.tensor([x.start, y.start] * 2)
        # Two tiles never agree exactly on a centre. With some slack both report it, and NMS picks one.
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2
        slack = ((boxes[:, 2:] - boxes[:, :2]) * SLACK).clamp(max=GRID)
        after = centres + slack >= torch.tensor([x.core_start, y.core_start])
        before = centres - slack <= torch.tensor([x.core_stop, y.core_stop])
        return chosen(found | {"boxes": boxes}, (after & before).all(dim=1))

    def _whole(self) -> Tensor:
        """As the model's own resizing, a channel at a time to spare memory."""
        channels = (torch.from_numpy(np.array(part))[None, None] for part in self.image.split())
        size = self.height, self.width
        resized = [
            F.interpolate(c.float().div_(255), size, mode="bilinear", antialias=True) for c in channels
        ]
        return torch.cat(resized, dim=1)[0]


def tile_margin(config: ModelConfig) -> int:
    """What a tile has around its core: enough that the piece of an object that it cuts is centred outside."""
    longest = 1.25 * (config.inputs.longest_side or 2 * max(config.anchor_sizes))
    return min(GRID * math.ceil((longest / 2 + CONTEXT) / GRID), MAX_MARGIN)


def spans(length: int, tile: int, margin: int) -> Sequence[Span]:
    """The fewest tiles of equal cores that cover an axis."""
    inner = length - 2 * margin  # the tiles at the ends need no outer margin
    count = max(math.ceil(inner / (tile - min(2 * margin, MAX_INSET))), 1)
    seams = [margin + GRID * round(i * inner / count / GRID) for i in range(1, count)]
    return [
        Span(max(start - margin, 0), min(stop + margin, length), start, stop)
        for start, stop in zip([0, *seams], [*seams, length], strict=True)
    ]
