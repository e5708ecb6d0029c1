"""Labelled images, read from a folder."""

from dataclasses import replace
from pathlib import Path

from detector.data.types import Dataset, Sample
from detector.data.voc import ALL, list_splits, read_list, read_voc

__all__ = ["Dataset", "Sample", "read_split", "read_training_data"]


def read_split(root: Path, split: str) -> Dataset:
    """Read one split, and check each of its files."""
    return replace(read_voc(root, split), split=split)


def read_training_data(root: Path, split: str | None = None) -> tuple[Dataset, Dataset | None]:
    """The split to train on, and the `val` split if it is held out."""
    splits = list_splits(root)
    split = split or next((n for n in ("train", "trainval") if n in splits), "train" if splits else ALL)
    held_out = split == "train" and "val" in splits and bool(read_list(root, "val"))
    return read_split(root, split), read_split(root, "val") if held_out else None
