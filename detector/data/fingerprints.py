"""How a model knows the images that it was trained on, wherever they are now."""

import hashlib
import json
from collections.abc import Iterable, Set
from pathlib import Path

from detector.data.labels.pairing import key
from detector.data.types import Sample


def fingerprints(samples: Iterable[Sample]) -> frozenset[str]:
    """Short digests of each image's file, and of its name, size and boxes, which outlast saving it anew."""
    marks = set()
    for sample in samples:
        marks.add(file_fingerprint(sample.path))
        if len(sample.boxes):
            boxes = sorted(sample.boxes.round().astype(int).tolist())
            marks.add(_digest(json.dumps([key(sample.path), sample.size, boxes]).encode()))
    return frozenset(marks)


def file_fingerprint(path: Path) -> str:
    """A short digest of a file's bytes."""
    return _digest(path.read_bytes())


def unseen(samples: Iterable[Sample], trained_on: Set[str]) -> list[Sample]:
    """The samples that have none of these fingerprints."""
    return [sample for sample in samples if trained_on.isdisjoint(fingerprints([sample]))]


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
