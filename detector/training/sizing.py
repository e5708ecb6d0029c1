"""The input scale, chosen from the training boxes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from detector.data import Dataset, Sample
from detector.data.images import read_image
from detector.errors import DetectorError
from detector.model.config import ModelConfig
from detector.model.transforms import input_scale
from detector.training.levels import fit_levels

SMALL_SIDE = 32  # pixels that a small object should span: two cells
LARGE_SIDE = 384  # and a large one at most: the backbone sees little more than this at once
MIN_SIZES = (256, 1344)
LARGE_SHARE = 1 / 3  # of an image's short side
LEAST_SIZE = 192  # in place of the first of those, for large objects that need not be told apart
MAX_ZOOM = 4  # beyond those sizes, images are enlarged by at most this
MAX_ASPECT = 2  # max_size over min_size
TILES = (1024, 3072)  # within these sides a tile holds any training image, since tiles' margins cost time
CLEARLY_LESS = 0.01  # between two variances of the logarithm of the objects' size


def fit_scale(dataset: Dataset, min_size: int | None = None, scale: float | None = None) -> dict[str, Any]:
    """`ModelConfig`'s settings about its input, for a data set, unless given its short side or its scale.

    Images of several sizes are either sharper and coarser pictures, to be brought to one size, or wider and
    narrower fields, to be resized by one factor. The way that leaves a class's objects more alike is taken.
    """
    shares = np.array([input_scale(sample.size, 1, MAX_ASPECT) for sample in dataset.samples])
    typical = float(np.quantile(shares, 0.5, method="lower"))
    equal = np.full_like(shares, typical)
    fixed = not min_size and _variance(dataset, equal) < _variance(dataset, shares) - CLEARLY_LESS
    factors = equal if fixed else shares
    width, height, weights = _sides(dataset, factors)
    small, large = quantiles(np.sqrt(width * height), weights, (0.1, 0.9))
    # Where both cannot be had, large objects may grow to twice their limit before small ones vanish.
    wanted = min(
        SMALL_SIDE / small, max(LARGE_SIDE / large, min(SMALL_SIDE / 2 / small, 2 * LARGE_SIDE / large))
    )
    least = LEAST_SIZE if has_large_objects(dataset) and len(dataset.classes) == 1 else MIN_SIZES[0]
    most = max(MIN_SIZES[1], MAX_ZOOM / typical)
    min_size = min_size or (max(round(scale / typical), 1) if scale else None)
    min_size = min_size or 16 * round(float(np.clip(wanted, least, most)) / 16)
    areas = np.prod([sample.size for sample in dataset.samples], axis=1)
    inputs = replace(
        fit_levels(dataset),
        scale=typical * min_size,
        fixed_scale=bool(fixed),
        size_scales=_thinned(shares * min_size),
        tile=int(np.clip((areas**0.5 * factors).max() * min_size, *TILES)),
        longest_side=float(max(width.max(), height.max())) * min_size,
    )
    return {"min_size": min_size, "max_size": min_size * MAX_ASPECT, "inputs": inputs}


def has_large_objects(dataset: Dataset) -> bool:
    """Whether a typical object fills much of its image, as the subject of a photograph does."""
    width, height, weights = _sides(dataset, [1 / min(sample.size) for sample in dataset.samples])
    return quantiles(np.sqrt(width * height), weights, (0.5,))[0] >= LARGE_SHARE


def training_scale(config: ModelConfig, sample: Sample) -> float:
    """The factor from a sample's pixels to the model's."""
    if config.inputs.fixed_scale and config.inputs.scale:
        return config.inputs.scale
    return input_scale(sample.size, config.min_size, config.max_size)


def model_view(config: ModelConfig, sample: Sample) -> tuple[Image.Image, NDArray[np.float32]]:
    """A sample's image, in 8 bits, and its boxes as the model sees them."""
    height, width = (max(round(side * training_scale(config, sample)), 1) for side in sample.size)
    image = read_image(sample.path, config.inputs).resize((width, height), Image.Resampling.BILINEAR)
    return image, (sample.boxes * np.tile(np.divide(image.size, sample.size[::-1]), 2)).astype(np.float32)


def box_sides(dataset: Dataset, config: ModelConfig) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Each usable box's width and height in the model's pixels, with weights that even out the classes."""
    return _sides(dataset, [training_scale(config, sample) for sample in dataset.samples])


def quantiles(values: NDArray[Any], weights: NDArray[Any], shares: tuple[float, ...]) -> list[float]:
    order = np.argsort(values)
    return np.interp(shares, np.cumsum(weights[order]) / weights.sum(), values[order]).tolist()


def _thinned(scales: NDArray[Any]) -> tuple[float, ...]:
    """The least and the greatest, and one for each step of a tenth between them that has any."""
    steps = np.unique(np.log(scales).round(1), return_index=True)[1]
    return tuple(np.unique([scales.min(), *scales[steps], scales.max()]).tolist())


def _sides(
    dataset: Dataset, scales: Sequence[float] | NDArray[Any]
) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    if not (names := _names(dataset)):
        raise DetectorError("there is nothing to learn: no training image has a usable box")
    boxes = [s.boxes[~s.ignored] * scale for s, scale in zip(dataset.samples, scales, strict=True)]
    x1, y1, x2, y2 = np.concatenate(boxes, dtype=np.float64).T
    counts = Counter(names)
    # A class of a few boxes, often a mistyped name, is too little to size a model by.
    return x2 - x1, y2 - y1, np.array([1 / max(counts[name], 20) for name in names])


def _names(dataset: Dataset) -> list[str]:
    return [name for s in dataset.samples for name, skip in zip(s.names, s.ignored, strict=True) if not skip]


def _variance(dataset: Dataset, scales: NDArray[Any]) -> float:
    """Of the logarithm of the objects' size at these scales, within their classes."""
    width, height, weights = _sides(dataset, scales)
    sizes, classes = np.log(width * height) / 2, np.unique(_names(dataset), return_inverse=True)[1]
    means = np.bincount(classes, sizes) / np.bincount(classes)
    return float(np.average((sizes - means[classes]) ** 2, weights=weights))
