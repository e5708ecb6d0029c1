"""One data set out of several formats, as when the labelling tool or its setting was changed on the way."""

from collections.abc import Set
from pathlib import Path

from detector.data.labels.pairing import key, place
from detector.data.types import Entry, Source
from detector.text import counted


def fill_in(source: Source, other: Source, images: Set[Path], origin: Path) -> None:
    """Give `source` the labels that it lacks for `images`, from `other`, which was found at `origin`."""
    known = {place(entry.path): entry for entry in source.entries()}
    labelled = [entry for entry in known.values() if entry.labelled]
    # Another export of the same set brings copies of its images.
    copies = {_likeness(entry.path) for entry in labelled if entry.path.is_file()}
    added: dict[Path, Entry] = {}
    for entry in other.entries():
        if not entry.labelled or (spot := place(entry.path)) not in images or not spot.is_file():
            continue
        if spot in known:
            if not known[spot].labelled:
                added[spot] = Entry(known[spot].path, entry.read, entry.category_ids)
        elif _likeness(spot) not in copies:
            added[spot] = entry
    if not added:
        source.notes.insert(0, f"read the {source.format} annotations, and not those in {origin}")
        return
    known |= added
    placed = {place(entry.path) for entries in source.splits.values() for entry in entries}
    for entries in (*source.splits.values(), source.unsplit):
        entries[:] = [known[place(entry.path)] if not entry.labelled else entry for entry in entries]
    for split, entries in other.splits.items():
        spots = (place(entry.path) for entry in entries)
        source.add(split, [known[spot] for spot in spots if spot in known and spot not in placed])
    source.add(None, list(added.values()))
    source.unannotated = [path for path in source.unannotated if place(path) not in added]
    source.backgrounds = [path for path in source.backgrounds if place(path) not in added]
    note = f"read {other.format} labels for {counted(len(added), 'image')} with none in {source.format}"
    source.notes = [note, *source.notes, *other.notes]
    if not labelled:
        source.format = other.format


def _likeness(image: Path) -> tuple[str, int]:
    return key(image).partition(".rf.")[0], image.stat().st_size
