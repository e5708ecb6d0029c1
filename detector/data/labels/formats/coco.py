"""COCO: a JSON file for each split, or one for all, with the images somewhere near."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from detector.data.labels.formats.coco_file import CocoFile, NotCocoError
from detector.data.labels.formats.listings import Listed, Listing, read_listings, split_names
from detector.data.labels.pairing import Folder
from detector.data.labels.reading import head
from detector.data.labels.split_names import split_named
from detector.data.types import Source
from detector.errors import DetectorError

# The files of a COCO download that lie beside the instances. Some are too long to parse for nothing.
COMPANIONS = ("captions_", "person_keypoints_", "image_info_", "stuff_", "panoptic_")
DOWNLOAD = re.compile(r"instances_((?:train|val)20\d\d)")


def claims(path: Path) -> object:
    """Whether a JSON file starts as COCO's do, or is named as if it should."""
    named = split_named(path.stem) or re.search("instances|annotations|coco", path.stem.lower())
    return named or re.search(r'"(images|annotations|licenses)"\s*:\s*\[|"supercategory"', head(path))


def read(folder: Folder, paths: Sequence[Path]) -> Source:
    """Read the files that hold boxes."""
    splits, skipped = split_names(paths, folder.root), _not_worth_parsing(paths, folder)
    files = {}
    for path in paths:
        with suppress(DetectorError):  # `listing` meets it again
            if path not in skipped:
                files[path] = CocoFile(path, folder.encoding)
    with_boxes = {(splits[p], p.parent) for p, f in files.items() if f.has_labels and not f.has_keypoints}

    def listing(path: Path, folder: Folder) -> Listing:
        if path in skipped:
            return Listing([], [f"{path}: skipped, as {skipped[path]}"])
        try:
            file = files.get(path) or CocoFile(path, folder.encoding)
        except NotCocoError as error:
            return Listing([], [f"{error}; skipped"])
        if not file.has_labels:
            return Listing([], [f"{path}: has no object annotations; skipped"])
        if file.has_keypoints and (splits[path], path.parent) in with_boxes:
            return Listing([], [f"{path}: skipped, as it holds keypoints"])
        images = [Listed(name, partial(file.labels, name)) for name in file.images]
        return Listing(images, file.notes(), file.category_ids)

    return read_listings(listing, folder, paths)


def _not_worth_parsing(paths: Sequence[Path], folder: Folder) -> dict[Path, str]:
    """Those files, each with the reason."""
    wanted = [path for path in paths if not path.name.startswith(COMPANIONS)] or list(paths)
    reasons = {path: "it is not an instances file" for path in paths if path not in wanted}
    # The download has every split's annotations, but people fetch only some of the images.
    names = {path: match[1] for path in wanted if (match := DOWNLOAD.fullmatch(path.stem))}
    absent = {p: f"there is no {name} folder of images" for p, name in names.items() if not folder.has(name)}
    return reasons | absent if len(absent) < len(names) else reasons
