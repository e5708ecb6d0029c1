"""Formats in which one file lists many images: a file for each split, or one for all."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from detector.data.labels.pairing import Folder
from detector.data.labels.split_names import splits_of_files
from detector.data.types import Entry, Fault, grouped
from detector.errors import DetectorError

Parser = Callable[[Path, Folder], Iterable[Entry]]  # gives one file's entries, with their paths as written


def read_listings(parse: Parser, folder: Folder, paths: Sequence[Path]) -> Iterable[Entry]:
    """Find each file's images. A split is given in the file, by its name or folder, or by the image's."""
    entries: dict[tuple[str | None, Path], Entry] = {}
    for path, split in splits_of_files(paths, folder.root).items():
        try:
            found = list(_locate(parse(path, folder), folder, path, split))
        except DetectorError as error:
            found = [Entry.broken(path, error, split)]
        for entry in found:
            first = entries.setdefault((entry.split, entry.path), entry)
            if first is not entry and (conflict := _conflict(first, entry)):
                entries[entry.split, entry.path] = Entry.broken(entry.path, conflict, entry.split)
    return entries.values()


def _locate(listed: Iterable[Entry], folder: Folder, path: Path, default: str | None) -> Iterator[Entry]:
    for split, entries in grouped((entry.split or default, entry) for entry in listed).items():
        found = folder.find([entry.path for entry in entries], path.parent, split)
        for entry, images in zip(entries, found, strict=True):
            # COCO has a file for each split, so there an image's folder says nothing.
            by_folder = folder.splits[images[0].parent] if images and entry.category_ids is None else None
            if len(images) == 1:
                yield entry._replace(path=images[0], split=split or by_folder)
            else:
                reason = f"could be {' or '.join(map(str, images))}" if images else "no such image"
                missing = path.parent / entry.path
                yield Entry.broken(missing, f"{reason}, listed in {path.name}", split or by_folder)


def _conflict(first: Entry, second: Entry) -> Fault | None:
    """What is wrong, if anything, with an image that a split lists in two places."""
    try:
        a, b = first.read(), second.read()
    except DetectorError as error:
        return error
    if {label[:4] for label in a.objects} == {label[:4] for label in b.objects}:
        return None
    return f"has different boxes in ({a.origin}) and ({b.origin}); keep one, or give its file as DATA"
