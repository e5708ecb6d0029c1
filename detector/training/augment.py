"""Training crops: a window around one object, rescaled, flipped and recoloured at random."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from detector.data import Sample
from detector.data.images import read_image, to_tensor
from detector.model.selection import clip_boxes, has_area
from detector.model.targets import Target

CONTEXT = 1.25  # a window is at least this many times as large as its object
MIN_VISIBLE = 0.5  # a box that the window cuts to less than this share is ignored


def pick_window(sample: Sample, side: float, rng: np.random.Generator) -> tuple[NDArray[Any], NDArray[Any]]:
    """The corner and extent, as `(x, y)`, of a window of `side` pixels that grows to hold its object.

    A step then costs the same however large the image is, and is spent where the objects are.
    A `side` of 0 takes the whole image.
    """
    extent = np.array(sample.size[::-1], float)
    if not side:
        return np.zeros(2), extent
    focus = _pick_object(sample, rng)
    span = np.minimum(np.maximum(side, (focus[2:] - focus[:2]) * CONTEXT), extent)
    # The window lies anywhere around the object, and is then pushed back inside the image.
    return np.clip(focus[:2] - rng.random(2) * (span - (focus[2:] - focus[:2])), 0, extent - span), span


def training_crop(
    sample: Sample,
    classes: Sequence[str],
    scale: float,
    window: int,
    rng: np.random.Generator,
    proposals: Tensor | None = None,
    read: Callable[[Path], Image.Image] = read_image,
    flips: bool = True,
) -> tuple[Tensor, Target]:
    """Cut a window of about `window` pixels a side from the image at `scale`, mirrored half the time.

    Those of the image's `proposals` that lie mostly in the window join the target.
    """
    start, span = pick_window(sample, window / scale, rng)
    end = np.minimum(start + span, sample.size[::-1])
    width, height = (max(round(side * scale), 1) for side in span)
    image = read(sample.path).resize((width, height), Image.Resampling.BILINEAR, (*start, *end))
    if flip := rng.random() < 0.5 and flips:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)

    def carry(given: NDArray[Any]) -> tuple[Tensor, Tensor]:
        """Boxes in the crop's pixels, and which of them the window cuts short."""
        whole = torch.from_numpy((given - np.tile(start, 2)) * np.tile([width, height] / span, 2)).float()
        if flip:
            whole[:, [0, 2]] = width - whole[:, [2, 0]]
        boxes = clip_boxes(whole, torch.tensor([height, width]))
        return boxes, _area(boxes) < MIN_VISIBLE * _area(whole)

    boxes, cut = carry(sample.boxes)
    labels = torch.tensor([classes.index(name) + 1 for name in sample.names], dtype=torch.int64)
    ignored, visible = torch.from_numpy(sample.ignored) | cut, has_area(boxes)
    target = {"boxes": boxes[visible], "labels": labels[visible], "ignored": ignored[visible]}
    target["mirrored"] = torch.tensor(flip)
    if proposals is not None:
        boxes, cut = carry(proposals.numpy())
        target["proposals"] = boxes[~cut]
    return to_tensor(image), target


def jitter_colour(image: Tensor, strength: float, rng: np.random.Generator) -> Tensor:
    """Change brightness and contrast by up to `strength`. Hue is left alone: it may tell classes apart."""
    brightness, contrast = (1 + rng.uniform(-strength, strength, 2)).tolist()
    mean = float(image.mean())
    return (image * (contrast * brightness)).add_(mean * (1 - contrast) * brightness).clamp_(0, 1)


def _pick_object(sample: Sample, rng: np.random.Generator) -> NDArray[np.float64]:
    """The box that the window must hold, each class being equally likely; sometimes just a random point."""
    usable = np.flatnonzero(~sample.ignored)
    if len(usable) == 0 or rng.random() < 0.2:
        return np.tile(rng.random(2) * sample.size[::-1], 2)
    counts = Counter(sample.names[i] for i in usable)
    chances = [1 / counts[sample.names[i]] / len(counts) for i in usable]
    return sample.boxes[rng.choice(usable, p=chances)].astype(np.float64)


def _area(boxes: Tensor) -> Tensor:
    return (boxes[:, 2:] - boxes[:, :2]).prod(dim=1)
