"""Formats with one file for each image, in `Annotations/`, beside the image or in a folder near it."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from detector.data.labels.formats.recognition import format_of
from detector.data.labels.pairing import Folder, best_matches, key
from detector.data.labels.reading import Encoding, written_path
from detector.data.labels.split_names import read_lists, split_of_folder
from detector.data.types import Entry, Fault, Labels, grouped
from detector.errors import DetectorError
from detector.text import fold

Parser = Callable[[Path, Encoding], Labels]


def read_per_image(parse: Parser, folder: Folder, annotations: Sequence[Path]) -> Iterator[Entry]:
    """Pair the annotations with their images, and split them by lists or else by folders."""
    root, entries = folder.root, _pair(parse, folder, annotations)
    paired = {entry.path for entry in entries.values()}
    by_key = grouped((key(path), path) for path in entries)
    lists = read_lists(folder.files, root, folder.encoding)
    for split, list_file, lines in lists:
        base = next((above.parent for above in list_file.parents if above.name.lower() == "imagesets"), root)
        for line in lines:
            name = written_path(line)
            if not by_key[key(name)] and not folder.named(name):
                name = written_path(line.split()[0])  # a second path, or a class's 1 or -1, may follow
            if found := best_matches(name, [p for p in by_key[key(name)] if p.is_relative_to(base)]):
                yield from (entries[path]._replace(split=split) for path in found)
                continue
            missing = base / "Annotations" / f"{written_path(line)}{annotations[0].suffix}"
            images = best_matches(name, [p for p in folder.named(name) if p.is_relative_to(base)])
            image = images[0] if len(images) == 1 and images[0] not in paired else missing
            fault = DetectorError(f"{missing}: no such file, though {list_file.name} lists it")
            yield Entry.broken(image, fault, split, labelled=False)
    for path, entry in entries.items():
        by_folder = split_of_folder(path.parent, root) or split_of_folder(entry.path.parent, root)
        yield entry._replace(split=None if lists else by_folder)


def _pair(parse: Parser, folder: Folder, annotations: Sequence[Path]) -> dict[Path, Entry]:
    """The entry of each annotation. Its file's name finds the image, as the one inside is so often wrong."""
    matches: dict[Path, list[Path]] = {}
    for near, paths in grouped((path.parent, path) for path in annotations).items():
        matches.update(zip(paths, folder.find(paths, near, split_of_folder(near, folder.root)), strict=True))
    taken = {images[0] for images in matches.values() if len(images) == 1}
    entries: dict[Path, Entry] = {}
    owners: dict[Path, Path] = {}
    # Where a copy of the annotations lies about, the standard folder counts.
    for path in sorted(matches, key=lambda path: not _is_standard(path)):
        images, read = matches[path], partial(parse, path, folder.encoding)
        if not images and not _is_standard(path) and not format_of(path):
            folder.notes.append(f"{path}: skipped, as it is no annotation")
            continue
        fault: Fault = ""
        try:
            if len(images) != 1:
                name, split = written_path(read().image_name), split_of_folder(path.parent, folder.root)
                named = images or folder.find([name], path.parent, split)[0]
                images = [p for p in named if fold(p.name) == fold(name.name) and p not in taken] or images
        except DetectorError as error:
            fault = error
        if len(images) != 1:
            found = " and ".join(map(str, images)) or "none"
            entries[path] = Entry.broken(path, fault or f"needs one image named {path.stem}, found {found}")
        elif (owner := owners.setdefault(images[0], path)) == path:
            entries[path] = Entry(images[0], read)
        elif _is_standard(owner) and not _is_standard(path):
            folder.notes.append(f"{path}: skipped, as {owner} labels the same image")
        else:
            entries[owner] = Entry.broken(images[0], f"both {owner} and {path} label it; keep one")
    return entries


def _is_standard(path: Path) -> bool:
    return any(part.lower() == "annotations" for part in path.parent.parts[-2:])
