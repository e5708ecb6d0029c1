"""Formats with one file for each image, in `Annotations/`, beside the image or in a folder near it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePath
from typing import NamedTuple

from detector.data.labels.pairing import MASK_FOLDERS, Folder, best_matches, key
from detector.data.labels.reading import Encoding, written_path
from detector.data.labels.split_names import read_lists, split_of_folder
from detector.data.types import Entry, Labels, Source
from detector.errors import DetectorError
from detector.text import fold


class PerImage(NamedTuple):
    """What is particular to one such format."""

    suffix: str
    claims: Callable[[Path], object]  # whether a file starts as this format's do
    image_name: Callable[[Path, Encoding], str]  # what a file says that its image is called
    labels: Callable[[Path, Encoding], Labels]


def read_per_image(kind: PerImage, folder: Folder, annotations: Sequence[Path]) -> Source:
    """Pair the annotations with their images, and split them by lists or else by folders."""
    source, root = Source(), folder.root
    folder = Folder(root, [p for p in folder.files if p.parent.name not in MASK_FOLDERS], folder.encoding)
    entries = _pair(kind, folder, annotations, source.notes)
    paired = {entry.path for entry in entries.values()}

    by_key = defaultdict(list)
    for path in entries:
        by_key[key(path)].append(path)
    lists = read_lists(folder.files, root, folder.encoding)
    for split, list_file, lines in lists:
        sets = (above.parent for above in list_file.parents if above.name.lower() == "imagesets")
        base = next(sets, root)
        for line in lines:
            # A line may go on with a second path, or with a class's 1 or -1.
            name = written_path(line)
            if key(name) not in by_key and not folder.named(name):
                name = written_path(line.split()[0])
            if found := best_matches(name, [p for p in by_key.get(key(name), []) if p.is_relative_to(base)]):
                source.add(split, [entries[path] for path in found])
                continue
            missing = base / "Annotations" / f"{written_path(line)}{kind.suffix}"
            images = best_matches(name, [p for p in folder.named(name) if p.is_relative_to(base)])
            message = f"{missing}: no such file, though {list_file.name} lists it"
            bare = len(images) == 1 and images[0] not in paired
            source.add(split, [Entry.wanting(images[0] if bare else missing, message)])
    for path, entry in entries.items():
        folder_split = split_of_folder(path.parent, root) or split_of_folder(entry.path.parent, root)
        source.add(None if lists else folder_split, [entry])
    return source


def _pair(kind: PerImage, folder: Folder, annotations: Sequence[Path], notes: list[str]) -> dict[Path, Entry]:
    """The entry of each annotation. Its file's name finds the image, as the one inside is so often wrong."""

    def find(names: Sequence[PurePath], near: Path) -> list[list[Path]]:
        return folder.find(names, near, split_of_folder(near, folder.root))

    groups = defaultdict(list)
    for path in annotations:
        groups[path.parent].append(path)
    matches = {p: images for near, ps in groups.items() for p, images in zip(ps, find(ps, near), strict=True)}
    taken = {images[0] for images in matches.values() if len(images) == 1}

    entries: dict[Path, Entry] = {}
    owners: dict[Path, Path] = {}
    # Where a copy of the annotations lies about, the standard folder counts.
    for path in sorted(matches, key=lambda path: not _is_standard(path)):
        images = matches[path]
        if not images and not _is_standard(path) and not kind.claims(path):
            notes.append(f"{path}: skipped, as it is no annotation")
            continue
        if len(images) != 1:
            with suppress(DetectorError):
                name = written_path(kind.image_name(path, folder.encoding))
                named = images or find([name], path.parent)[0]
                images = [p for p in named if fold(p.name) == fold(name.name) and p not in taken] or images
        if len(images) != 1:
            found = " and ".join(map(str, images)) or "none"
            entries[path] = Entry.broken(path, f"needs one image named {path.stem}, found {found}")
        elif (owner := owners.setdefault(images[0], path)) == path:
            entries[path] = Entry(images[0], partial(kind.labels, path, folder.encoding))
        elif _is_standard(owner) and not _is_standard(path):
            notes.append(f"{path}: skipped, as {owner} labels the same image")
        else:
            entries[owner] = Entry.broken(images[0], f"both {owner} and {path} label it; keep one")
    return entries


def _is_standard(path: Path) -> bool:
    return any(part.lower() == "annotations" for part in path.parent.parts[-2:])
