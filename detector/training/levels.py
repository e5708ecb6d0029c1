"""The mapping of pixel values to 8 bits, chosen from the training images."""

from contextlib import suppress

import numpy as np
from PIL import Image

from detector.data import Dataset, Sample
from detector.data.images import read_pixels
from detector.data.images.intensity import Range, sampled, value_range
from detector.errors import DetectorError
from detector.model.inputs import InputConfig

MEASURED = 24  # images
MEASURED_PIXELS = 100e6  # fewer, if they are large
HEADROOM = 0.1  # of the range, at each end
MIN_SHARE = 1 / 6  # of the common range, that the dimmer images must span for it to serve them


def fit_levels(dataset: Dataset) -> InputConfig:
    """The settings about intensity, from images with objects that are spread through the data set."""
    samples = [sample for sample in dataset.samples if not sample.ignored.all()]
    count = int(np.clip(MEASURED_PIXELS / np.mean([np.prod(s.size) for s in samples]), 6, MEASURED))
    greys, extremes, contents = [], [], []
    for place in np.unique(np.linspace(0, len(samples) - 1, count).round().astype(int)):
        with suppress(DetectorError):  # the step that needs the file will report it
            pixels = read_pixels(samples[place].path)[0]
            if isinstance(pixels, Image.Image):
                greys.append(value_range(np.asarray(pixels)))
            else:
                extremes.append(value_range(pixels))
                contents.append(_content_range(pixels, samples[place]))
    only_deep, levels = bool(contents) and not greys, None
    if contents:
        lows, highs = np.transpose(contents)
        low, high = np.quantile(lows, 0.1, method="lower"), np.quantile(highs, 0.9, method="higher")
        # Where exposures differ widely no one range serves, and each image is stretched by its own.
        if np.quantile(highs - lows, 0.2) > MIN_SHARE * (high - low):
            levels = float(low - HEADROOM * (high - low)), float(high + HEADROOM * (high - low))
            greys += list((np.array(extremes) - levels[0]) * (255 / (levels[1] - levels[0])))
    dark, bright = np.median(greys or [(0, 255)], axis=0).clip(0, 255).round().tolist()
    return InputConfig(levels, (dark, bright) if dark < bright else (0.0, 255.0), only_deep)


def _content_range(values: np.ndarray, sample: Sample) -> Range:
    """The range of the objects and the bulk of the background. Hot pixels and bright dirt lie beyond it."""
    boxes = sample.boxes[:: len(sample.boxes) // 200 + 1].astype(int)
    inside = np.concatenate([sampled(values[y1 : y2 + 1, x1 : x2 + 1], 16) for x1, y1, x2, y2 in boxes])
    ends = [*np.quantile(inside, (0.01, 0.99)), *np.quantile(sampled(values), (0.25, 0.75))]
    return min(ends), max(ends)
