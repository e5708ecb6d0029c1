"""PASCAL VOC folders: `Annotations/`, `JPEGImages/` and the lists in `ImageSets/Main/`."""

import math
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image
from tqdm import tqdm

from detector.data.types import Dataset, Sample
from detector.errors import DetectorError
from detector.images import SUFFIXES, read_image

ALL = "all"  # the split of every annotation file, which needs no list
MAX_REPORTED = 20
CORNERS = ("xmin", "ymin", "xmax", "ymax")
FLAGS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}

Index = dict[str, list[Path]]


def list_splits(root: Path) -> list[str]:
    """The names of the folder's image lists."""
    return sorted(path.stem for path in (root / "ImageSets" / "Main").glob("[!.]*.txt"))


def read_voc(root: Path, split: str) -> Dataset:
    """Read one split. Every image is decoded once, so that all broken files are named before work starts."""
    if not root.is_dir():
        raise DetectorError(f"{root}: no such folder")
    annotations = _index(root / "Annotations", (".xml",))
    images = _index(root / "JPEGImages", SUFFIXES)
    samples: list[Sample] = []
    notes: list[str] = []
    errors: list[str] = []
    if split == ALL and ALL not in list_splits(root):
        names = sorted(annotations)
        notes += [
            f"{images[name][0]}: skipped, as it has no annotation file"
            for name in sorted(images.keys() - names)
        ]
    else:
        names = read_list(root, split)
    for name in tqdm(names, desc=f"reading {split}", unit="image", leave=False, delay=1):
        try:
            if name not in annotations:
                raise DetectorError(f"{root / 'Annotations' / name}.xml: no such file")
            samples.append(_read_sample(annotations[name][0], images.get(name, []), notes))
        except DetectorError as error:
            errors.append(str(error))
    if errors:
        more = [f"and {len(errors) - MAX_REPORTED} more"] if len(errors) > MAX_REPORTED else []
        heading = f"cannot read {len(errors)} of the {len(names)} images of split '{split}':"
        raise DetectorError("\n  ".join([heading, *errors[:MAX_REPORTED], *more]))
    if not samples:
        raise DetectorError(f"{root}: split '{split}' has no images")
    return Dataset(samples, notes)


def _clean(text: str | None) -> str:
    """Text without stray spaces, and with accents in one form: macOS stores file names in another."""
    return unicodedata.normalize("NFC", text or "").strip()


def _index(folder: Path, suffixes: Iterable[str]) -> Index:
    """The files under `folder` by their relative name without its suffix."""
    if not folder.is_dir():
        raise DetectorError(f"{folder.parent}: not a PASCAL VOC folder, as it has no {folder.name} folder")
    index: Index = defaultdict(list)
    for path in sorted(folder.rglob("[!.]*")):
        relative = path.relative_to(folder)
        if path.suffix.lower() in suffixes and not any(part.startswith(".") for part in relative.parts):
            index[_clean(relative.with_suffix("").as_posix())].append(path)
    return dict(index)


def read_list(root: Path, split: str) -> list[str]:
    """The distinct names in an image list, without any file suffix."""
    path = root / "ImageSets" / "Main" / f"{split}.txt"
    if not path.is_file():
        raise DetectorError(f"{path}: no such list; the splits are {', '.join([*list_splits(root), ALL])}")
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise DetectorError(f"{path}: not UTF-8 text; save it as UTF-8") from error
    names = [name for name in map(_clean, lines) if name]
    suffixes = (*SUFFIXES, ".xml")
    return list(dict.fromkeys(n.rpartition(".")[0] if n.lower().endswith(suffixes) else n for n in names))


