"""Image files, PIL images and arrays as upright pixels."""

import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from detector.data.images.intensity import Intensity, Pixels, to_8_bits
from detector.data.images.tiff import is_tiff, read_deep_page, tiff_pages
from detector.errors import DetectorError

if TYPE_CHECKING:
    from torch import Tensor

_WANTED = ".jpg .jpeg .jfif .png .bmp .tif .tiff .webp .gif .ppm .pgm .avif"
# Pillow's format by suffix. No other decoder is tried, whatever a file holds: some start other programs.
FORMATS = {end: name for end, name in Image.registered_extensions().items() if end in _WANTED.split()}
SUFFIXES = tuple(FORMATS)
DEEP_FORMATS = ("PNG", "TIFF", "PPM")
MAX_PIXELS = 160_000_000
THUMBNAIL_SIDE = 16
# The EXIF orientations for which the stored pixels are transposed, and then mirrored along each axis.
TRANSPOSED, MIRRORED_X, MIRRORED_Y = (5, 6, 7, 8), (2, 3, 6, 7), (3, 4, 7, 8)
# Ends each image that we draw on. Every decoder passes over it (to AVIF it is a box of free space), and
# unlike a metadata field it does not survive an edit, which makes the file the user's own.
DRAWING_MARK = b"\0\0\0\x14freercnn drawing"

ImageSource = str | Path | Image.Image | NDArray[Any]


def read_image(path: str | Path, fitted: Intensity | None = None) -> Image.Image:
    """An image in 8-bit RGB, rotated by its EXIF tag. `fitted` is a model's `config.inputs`."""
    return to_8_bits(read_pixels(path)[0], fitted)


def read_size(path: str | Path) -> tuple[tuple[int, int], int]:
    """The upright `(width, height)` and the EXIF orientation. The file is decoded, so a broken one raises."""
    pixels, orientation = read_pixels(path)
    return pixels.size if isinstance(pixels, Image.Image) else (pixels.shape[1], pixels.shape[0]), orientation


def pages(path: str | Path) -> list[int]:
    """The indices of a TIFF's pages or an animation's frames. Most files have one."""
    with _reading(path):
        if is_tiff(path):
            return tiff_pages(path)
        with _open(path) as image:
            # A camera's JPEG may hold previews and depth maps as further frames.
            return [0] if image.format == "MPO" else list(range(getattr(image, "n_frames", 1)))


def read_pixels(path: str | Path, page: int | None = None) -> tuple[Pixels, int]:
    """One of a file's `pages`, upright and at its full depth, and the EXIF orientation that was applied."""
    with _reading(path):
        if is_tiff(path):
            page, *others = tiff_pages(path) if page is None else [page]
            if others:
                raise DetectorError(
                    f"{path}: has {len(others) + 1} pages, and one image is needed here; "
                    "save each page as a file of its own. `rcnn detect` reads them all"
                )
            if deep := read_deep_page(path, page, MAX_PIXELS):
                return _from_array(_upright(*deep)), deep[1]
        with _open(path) as image:
            if page:
                image.seek(page)
            if image.width * image.height > MAX_PIXELS:
                raise OverflowError
            values = None if page else _deep_colours(image, Path(path))
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
            if values is not None:
                return _from_array(_upright(values, orientation)), orientation
            ImageOps.exif_transpose(image, in_place=True)
            return _from_pil(image), orientation


def as_pixels(image: ImageSource) -> Pixels:
    """The same upright pixels for a file, for the PIL image opened from it, and for its array."""
    if isinstance(image, str | os.PathLike):
        return read_pixels(image)[0]
    if not isinstance(image, Image.Image):
        return _from_array(np.asarray(image))
    # An image that is not decoded yet is still what its file holds, which Pillow may cut to 8 bits.
    undecoded = isinstance(image, ImageFile.ImageFile) and image.tile and image.format in DEEP_FORMATS
    if undecoded and os.path.isfile(name := getattr(image, "filename", "")):
        return read_pixels(name, image.tell())[0]
    rotated = image.getexif().get(ExifTags.Base.Orientation, 1) != 1
    return _from_pil(ImageOps.exif_transpose(image) if rotated else image)


def thumbnail(image: Image.Image) -> NDArray[np.float32]:
    """A small square of greys, by which images are compared."""
    return np.asarray(image.convert("F").resize((THUMBNAIL_SIDE,) * 2, Image.Resampling.BILINEAR))


