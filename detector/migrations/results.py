"""Results folders of release 0.1.0. They have no index, and only the ledger knows their drawings."""

import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from detector.atomic import write_atomically
from detector.data.images import DRAWING_MARK, SUFFIXES
from detector.predict.ledger import Ledger, digest


def unmarked_drawings(files: Iterable[Path]) -> list[Path]:
    """Those of `files` that release 0.1.0 drew."""
    images = [path for path in files if path.suffix.lower() in SUFFIXES]
    ledgers = {folder: Ledger(folder) for folder in {path.parent for path in images}}
    return [path for path in images if ledgers[path.parent].lists(path)]


def mark_drawings(folder: Path) -> None:
    """Give those drawings the mark that today's have."""
    for path in unmarked_drawings(folder.iterdir()):
        write_atomically(path, path.read_bytes() + DRAWING_MARK)


def results_without_index(listing: Path, places: Callable[[Path], list[str]]) -> list[dict[str, Any]]:
    """What the index would hold, recovered from `detections.json` and the drawings beside it."""
    records = json.loads(listing.read_bytes())
    blank = {"places": [], "classes": sorted({record["category"] for record in records})}
    results: dict[str, dict[str, Any]] = {}
    for record in records:
        file, name = record["file"], record["drawing"]
        if name not in results:
            known = {key: record.get(key) for key in ("file", "page", "drawing", "image_id")}
            where = places(Path(file)) if os.path.exists(file) else []
            results[name] = blank | known | {"places": where, "records": []}
        results[name]["records"].append(record)
    # An image with no detections left only its drawing. The ledger ends with the last run's drawings.
    drawings = {digest(path.read_bytes()): path.name for path in unmarked_drawings(listing.parent.iterdir())}
    for line in reversed(Ledger(listing.parent).digests[:-1]):
        if line not in drawings:
            break
        results.setdefault(drawings[line], blank | {"file": drawings[line], "drawing": drawings[line]})
    return list(results.values())
