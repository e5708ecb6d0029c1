"""Formats with one file for each image, in `Annotations/`, beside the image or in a folder near it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from detector.data.images import SUFFIXES
from detector.data.images.walk import with_suffix
from detector.data.labels.pairing import ImageIndex, best_matches, key
from detector.data.labels.reading import written_path
from detector.data.labels.split_names import read_lists, split_of_folder
from detector.data.types import Entry, Labels, Source
from detector.errors import DetectorError
from detector.text import fold

MASK_FOLDERS = ("SegmentationClass", "SegmentationObject")


class PerImage(NamedTuple):
    """What is particular to one such format."""

    name: str
    suffix: str
    claims: Callable[[Path], bool]  # whether a file starts as this format's do
    image_name: Callable[[Path], str]  # what a file says that its image is called
    labels: Callable[[Path], Labels]


def read_per_image(kind: PerImage, root: Path, annotations: Sequence[Path], files: Sequence[Path]) -> Source:
    """Pair the annotations under `root` with their images, and split them by lists or else by folders."""
    source = Source(kind.name)
    index = ImageIndex(root, (p for p in with_suffix(files, *SUFFIXES) if p.parent.name not in MASK_FOLDERS))
    entries = _pair(kind, root, annotations, index, source)
    paired = {entry.path for entry in entries.values()}
    source.unannotated = [path for path in index.images if path not in paired]

    by_key = defaultdict(list)
    for path in entries:
        by_key[key(path)].append(path)
    lists = read_lists(files, root)
    for split, list_file, lines in lists:
        sets = (folder.parent for folder in list_file.parents if folder.name.lower() == "imagesets")
        base = next(sets, root)
        for line in lines:
            # A line may go on with a second path, or with a class's 1 or -1.
            name = written_path(line)
            if key(name) not in by_key and not index.named(name):
                name = written_path(line.split()[0])
            if found := best_matches(name, [p for p in by_key.get(key(name), []) if p.is_relative_to(base)]):
                source.add(split, [entries[path] for path in found])
                continue
            missing = base / "Annotations" / f"{written_path(line)}{kind.suffix}"
            images = best_matches(name, [p for p in index.named(name) if p.is_relative_to(base)])
            message = f"{missing}: no such file, though {list_file.name} lists it"
            bare = len(images) == 1 and images[0] not in paired
            source.add(split, [Entry.wanting(images[0] if bare else missing, message)])
    for path, entry in entries.items():
        folder_split = split_of_folder(path.parent, root) or split_of_folder(entry.path.parent, root)
        source.add(None if lists else folder_split, [entry])
    return source


def _pair(
    kind: PerImage, root: Path, annotations: Sequence[Path], index: ImageIndex, source: Source
) -> dict[Path, Entry]:
    """The entry of each annotation. Its file's name finds the image, as the one inside is so often wrong."""
    folders = defaultdict(list)
    for path in annotations:
        folders[path.parent].append(path)
    matches: dict[Path, list[Path]] = {}
    for folder, paths in folders.items():
        matches.update(zip(paths, index.find(paths, folder, split_of_folder(folder, root)), strict=True))
    taken = {images[0] for images in matches.values() if len(images) == 1}

    entries: dict[Path, Entry] = {}
    owners: dict[Path, Path] = {}
    # Where a copy of the annotations lies about, the standard folder counts.
    for path in sorted(matches, key=lambda path: not _is_standard(path)):
        images = matches[path]
        if not images and not _is_standard(path) and not kind.claims(path):
            source.notes.append(f"{path}: skipped, as it is not a {kind.name} annotation")
            continue
        if len(images) != 1:
            name = written_path(_declared_name(kind, path))
            named = images or index.find([name], path.parent, split_of_folder(path.parent, root))[0]
            images = [p for p in named if fold(p.name) == fold(name.name) and p not in taken] or images
        if len(images) != 1:
            found = " and ".join(map(str, images)) or "none"
            entries[path] = Entry.broken(path, f"needs one image named {path.stem}, found {found}")
        elif (owner := owners.setdefault(images[0], path)) == path:
            entries[path] = Entry(images[0], partial(kind.labels, path))
        elif _is_standard(owner) and not _is_standard(path):
            source.notes.append(f"{path}: skipped, as {owner} labels the same image")
        else:
            entries[owner] = Entry.broken(images[0], f"both {owner} and {path} label it; keep one")
    return entries


def _is_standard(path: Path) -> bool:
    return any(part.lower() == "annotations" for part in path.parent.parts[-2:])


def _declared_name(kind: PerImage, path: Path) -> str:
    try:
        return kind.image_name(path)
    except DetectorError:
        return ""
