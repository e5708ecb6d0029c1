"""Selective search proposals for Fast R-CNN, from OpenCV: repeatable, and cached by image content."""

import hashlib
import io
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from tqdm.contrib.concurrent import thread_map

from detector.atomic import write_atomically
from detector.data.images import as_pixels, read_image
from detector.data.images.intensity import Intensity, to_8_bits
from detector.errors import DetectorError
from detector.extras import install_command

SIDE = 500  # images are searched at this long side, as in R-CNN, so the cost is the same for all
_MIN_SIDE = 8


def search(image: str | Path | Image.Image, *, cached: bool = True) -> Tensor:
    """An image's proposals `[N, 4]` in its own pixels, best first."""
    upright = to_8_bits(as_pixels(image))
    size = [max(round(side * SIDE / max(upright.size)), _MIN_SIDE) for side in upright.size]
    pixels = np.asarray(upright.resize((size[0], size[1]), Image.Resampling.BILINEAR))
    boxes = _ranked(_cached_regions(pixels) if cached else _regions(pixels))
    return torch.from_numpy(boxes * np.tile(upright.size, 2) / np.tile(size, 2)).float()


def search_all(paths: Sequence[Path], fitted: Intensity | None = None) -> None:
    """Fill the cache for these images, on as many threads as torch uses. OpenCV releases the GIL."""
    _opencv()

    def fill(path: Path) -> None:
        with suppress(DetectorError):  # whoever needs that image reports it
            search(read_image(path, fitted))

    thread_map(fill, paths, max_workers=torch.get_num_threads(), desc="selective search", unit="image")


def cache_folder() -> Path:
    """Where results are kept. It can be deleted at any time."""
    import platformdirs  # like OpenCV, needed only by Fast R-CNN

    return Path(os.environ.get("ROIOPS_CACHE") or platformdirs.user_cache_dir("roiops")) / "selective-search"


def _opencv() -> Any:
    try:
        import cv2
    except ImportError as error:
        raise DetectorError(
            f"selective search needs OpenCV: {install_command('selective-search')}"
        ) from error
    if not hasattr(getattr(cv2, "ximgproc", None), "segmentation"):
        raise DetectorError(
            "this OpenCV lacks the contrib modules that selective search needs: uninstall every opencv-* "
            f"package, then {install_command('selective-search')}"
        )
    return cv2


def _regions(pixels: NDArray[np.uint8]) -> NDArray[np.int32]:
    """The distinct boxes of the search's fast mode, sorted: OpenCV finds the same ones in a varying order."""
    segmentation = _opencv().ximgproc.segmentation.createSelectiveSearchSegmentation()
    segmentation.setBaseImage(np.ascontiguousarray(pixels[..., ::-1]))
    segmentation.switchToSelectiveSearchFast()
    found = np.asarray(segmentation.process(), np.int32).reshape(-1, 4)
    return np.unique(np.hstack([found[:, :2], found[:, :2] + found[:, 2:]]), axis=0)


def _cached_regions(pixels: NDArray[np.uint8]) -> NDArray[np.int32]:
    digest = hashlib.sha256(f"{_opencv().__version__} {pixels.shape}".encode() + pixels.tobytes()).hexdigest()
    path = cache_folder() / f"{digest}.npy"
    try:
        regions: NDArray[np.int32] = np.load(path)
    except (FileNotFoundError, ValueError, EOFError):  # a damaged entry is as good as none
        regions, content = _regions(pixels), io.BytesIO()
        np.save(content, regions)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content.getvalue())
    return regions


def _ranked(regions: NDArray[np.int32]) -> NDArray[np.int32]:
    """Selective search ranks a region by its depth in the hierarchy times a random number, so that large
    ones lead without crowding out the rest. Here area stands for depth, and the numbers are fixed."""
    by_area = np.argsort(-(regions[:, 2:] - regions[:, :2]).prod(axis=1), kind="stable")
    ranks = np.arange(1, len(regions) + 1) * np.random.default_rng(0).random(len(regions))
    return regions[by_area[np.argsort(ranks, kind="stable")]]
