"""One data set out of several formats, as when the labelling tool or its setting was changed on the way."""

import filecmp
import re
from collections.abc import Sequence
from pathlib import Path

from detector.data.images import read_image, thumbnail
from detector.data.labels.pairing import UPLOAD, key, place
from detector.data.types import Entry, Source, grouped
from detector.errors import DetectorError
from detector.text import counted

RESAVED = 4  # the grey levels by which saving an image anew may move a pixel of its thumbnail


def fill_in(source: Source, other: Source, images: Sequence[Path]) -> bool:
    """Give `source` the labels that it lacks for `images` from `other`, and tell whether there were any."""
    known, inside = {place(entry.path): entry for entry in source.entries()}, set(map(place, images))
    labelled = [spot for spot, entry in known.items() if entry.labelled]
    namesakes = grouped((_original_name(spot), spot) for spot in labelled if spot.is_file())
    added: dict[Path, Entry] = {}
    for entry in other.entries():
        if not entry.labelled or (spot := place(entry.path)) not in inside or not spot.is_file():
            continue
        if spot in known:
            if not known[spot].labelled:
                added[spot] = entry._replace(path=known[spot].path)
        elif not any(_is_copy(spot, image) for image in namesakes[_original_name(spot)]):
            added[spot] = entry
    if not added:
        return False
    known |= added
    # An image keeps the split that `source` gives it, or else takes that of `other`.
    unsplit = known.keys() - {place(entry.path) for entry in source.found if entry.split}
    source.found = [e if e.labelled else known[place(e.path)]._replace(split=e.split) for e in source.found]
    source.found += [known[p]._replace(split=e.split) for e in other.found if (p := place(e.path)) in unsplit]
    note = f"read {other.format} labels for {counted(len(added), 'image')} with none in {source.format}"
    source.notes = [note, *source.notes, *other.notes]
    if not labelled:
        source.format = other.format
    return True


def _original_name(image: Path) -> str:
    """An image's name without what Label Studio and Roboflow add to it."""
    return re.sub(r"(_[a-z]{3,4})?\.rf\..*", "", UPLOAD.sub("", key(image)))


def _is_copy(a: Path, b: Path) -> bool:
    """Whether two namesakes show one picture. Another export of a set brings copies, often saved anew."""
    try:
        same_bytes = filecmp.cmp(a, b, shallow=False)
        return same_bytes or abs(thumbnail(read_image(a)) - thumbnail(read_image(b))).max() <= RESAVED
    except DetectorError:  # reported when its split is read
        return False
