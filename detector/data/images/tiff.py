"""The pages of a TIFF file, and those of its pixels that Pillow refuses or cuts to 8 bits."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
WHITE_IS_ZERO = 0
ORIENTATION_TAG = 274


def is_tiff(path: str | Path) -> bool:
    """Whether a file starts as a TIFF does, whatever its name."""
    with open(path, "rb") as file:
        return file.read(4) in SIGNATURES


def tiff_pages(path: str | Path) -> list[int]:
    """The indices of the pages. Masks, thumbnails and the levels of a pyramid are not pages."""
    with _opened(path) as file:
        full = {i: page for i, page in enumerate(file.pages) if not (page.is_reduced or page.is_mask)}
    sizes = {index: (page.imagewidth, page.imagelength) for index, page in full.items()}
    width, height = max(sizes.values(), default=(1, 1))
    # Many writers do not flag their reduced copies, which keep the shape to within a pixel.
    half = width / 2 + 1
    copies = {i for i, (w, h) in sizes.items() if w <= half < width and abs(h - w * height / width) < 2}
    return sorted(sizes.keys() - copies) or [0]


def read_deep_page(path: str | Path, index: int, max_pixels: int) -> tuple[NDArray[Any], int] | None:
    """A page's stored pixels and its orientation, or None if they have 8 bits or fewer."""
    with _opened(path) as file:
        page = file.pages[index]
        if page.dtype in (np.uint8, np.bool_):
            return None
        if page.size > 4 * max_pixels or page.imagewidth * page.imagelength > max_pixels:
            raise OverflowError
        if page.imagedepth > 1:
            raise ValueError("it is a volume, and must be saved as pages")
        values = page.asarray()
        if page.axes[0] == "S":
            values = np.moveaxis(values, 0, -1)
        if page.photometric == WHITE_IS_ZERO:
            values = -values if values.dtype.kind == "f" else ~values
        if page.samplesperpixel in (2, 4) and not any(page.extrasamples):  # the last channel is no alpha
            if page.samplesperpixel == 4:
                raise ValueError("it has 4 channels, and a model sees at most 3")
            values = np.dstack([values, values[..., 0]])
        return values, int(page.tags.valueof(ORIENTATION_TAG, 1))


def _opened(path: str | Path) -> Any:
    import tifffile

    logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # it logs each odd tag
    # Without these flags, a microscope's file is read by its maker's rules and may lead to other files.
    return tifffile.TiffFile(path, is_ome=False, is_lsm=False, is_scanimage=False)
