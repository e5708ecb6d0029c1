"""Choosing the images to hold out where the data names none."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from detector.data.images import read_image
from detector.data.labels.pairing import key
from detector.data.labels.samples import each_entry
from detector.data.splits.near_duplicates import Vector, edge_features, layout_features, near_duplicate_groups
from detector.data.types import Entry, Labels, grouped
from detector.errors import DetectorError

HELD_OUT_SHARE = 0.2
ONE_SCENE = 2 / 3  # a group with more of the images is a fixed camera's background, and says nothing


class AutomaticSplit(NamedTuple):
    """The places of the held-out entries."""

    held: set[int]
    duplicates: int  # how many images were kept with their near-duplicates
    leaks: bool  # whether near-duplicates had to go to both sides


def split_automatically(
    entries: Sequence[Entry], share: float = HELD_OUT_SHARE, at_least: int = 1
) -> AutomaticSplit:
    """Hold out about `share`, by name. Near-duplicates stay together, and most of each class in training."""
    edges, layouts, classes = zip(*each_entry(_describe, entries, "splitting"), strict=True)
    paths = [entry.path for entry in entries]
    groups = near_duplicate_groups(paths, np.stack(edges))
    largest = groups == np.bincount(groups).argmax()
    if largest.mean() > ONE_SCENE:  # there, only images whose objects have hardly moved are alike
        unmoved = near_duplicate_groups(paths, np.stack(edges), np.stack(layouts))
        groups[largest] = len(paths) + unmoved[largest]
    duplicates = int((np.bincount(groups)[groups] > 1).sum())
    if leaks := len(entries) > 1 and len(set(groups)) == 1:
        groups, duplicates = np.arange(len(paths)), 0
    held = _choose([key(path) for path in paths], groups, classes, share, at_least)
    return AutomaticSplit(held, duplicates, leaks and bool(held))


def _describe(entry: Entry) -> tuple[Vector, Vector, set[str]]:
    try:
        labels, image = entry.read(), read_image(entry.path)
    except DetectorError:  # reported when its split is read
        labels, image = Labels("", ()), Image.new("L", (1, 1))
    names = {label.name for label in labels.objects if not (label.difficult or label.crowd)}
    return edge_features(image), layout_features(labels, image.size), names


def _choose(
    names: Sequence[str], groups: NDArray[np.int64], classes: Sequence[set[str]], share: float, at_least: int
) -> set[int]:
    # Roboflow's augmented copies of an image share the name in front of `.rf.`.
    originals = [re.sub(r"\.rf\.[0-9a-f]+$", "", name) for name in names]
    first: dict[str, int] = {}
    for i, (name, original) in enumerate(zip(names, originals, strict=True)):
        if name != original:
            groups[groups == groups[i]] = groups[first.setdefault(original, i)]
    members = grouped((groups[i], i) for i in sorted(range(len(names)), key=originals.__getitem__))
    totals = Counter(name for present in classes for name in present)
    held: set[int] = set()
    taken: Counter[str] = Counter()
    total, most = len(names), 2.5 * share  # of all images, and of those of a class

    def hold(group: list[int], limit: float) -> None:
        counts = Counter(name for i in group for name in classes[i])
        if len(held) + len(group) <= limit and all(taken[n] + counts[n] <= most * totals[n] for n in counts):
            held.update(group)
            taken.update(counts)

    drawn = sorted((_draw(originals[group[0]]), group) for group in members.values())
    for draw, group in drawn:
        # A few long clips may all fall on one side.
        if draw <= share or (len(group) > 1 and len(held) < total * share / 2):
            hold(group, total * (2 * share if len(group) > 1 else most))
    for _, group in drawn:  # and so may a handful of images
        if len(held) < at_least and group[0] not in held:
            hold(group, total * most)
    return held


def _draw(name: str) -> float:
    """A number from 0 to 1 that depends on the name alone."""
    return int.from_bytes(hashlib.sha256(name.encode(errors="surrogatepass")).digest()[:6], "big") / 2**48
