"""Running a model on one image."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from PIL import Image

from detector.data.images import ImageSource, as_pixels
from detector.data.images.intensity import to_8_bits
from detector.model.rcnn import RCNN, Detections
from detector.model.transforms import input_scale
from detector.predict.counting import chosen, reported, within_limit
from detector.predict.scale import choose_scale
from detector.predict.tiles import View

Scale = float | Literal["fit"] | None


def detect(
    model: RCNN,
    image: ImageSource,
    scale: Scale = None,
    *,
    counted: bool = False,
    min_scores: Sequence[float] | None = None,
) -> Detections:
    """The `boxes`, `labels` and `scores` that a model in eval mode finds, on the CPU and best first.

    Args:
        image: a file, a PIL image, or an array `[H, W]` or `[H, W, C]` in RGB order, of any depth and size.
            Boxes are in its upright pixels.
        scale: the factor that brings its objects to their size in the training images: 1 for a wider field,
            0.5 for a picture twice as sharp. "fit" brings the image to their size. By default it is found.
        counted: give only the objects that `rcnn detect` counts, and not all down to the score threshold.
        min_scores: the score from which each class counts, in place of the model's thresholds.
    """
    config, min_scores = model.config, min_scores or model.config.min_scores
    found = examine(model, to_8_bits(as_pixels(image), config.inputs, warn=True), scale, min_scores)[0]
    return chosen(found, reported(found, min_scores, config.cross_class_nms)) if counted else found


@torch.no_grad()
def examine(
    model: RCNN, image: Image.Image, scale: Scale = None, min_scores: Sequence[float] = ()
) -> tuple[Detections, float]:
    """`detect` for an image that is already in the model's 8 bits, and the scale that was taken.

    No detection is cut that is confident or reaches its class's score in `min_scores`.
    """
    if scale not in (None, "fit") and (isinstance(scale, str) or not 0 < scale < math.inf):
        raise ValueError(f"scale must be a positive number or 'fit', got {scale!r}")
    config = model.config
    trained = config.inputs.scale or 1.0
    if scale is None:
        factor = choose_scale(model, image)
    elif scale == "fit":
        factor = input_scale(image.size[::-1], config.min_size, config.max_size)
    else:
        factor = scale * trained
    found = View(model, image, factor).detect()
    return within_limit(found, config, min_scores or config.min_scores), factor / trained
