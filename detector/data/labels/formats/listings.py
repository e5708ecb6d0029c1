"""Formats in which one file lists many images: a file for each split, or one for all."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from detector.data.labels.pairing import Folder
from detector.data.labels.split_names import split_mentioned, split_of_folder
from detector.data.types import Entry, Labels, Source
from detector.errors import DetectorError


class Listed(NamedTuple):
    """An image as a file names it."""

    name: PurePosixPath
    read: Callable[[], Labels]
    split: str | None = None  # if the file gives it


class Listing(NamedTuple):
    """The content of one file."""

    images: Sequence[Listed]
    notes: Sequence[str] = ()
    category_ids: Mapping[str, int] | None = None  # COCO's


def read_listings(parse: Callable[[Path, Folder], Listing], folder: Folder, paths: Sequence[Path]) -> Source:
    """Find each file's images. A split is given in the file, by its name or folder, or by the image's."""
    source = Source()
    splits: dict[str | None, dict[Path, Entry]] = defaultdict(dict)
    for path, own_split in split_names(paths, folder.root).items():
        try:
            listing = parse(path, folder)
        except DetectorError as error:
            splits[own_split][path] = Entry.broken(path, error)
            continue
        source.notes += listing.notes
        groups = defaultdict(list)
        for image in listing.images:
            groups[image.split or own_split].append(image)
        for split, images in groups.items():
            found = folder.find([image.name for image in images], path.parent, split)
            for image, matches in zip(images, found, strict=True):
                if len(matches) == 1:
                    entry = Entry(matches[0], image.read, listing.category_ids)
                else:
                    reason = f"could be {' or '.join(map(str, matches))}" if matches else "no such image"
                    entry = Entry.broken(path.parent / image.name, f"{reason}, listed in {path.name}")
                # COCO has a file for each split, so there an image's folder says nothing.
                by_folder = folder.split_of(matches[0]) if matches and listing.category_ids is None else None
                entries = splits[split or by_folder]
                entries[entry.path] = _agreed(entries[entry.path], entry) if entry.path in entries else entry
    for split, entries in splits.items():
        source.add(split, list(entries.values()))
    return source


def split_names(paths: Sequence[Path], root: Path) -> dict[Path, str | None]:
    """A file's folder gives its split, unless the files in that folder are named for several."""
    mentioned = defaultdict(set)
    for path in paths:
        if split := split_mentioned(path.stem):
            mentioned[path.parent].add(split)
    names = {}
    for path in paths:
        by_folder, by_name = split_of_folder(path.parent, root), split_mentioned(path.stem)
        names[path] = by_name or by_folder if len(mentioned[path.parent]) > 1 else by_folder or by_name
    return names


def _agreed(first: Entry, second: Entry) -> Entry:
    """One entry for an image that a split lists in two places."""
    try:
        a, b = first.read(), second.read()
    except DetectorError as error:
        return Entry.broken(first.path, error)
    if {label[:4] for label in a.objects} == {label[:4] for label in b.objects}:
        return first
    reason = f"has different boxes in ({a.origin}) and ({b.origin}); keep one, or give its file as DATA"
    return Entry.broken(first.path, reason)
