"""Resuming runs of older releases as they began. Such runs hold out no images and fit no thresholds."""

import codecs
from collections.abc import Sequence, Set
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from detector.data import open_splits
from detector.data.fingerprints import file_fingerprint, fingerprints
from detector.data.labels.reading import Encoding
from detector.data.labels.samples import read_samples
from detector.data.types import Dataset, Sample
from detector.errors import DetectorError
from detector.model.rcnn import RCNN
from detector.text import counted
from detector.training.batches import Batches
from detector.training.validation import Plan, affordable_part, even_steps, round_cost, scoring_budget


def run_version(settings: dict[str, Any]) -> int:
    """The format version in which a run began. Resuming it writes the newest, but keeps its settings."""
    return 3 if "held_out" in settings else 2 if "val_digest" in settings else 1


def plan_as_begun(held_out: Dataset, batches: Batches, processes: int) -> Plan:
    """Version 2 chose the weights in four or more rounds, on as few images as that left time for."""
    if not batches.config.scoring:
        return Plan()
    budget = scoring_budget(batches)
    scored = affordable_part(held_out, batches.model, processes, float(np.clip(budget / 4, 1e6, 25e6)))
    rounds = int(np.clip(budget // round_cost(scored, batches.model, processes), 2, 10))
    return Plan(scored, even_steps(batches, rounds), chooses=True)


def decode_as_begun(content: bytes) -> str:
    """A run that records no encoding read each label file as it declared, as UTF-8, or as Windows-1252."""
    from bs4.dammit import EncodingDetector, UnicodeDammit

    encodings = [EncodingDetector.find_declared_encoding(content) or "utf-8", "utf-8", "cp1252"]
    is_empty = content in (b"", codecs.BOM_UTF8)  # the library would replace characters, and log it
    return "" if is_empty else UnicodeDammit(content, user_encodings=encodings).unicode_markup or ""


def read_as_begun(
    root: Path, split: str | None, trained_on: Set[str], classes: Sequence[str], encoding: Encoding = "utf-8"
) -> tuple[Dataset, Dataset | None]:
    """The images with the fingerprints `trained_on`, with their boxes as read today, and those held out.

    Version 1 made other splits, and took boxes as they were written.
    """
    _, splits = open_splits(root, encoding)
    name = splits.resolve(split or splits.training or "all")
    val = "holdout" if "holdout" in splits.given else "val"
    made = name == "train" and splits.divided
    pool = made or splits.entries(name)
    reading = read_samples(
        [e for e in pool if e.path.is_file() and file_fingerprint(e.path) in trained_on], "reading"
    )
    marks = {sample.path: fingerprints([sample]) for sample in reading.samples}
    changed = {path for path in reading.corrected if not marks[path] <= trained_on}
    samples = [
        sample for sample in reading.samples if marks[sample.path] <= trained_on or sample.path in changed
    ]
    # Each corrected image leaves one fingerprint unexplained: that of its boxes as they were read then.
    if reading.errors or not samples or len(trained_on - fingerprints(samples)) > len(changed):
        fault = f"cannot resume: the training images or boxes in {root} have changed"
        raise DetectorError("\n  ".join([fault, *reading.errors[:10]]))
    notes = [f"the run goes on with corrected boxes in {counted(len(changed), 'image')}"] if changed else []
    if new := sorted({name for sample in samples for name in sample.names} - set(classes)):
        notes.append(f"the run was started without the classes {', '.join(new)}, so their boxes are ignored")
    others = [entry for entry in made or splits.given.get(val, []) if entry.path not in marks]
    held_out = read_samples(others, f"reading {val}").samples
    dataset = Dataset([_within(sample, classes) for sample in samples], notes + reading.notes, name)
    return dataset, Dataset(held_out, split=val) if held_out else None


def may_be_read_anew(settings: dict[str, Any], model: RCNN, dataset: Dataset) -> bool:
    """Whether a run's data may differ only because version 2 misread some label files.

    Its digest cannot tell that from an edit, so it is enough that there is no new training image or class.
    """
    return (
        run_version(settings) == 2
        and set(dataset.classes) <= set(model.config.classes)
        and all(file_fingerprint(sample.path) in model.trained_on for sample in dataset.samples)
    )


def _within(sample: Sample, classes: Sequence[str]) -> Sample:
    unknown = np.array([name not in classes for name in sample.names], bool)
    names = tuple(name if name in classes else classes[0] for name in sample.names)
    return replace(sample, names=names, ignored=sample.ignored | unknown)