def _read_sample(path: Path, images: list[Path], notes: list[str]) -> Sample:
    try:
        root = ElementTree.fromstring(path.read_bytes())
    except (ElementTree.ParseError, OSError, ValueError, LookupError) as error:
        raise DetectorError(f"{path}: cannot read the XML: {error}") from error
    if root.tag.lower() != "annotation":
        raise DetectorError(f"{path}: not a VOC annotation, as it starts with <{root.tag}>")
    if len(images) > 1:
        images = [image for image in images if image.name == _clean(root.findtext("filename"))] or images
    if len(images) != 1:
        found = " and ".join(image.name for image in images) or "none"
        raise DetectorError(f"{path}: needs one image named {path.stem} in JPEGImages, found {found}")
    width, height = read_image(images[0]).size

    objects = [_read_object(path, number, item) for number, item in enumerate(root.findall("object"), 1)]
    boxes = np.array([box for _, box, _ in objects], np.float32).reshape(-1, 4)
    if turn := _turn_of_boxes(root, images[0], boxes, (width, height)):
        boxes = _turn_upright(boxes, turn, (width, height))
        notes.append(
            f"{path}: <size> is that of the image before its EXIF rotation, so its boxes were turned"
        )
    clipped = boxes.clip(0, np.array([width, height] * 2, np.float32))
    usable = (clipped[:, 2:] > clipped[:, :2]).all(axis=1)
    for i in np.flatnonzero(~usable):
        name, box, _ = objects[i]
        corners = ", ".join(f"{value:g}" for value in box)
        notes.append(f"{path}: skipped the {name} box ({corners}), which has no area in the image")
    kept = [objects[i] for i in np.flatnonzero(usable)]
    names = tuple(name for name, _, _ in kept)
    return Sample(images[0], (height, width), clipped[usable], names, np.array([d for *_, d in kept], bool))


def _read_object(path: Path, number: int, item: Element) -> tuple[str, list[float], bool]:
    """An object's class name, box and `difficult` flag."""
    name = _clean(item.findtext("name"))
    if not name:
        raise DetectorError(f"{path}: object {number} has no <name>")
    box = [_number(item.findtext(f"bndbox/{corner}")) for corner in CORNERS]
    for corner, value in zip(CORNERS, box, strict=True):
        if not math.isfinite(value):
            text = _clean(item.findtext(f"bndbox/{corner}"))
            raise DetectorError(f"{path}: object {number} needs a number in <{corner}>, got {text!r}")
    difficult = _clean(item.findtext("difficult")).lower()
    if difficult not in FLAGS:
        raise DetectorError(f"{path}: object {number} needs 0 or 1 in <difficult>, got {difficult!r}")
    # Some tools write the corners in the order in which the box was dragged.
    (x1, x2), (y1, y2) = sorted(box[0::2]), sorted(box[1::2])
    return name, [x1, y1, x2, y2], FLAGS[difficult]


def _number(text: str | None) -> float:
    try:
        return float(text or "")
    except ValueError:
        return math.nan


def _turn_of_boxes(root: Element, image: Path, boxes: NDArray[np.float32], size: tuple[int, int]) -> int:
    """The EXIF orientation (5 to 8) of an image that was labelled without its quarter turn, else 0."""
    declared = _number(root.findtext("size/width")), _number(root.findtext("size/height"))
    if declared == size or declared != size[::-1] or (boxes[:, 2:] > np.add(declared, 1)).any():
        return 0
    with Image.open(image) as stored:
        orientation = stored.getexif().get(ExifTags.Base.Orientation)
    return orientation if orientation in (5, 6, 7, 8) else 0


def _turn_upright(boxes: NDArray[np.float32], orientation: int, size: tuple[int, int]) -> NDArray[np.float32]:
    """Carry boxes from the stored pixels to the upright image of `(width, height)`."""
    boxes = boxes[:, [1, 0, 3, 2]]
    if orientation in (6, 7):
        boxes[:, [0, 2]] = size[0] - boxes[:, [2, 0]]
    if orientation in (7, 8):
        boxes[:, [1, 3]] = size[1] - boxes[:, [3, 1]]
    return boxes
