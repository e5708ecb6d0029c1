"""Finding near-duplicates, such as the frames of a video or a burst of photographs."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from detector.data.images import THUMBNAIL_SIDE as SIDE
from detector.data.images import thumbnail
from detector.data.types import Labels

ALIKE = 0.95  # the correlation from which any two images belong together
ALIKE_IN_SEQUENCE = 0.75  # and two whose names follow each other, as the camera may have moved
ROWS = 256  # compared with all the others at once

Vector = NDArray[np.float32]


def edge_features(image: Image.Image) -> Vector:
    """The edges in a thumbnail. They ignore noise and exposure, and lighting that images share."""
    grey = thumbnail(image)
    return _unit(np.concatenate([np.diff(grey, axis=axis).ravel() for axis in (0, 1)]))


def layout_features(labels: Labels, size: tuple[int, int]) -> Vector:
    """Where an image's objects are, as a blur around each."""
    boxes = np.array([label.box for label in labels.objects]).reshape(-1, 2, 2)
    boxes = (boxes if labels.relative else boxes / size).clip(0, 1)
    spread = np.maximum(abs(boxes[:, 1] - boxes[:, 0]) / 2, 1 / SIDE)[..., None]
    blurs = np.exp(-(((np.linspace(0, 1, SIDE) - boxes.mean(1)[..., None]) / spread) ** 2) / 2)
    density = (blurs[:, 1].T @ blurs[:, 0]).ravel()
    return _unit(np.append(density - density.mean(), not len(boxes)))


def near_duplicate_groups(paths: Sequence[Path], *features: Vector) -> NDArray[np.int64]:
    """A group number for each image. Two are linked if they are alike in all `features`, each `[N, D]`."""
    groups = np.arange(len(paths))

    def link(members: NDArray[np.int64]) -> None:
        if (found := groups[members]).min() < found.max():
            groups[np.isin(groups, found)] = found.min()

    for start in range(0, len(paths), ROWS):
        alike = np.all([one[start : start + ROWS] @ one[start:].T > ALIKE for one in features], axis=0)
        for row in alike[alike.sum(1) > 1]:
            link(start + np.flatnonzero(row))
    order = np.array(sorted(range(len(paths)), key=lambda i: _counting_order(paths[i])))
    steps = [(one[order[1:]] * one[order[:-1]]).sum(1) > ALIKE_IN_SEQUENCE for one in features]
    for i in np.flatnonzero(np.all(steps, axis=0)):
        link(order[i : i + 2])
    return groups


def _counting_order(path: Path) -> str:
    """Puts frame9 before frame10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path))


def _unit(values: NDArray[np.floating]) -> Vector:
    return (values / max(float(np.linalg.norm(values)), 1e-6)).astype(np.float32)
