"""Fast R-CNN's proposals. Selective search, whose library nothing else needs, is imported on first use."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image
from torch import Tensor

from detector.data.images.intensity import Intensity


def search_ahead(paths: Sequence[Path], fitted: Intensity | None = None) -> None:
    """Fill the cache for these images, in parallel."""
    from detector.proposals import selective_search

    selective_search.search_all(paths, fitted)


def searched(image: Path | Image.Image, count: int | None = None) -> Tensor:
    """The image's best `count` boxes, or all."""
    from detector.proposals import selective_search

    return selective_search.search(image)[:count]
