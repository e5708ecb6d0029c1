"""Image files as upright 8-bit RGB."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from detector.errors import DetectorError

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".ppm", ".pgm", ".avif")


def read_image(path: str | Path) -> Image.Image:
    """Decode an image as a viewer shows it: 8-bit RGB, turned by its EXIF tag."""
    try:
        with Image.open(path) as stored:
            return to_rgb(ImageOps.exif_transpose(stored))
    except UnidentifiedImageError as error:
        raise DetectorError(f"{path}: not an image in a known format") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or error
        raise DetectorError(f"{path}: cannot read the image: {reason}") from error


def to_tensor(image: Image.Image) -> Tensor:
    """An RGB image as float32 `[3, H, W]` from 0 to 1."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255


def to_rgb(image: Image.Image) -> Image.Image:
    """An image of any mode as 8-bit RGB, with transparency over white."""
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit values at 255.
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    elif image.mode == "F":
        values = np.nan_to_num(np.asarray(image))
        image = Image.fromarray((values.clip(0) * (255 / max(values.max(), 1))).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
