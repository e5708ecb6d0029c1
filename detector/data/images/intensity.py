"""From pixels of any depth to the 8-bit RGB that a model sees.

`rcnn export` traces the functions that take `xp` with torch in place of NumPy. So they, and `grey_values`,
use only what both libraries have, and never branch on a value.
"""

import math
import warnings
from functools import reduce
from types import ModuleType
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

# 8-bit RGB, or a deep image: `[H, W, C]` of any other type, where C is 1, 3, or 4 with alpha last.
Pixels = Image.Image | NDArray[Any]
Range = tuple[float, float]

NOISE_SPAN = 16  # a range spans at least this many deviations of the noise, so an empty image stays flat
BAND = 256  # rows that are converted at once


class Intensity(Protocol):
    """What a model knows of its training images' values, as `InputConfig` describes it."""

    @property
    def levels(self) -> Range | None: ...
    @property
    def greys(self) -> Range | None: ...
    @property
    def only_deep(self) -> bool: ...


class IntensityWarning(UserWarning):
    """An image's values are unlike those of a model's training images."""


def to_8_bits(pixels: Pixels, fitted: Intensity | None = None, warn: bool = False) -> Image.Image:
    """Map values as in training. Those of another kind are stretched to look like a training image's."""
    if isinstance(pixels, Image.Image) and not (fitted and fitted.only_deep):
        return pixels
    values, doubt = np.asarray(pixels), None
    if (levels := _known_levels(values, fitted)) is None:
        black, white = own_levels(values, fitted.greys if fitted else None)
        levels = float(black), float(white)
        if fitted and (fitted.levels or not fitted.only_deep):
            doubt = "hold other values than the training images, so each was stretched by its own range"
    elif fitted and not fitted.greys and np.ptp(sampled(values)) < levels[1] / 8:
        doubt = "look dim to this model, which records no range of values; a new one would be fitted to them"
    if warn and doubt:
        warnings.warn(f"some {values.dtype} images {doubt}", IntensityWarning, stacklevel=2)
    return between(values, levels)


def between(values: NDArray[Any], levels: Range) -> Image.Image:
    """`[H, W, C]` as 8-bit RGB, linear from the first level to the second. NaN is black."""
    result = np.empty(values.shape, np.uint8)
    for top in range(0, len(values), BAND):
        band = values[top : top + BAND].astype(np.result_type(values, np.float32))
        with np.errstate(over="ignore", invalid="ignore"):
            grey = grey_values(band, levels)
            if values.shape[2] == 4:
                opaque = 1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max
                grey = 255 - (255 - grey) * (band[..., 3:] / opaque).clip(0, 1)
        result[top : top + BAND] = np.fmax(grey, 0).round()
    return Image.fromarray(result[..., 0] if values.shape[2] == 1 else result[..., :3]).convert("RGB")


def grey_values(values: Any, levels: tuple[Any, Any]) -> Any:
    """Values from 0 at the first level to 255 at the second."""
    return ((values - levels[0]) * (255 / (levels[1] - levels[0]))).clip(0, 255)


def own_levels(values: Any, greys: Range | None, xp: ModuleType = np) -> tuple[Any, Any]:
    """The levels that take an image's `value_range` to `greys`."""
    (low, high), (dark, bright) = value_range(values, xp), greys or (0, 255)
    step = (high - low) / (bright - dark)
    return low - dark * step, high + (255 - bright) * step


def value_range(values: Any, xp: ModuleType = np) -> tuple[Any, Any]:
    """The darkest and the brightest that a patch of 3×3 pixels gets.

    Hot pixels and dead columns do not count. A few small objects do, which a percentile would miss.
    """

    def wide(array: Any, missing: float = math.inf) -> Any:
        array = xp.asarray(array, dtype=xp.float64)
        return xp.where(xp.isfinite(array), array, missing)

    colours, side = values[..., :3], min(3, *values.shape[:2])
    height, width, channels = colours.shape[0] // side, colours.shape[1] // side, colours.shape[2]
    patches = colours[: height * side, : width * side].reshape(height, side, width, side, channels)
    pixels = [patches[:, y, :, x] for y in range(side) for x in range(side)]
    most, least = reduce(xp.maximum, pixels), reduce(xp.minimum, pixels)
    ends = xp.stack([wide(most).min(), wide(least, -math.inf).max()])
    low, high = wide(ends, 0).min(), wide(ends, 0).max()
    # The median step between neighbours is about one deviation of the noise. Missing steps sort last.
    rows = wide(colours[:: max(values.shape[0] // 64, 1)], math.nan)
    steps = wide(xp.concatenate([abs(rows[:, 1:] - rows[:, :-1]).flatten(), low[None] * math.nan]))
    count = xp.isfinite(steps).sum()
    noise = wide(steps[steps.argsort()[xp.stack([(count - 1) // 2, count // 2])]].mean(), 0)
    span = xp.maximum(high - low, NOISE_SPAN * noise)
    return low, low + xp.where(span > 0, span, xp.where(low != 0, abs(low), 1))


def sampled(values: NDArray[Any], side: int = 256) -> NDArray[np.float64]:
    """The finite values on a grid of about `side` points a side, or a single 0 if there is none."""
    rows, columns = (max(length // side, 1) for length in values.shape[:2])
    grid = values[::rows, ::columns, :3].astype(np.float64)
    return grid[np.isfinite(grid)] if np.isfinite(grid).any() else np.zeros(1)


def _known_levels(values: NDArray[Any], fitted: Intensity | None) -> Range | None:
    """The values for 0 and 255, if they are known without stretching this image."""
    if values.dtype == np.uint8:
        return None
    some, is_float = sampled(values), values.dtype.kind == "f"
    if fitted and fitted.levels:
        low, high = fitted.levels
        normalised = is_float and some.max() <= 1 and high > 16
        if low <= np.median(some) <= high and not normalised:
            return low, high
    elif fitted and not fitted.greys:
        # Models that record nothing were trained on the whole range of the type.
        white = max(float(np.nanmax(values, initial=1)), 1) if is_float else 65535
        low, high = value_range(values)
        if min(high, white) - max(low, 0) > white / 32:
            return 0, white
    if fitted and fitted.only_deep:
        return None
    # 8-bit values that were only stored in a wider type.
    for white in (65535,) if values.dtype.itemsize == 2 and not is_float else (1, 255, 65535):
        greys = some * (255 / white)
        if greys.max() > 1 and np.allclose(greys, greys.round().clip(0, 255), rtol=0, atol=1e-3):
            return 0, white
    return None
