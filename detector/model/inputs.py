"""How an image file becomes what the network sees."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class InputConfig:
    """Fitted to the training images. Each default means what models did before that setting existed.

    A deep image has more than 8 bits a channel. A scale is a factor from an image's pixels to the model's.
    """

    levels: tuple[float, float] | None = None  # the values of a deep image that become 0 and 255
    greys: tuple[float, float] | None = None  # a typical training image's darkest and brightest, in 8 bits
    only_deep: bool = False  # whether every training image was deep
    scale: float | None = None  # of a typical training image
    fixed_scale: bool = False  # whether every training image had that scale, and not the one of `min_size`
    size_scales: tuple[float, ...] | None = None  # that `min_size` gives those images, from least to most
    longest_side: float | None = None  # of any training box, in the model's pixels
    tile: int = 1024  # the side, in the model's pixels, of the tiles that a large image is cut into

    def __post_init__(self) -> None:
        for name in ("levels", "greys"):
            if (pair := getattr(self, name)) and not -math.inf < pair[0] < pair[1] < math.inf:
                raise ValueError(f"{name} must be two finite values that rise, got {pair}")
        for value in (self.scale, self.longest_side, *(self.size_scales or ())):
            if value is not None and not 0 < value < math.inf:
                raise ValueError(f"scales and lengths must be positive and finite, got {value}")
        if self.tile < 1024:
            raise ValueError(f"tile must be 1024 or more, got {self.tile}")
        if self.fixed_scale and self.scale is None:
            raise ValueError("fixed_scale needs a scale, got None")
