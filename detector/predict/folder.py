"""What `rcnn detect` remembers of a results folder, so that it adds to it and replaces only its own files."""

import json
import os
from pathlib import Path

import msgspec

from detector.atomic import write_atomically
from detector.data.images import is_drawing
from detector.errors import DetectorError
from detector.migrations.results import results_without_index
from detector.predict.ledger import Ledger
from detector.predict.lists import Result, counts_csv, detections_json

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

    def save(self) -> None:
        """Write the lists. Each step leaves a folder that the next run can go on from."""
        results = list(self.results.values())
        contents = {JSON_NAME: detections_json(results), COUNTS_NAME: counts_csv(results)}
        write_atomically(self.path / INDEX_NAME, json.dumps([vars(result) for result in results]).encode())
        self.ledger.add(contents.values())
        for name, content in contents.items():
            write_atomically(self.path / name, content)
