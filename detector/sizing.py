"""The input scale and the anchors, chosen from the training boxes."""

import math
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detector.config import STRIDE, ModelConfig, TrainConfig
from detector.data import Dataset
from detector.errors import DetectorError
from detector.transforms import input_scale

SMALL_SIDE = 32  # pixels that a small object should span: two cells
LARGE_SIDE = 384  # and a large one at most: the trunk sees little more than this at once
MIN_SIZES = (256, 1344)
MAX_ASPECT = 2  # max_size over min_size
SIZE_STEP = 1.6  # at most this factor between neighbouring anchors, so that every box overlaps one well


def fit_sizes(dataset: Dataset, min_size: int | None = None) -> dict[str, Any]:
    """`ModelConfig`'s scale, anchors and limits for a data set, in which each class has an equal say."""
    sides, names = [], []
    for sample in dataset.samples:
        boxes = sample.boxes[~sample.ignored]
        sides.append((boxes[:, 2:] - boxes[:, :2]) * input_scale(sample.size, 1, MAX_ASPECT))
        names += [name for name, ignored in zip(sample.names, sample.ignored, strict=True) if not ignored]
    if not names:
        raise DetectorError("there is nothing to learn: no training image has a usable box")
    width, height = np.concatenate(sides).T  # as shares of min_size
    counts = Counter(names)
    # A class of a few boxes, often a mistyped name, is too little to size a model by.
    weights = np.array([1 / max(counts[name], 20) for name in names])

    smallest, small, large, largest = _quantiles(np.sqrt(width * height), weights, (0.02, 0.1, 0.9, 0.98))
    wanted = min(SMALL_SIDE / small, LARGE_SIDE / large)
    min_size = min_size or 16 * round(float(np.clip(wanted, *MIN_SIZES)) / 16)
    sizes = _spread(max(smallest * min_size, 8), max(largest * min_size, 8), SIZE_STEP)
    wide, tall = np.clip(_quantiles(height / width, weights, (0.05, 0.95)), 1 / 8, 8)
    ratios = [round(ratio, 2) for ratio in _spread(wide, tall, 2)]
    # Only anchors inside the image are trained, so the smallest must fit into every training crop.
    shortest = min(
        min(s.size) * input_scale(s.size, min_size, min_size * MAX_ASPECT) for s in dataset.samples
    )
    room = min(shortest / TrainConfig.scale_jitter, TrainConfig.window) - STRIDE
    fitting = max(room / math.sqrt(max(ratios[-1], 1 / ratios[0])), 8)
    if round(sizes[0]) > fitting:
        sizes.insert(0, math.floor(fitting))
    # The usual limits would cut off the detections of a crowded image.
    crowd = max(len(sample.names) for sample in dataset.samples)
    detections = max(ModelConfig.max_detections, 2 * crowd)
    return {
        "max_detections": detections,
        "test_proposals": tuple(
            n * detections // ModelConfig.max_detections for n in ModelConfig.test_proposals
        ),
        "min_size": min_size,
        "max_size": min_size * MAX_ASPECT,
        "anchor_sizes": tuple(float(round(size)) for size in sizes),
        "aspect_ratios": tuple(ratios),
    }


def _quantiles(values: NDArray[Any], weights: NDArray[Any], shares: tuple[float, ...]) -> list[float]:
    order = np.argsort(values)
    return np.interp(shares, np.cumsum(weights[order]) / weights.sum(), values[order]).tolist()


def _spread(low: float, high: float, step: float) -> list[float]:
    """The centres of the fewest equal bands, on a log scale and at most `step` wide, from `low` to `high`."""
    bands = max(math.ceil(math.log(high / low, step)), 1)
    return np.geomspace(low, high, 2 * bands + 1)[1::2].tolist()
