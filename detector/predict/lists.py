"""An image's results, and the two lists that are made of them."""

import csv
import io
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from detector.model.rcnn import Detections
from detector.text import printable


@dataclass
class Result:
    """One image, or one page of a file."""

    file: str  # as the user named it
    places: list[str]  # from `ResultsFolder.places`; empty if it is not known
    page: int | None = None  # from 1, if the file has several
    drawing: str = ""
    image_id: int | str | None = None
    classes: list[str] = field(default_factory=list)  # of its model
    records: list[dict[str, Any]] = field(default_factory=list)

    def record(self, found: Detections, category_ids: Sequence[int]) -> None:
        """Keep detections in COCO's result format, with the class name, the file and its drawing added."""
        rows = zip(found["boxes"].tolist(), found["labels"].tolist(), found["scores"].tolist(), strict=True)
        self.records = [
            {
                "image_id": self.image_id,
                "category_id": category_ids[label - 1],
                "bbox": [round(value, 2) for value in (x1, y1, x2 - x1, y2 - y1)],
                "score": round(score, 5),
                "category": self.classes[label - 1],
                "file": self.file,
                "drawing": self.drawing,
            }
            | ({"page": self.page} if self.page else {})
            for (x1, y1, x2, y2), label, score in rows
        ]


def detections_json(results: Sequence[Result]) -> bytes:
    """A list of all records, one to a line."""
    lines = ",".join(f"\n{json.dumps(record)}" for result in results for record in result.records)
    return f"[{lines}\n]\n".encode()


def counts_csv(results: Sequence[Result]) -> bytes:
    """A row for each image. A class that its model did not know is left blank."""
    classes = list(dict.fromkeys(name for result in results for name in result.classes))
    own = ["file", *(["page"] if any(result.page for result in results) else []), "total", "drawing"]
    titles = [f"{name} (class)" if name in own else name for name in classes]
    rows: list[Sequence[str | int | None]] = [[*own[:-2], *titles, *own[-2:]]]
    for result in results:
        counts = Counter(record["category"] for record in result.records)
        cells = [counts[name] if name in result.classes else None for name in classes]
        page = [result.page] if "page" in own else []
        rows.append([result.file, *page, *cells, len(result.records), result.drawing])
    text = io.StringIO()
    # Without the quotes, a semicolon would start a cell in some locales.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([_as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    return text.getvalue().encode("utf-8-sig")  # without the byte order mark, Excel takes a local code page


def _as_text(text: str) -> str:
    """Text that a spreadsheet shows and does not evaluate."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
