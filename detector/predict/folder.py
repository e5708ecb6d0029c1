"""What `rcnn detect` remembers of a results folder, so that it adds to it and replaces only its own files."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from pathlib import Path

import msgspec

from detector.atomic import remove_partial_files, write_atomically
from detector.data.images import SUFFIXES, is_drawing
from detector.errors import DetectorError
from detector.migrations.results import mark_drawings, results_without_index
from detector.predict.ledger import Ledger
from detector.predict.lists import Result, counts_csv, detections_json
from detector.text import fold

JSON_NAME = "detections.json"
COUNTS_NAME = "counts.csv"
INDEX_NAME = ".rcnn-results"  # every `Result`; the JSON and the counts are made from it
LOCK_NAME = ".rcnn-lock"


class ResultsFolder:
    """A folder, with the results that earlier runs left in it by the name of their drawing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.ledger = Ledger(path)
        for name in (JSON_NAME, COUNTS_NAME):
            self.check_free(name)
        try:
            stored = []  # whoever deletes both lists starts afresh
            if (path / INDEX_NAME).exists() and any((path / n).exists() for n in (JSON_NAME, COUNTS_NAME)):
                stored = json.loads((path / INDEX_NAME).read_bytes())
            elif (path / JSON_NAME).exists():
                stored = results_without_index(path / JSON_NAME, self.places)
            self.results = {result.drawing: result for result in msgspec.convert(stored, list[Result])}
        except ValueError as error:
            raise DetectorError(f"{path / INDEX_NAME}: damaged ({error}); delete it and try again") from error

    def places(self, image: Path) -> list[str]:
        """Where an image is, and where from this folder. One of them lasts when either or both are moved."""
        whole, here = image.parent.resolve() / image.name, self.path.resolve()
        return [str(whole), os.path.relpath(whole, here)] if whole.anchor == here.anchor else [str(whole)]

    def check_free(self, name: str) -> None:
        """Raise if a file of this name is here and is not as we wrote it."""
        target = self.path / name
        if os.path.lexists(target) and not (is_drawing(target) or self.ledger.lists(target)):
            raise DetectorError(
                f"{target}: the results would overwrite this file; choose another --out folder"
            )

    def name_drawings(self, results: Sequence[Result]) -> list[Result]:
        """Give an image that the folder knows its earlier drawing and id, and each other a new name.

        Returns the earlier results that are not replaced. Raises if any other file is in the way.
        """
        kept = dict(self.results)
        # Release 0.1 left a path from wherever it was run, or only the drawing's name.
        known = {
            (place, old.page): old for old in kept.values() for place in old.places or [f"as {old.file}"]
        }
        for result in results:
            places = [*result.places, f"as {result.file}", f"as {Path(result.file).name}"]
            old = next(filter(None, (known.get((place, result.page)) for place in places)), None)
            if old and kept.pop(old.drawing, None):
                result.drawing, result.image_id = old.drawing, old.image_id
        new = [result for result in results if not result.drawing]
        wanted = [Path(f"{Path(r.file).stem}-page{r.page}.png" if r.page else r.file) for r in new]
        for result, name in zip(new, output_names(wanted, self.results), strict=True):
            result.drawing = name
        for result in results:
            self.check_free(result.drawing)
        return list(kept.values())

    def tidy(self) -> None:
        """Clear up after a run that was killed, and bring a folder of release 0.1.0 up to date."""
        remove_partial_files(self.path)
        if not (self.path / INDEX_NAME).exists():
            mark_drawings(self.path)

    def save(self) -> None:
        """Write the lists. Each step leaves a folder that the next run can go on from."""
        results = list(self.results.values())
        contents = {JSON_NAME: detections_json(results), COUNTS_NAME: counts_csv(results)}
        write_atomically(self.path / INDEX_NAME, json.dumps([vars(result) for result in results]).encode())
        self.ledger.add(contents.values())
        for name, content in contents.items():
            write_atomically(self.path / name, content)


def output_names(paths: Sequence[Path], used: Iterable[str] = ()) -> list[str]:
    """Each image's own name, numbered where it repeats. Case is ignored, as some file systems ignore it."""
    own = [Path(path.name if path.suffix.lower() in SUFFIXES else f"{path.name}.png") for path in paths]
    used, reserved = set(map(fold, used)), {fold(name.name) for name in own}
    names = []
    numbers: dict[str, Iterator[int]] = defaultdict(lambda: count(2))  # each name goes on from its last
    for path in own:
        name = path.name
        if fold(name) in used:
            numbered = (f"{path.stem}-{number}{path.suffix}" for number in numbers[fold(name)])
            name = next(name for name in numbered if fold(name) not in used and fold(name) not in reserved)
        used.add(fold(name))
        names.append(name)
    return names