def to_tensor(image: Image.Image) -> "Tensor":
    """An RGB image as float32 `[3, H, W]` from 0 to 1."""
    import torch  # not at the top: reading a data set does without it

    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255


def drawing_bytes(image: Image.Image, suffix: str) -> bytes:
    """The content of an image file that is marked as a drawing, so that it is never taken for data."""
    content = BytesIO()
    name = FORMATS[suffix.lower()]
    image.save(content, name, **({"compress_level": 3} if name == "PNG" else {"quality": 95}))
    return content.getvalue() + DRAWING_MARK


def is_drawing(path: Path) -> bool:
    """Whether a file came from `drawing_bytes`."""
    if path.suffix.lower() not in FORMATS or not path.is_file():
        return False
    try:
        with path.open("rb", buffering=0) as file:
            file.seek(-len(DRAWING_MARK), os.SEEK_END)
            return file.read() == DRAWING_MARK
    except OSError:
        return False


def _open(path: str | Path) -> ImageFile.ImageFile:
    return Image.open(path, formats=sorted(set(FORMATS.values())))


@contextmanager
def _reading(path: str | Path) -> Iterator[None]:
    """Turn whatever the decoders raise into a message."""
    broken = (OSError, ValueError, SyntaxError, TypeError, EOFError, RuntimeError, LookupError)
    try:
        yield
    except (Image.DecompressionBombError, OverflowError) as error:
        limit = f"{MAX_PIXELS // 10**6} million pixels"
        raise DetectorError(f"{path}: the image is over the limit of {limit}") from error
    except UnidentifiedImageError as error:
        raise DetectorError(f"{path}: not an image in a known format") from error
    except (*broken, ZeroDivisionError, struct.error, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise DetectorError(f"{path}: cannot read the image: {reason}") from error


def _deep_colours(image: ImageFile.ImageFile, path: Path) -> NDArray[Any] | None:
    """The pixels of a PNG or PPM with several channels of over 8 bits, which Pillow would cut to 8."""
    if image.format == "PNG" and image.mode.startswith(("RGB", "LA")) and ";16" in str(image.tile):
        import imagecodecs

        return imagecodecs.png_decode(path.read_bytes())
    if image.format != "PPM" or image.mode != "RGB":
        return None
    decoder, _, offset, settings = image.tile[0]
    if not isinstance(settings, tuple) or decoder == "raw" or (white := settings[1]) < 256:
        return None
    content, count = path.read_bytes()[offset:], image.height * image.width * 3
    plain = decoder == "ppm_plain"
    values = np.array(content.split()[:count], int) if plain else np.frombuffer(content, ">u2", count)
    values = (values.clip(0, white) * np.float32(65535 / white)).round()  # as Pillow scales a grey one
    return values.astype(np.uint16).reshape(image.height, image.width, 3)


def _upright(values: NDArray[Any], orientation: int) -> NDArray[Any]:
    values = values.swapaxes(0, 1) if orientation in TRANSPOSED else values
    return values[:: -1 if orientation in MIRRORED_Y else 1, :: -1 if orientation in MIRRORED_X else 1]


def _from_pil(image: Image.Image) -> Pixels:
    """Transparency goes over white."""
    if image.mode.startswith(("I", "F")):
        return np.asarray(image)[..., None]
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _from_array(values: NDArray[Any]) -> Pixels:
    if values.dtype.kind not in "buif":
        raise TypeError(f"an image must be a path, a PIL image or an array of numbers, got {values.dtype}")
    if values.ndim == 2:
        values = values[..., None]
    elif values.ndim == 3 and values.shape[2] > 4 and len(values) in (1, 3):
        values = np.moveaxis(values, 0, -1)
    if values.ndim != 3 or values.shape[2] > 4 or not values.size:
        raise ValueError(
            f"an image must be [H, W], or [H, W, C] with up to 4 channels, got {list(values.shape)}"
        )
    if values.shape[2] == 2:  # grey and alpha
        values = values[..., [0, 0, 0, 1]]
    if values.dtype in (np.uint8, np.bool_):
        values = values * np.uint8(255) if values.dtype == np.bool_ else values
        return _from_pil(Image.fromarray(values[..., 0] if values.shape[2] == 1 else values))
    return values
