"""Labelled images from the files of labelling tools. Nothing here imports torch."""

from collections.abc import Sequence, Set
from dataclasses import replace
from pathlib import Path

from detector.data.fingerprints import file_fingerprint, unseen
from detector.data.labels.formats import open_source
from detector.data.labels.reading import Encoding
from detector.data.labels.samples import read_samples
from detector.data.splits import Splits
from detector.data.types import Dataset, Entry, Sample, Source
from detector.errors import DetectorError
from detector.text import counted

__all__ = ["Dataset", "Sample", "open_splits", "read_split", "read_training_data"]

MAX_REPORTED = 20


def read_split(
    root: str | Path,
    split: str | None = None,
    trained_on: Set[str] = frozenset(),
    encoding: Encoding = "utf-8",
) -> Dataset:
    """Read one split, by default the best held-out one. A broken file raises `DetectorError`.

    `trained_on` is a model's attribute of that name. Without it, no split is known to be held out.
    `encoding` is that of the label files with no byte-order mark or XML declaration.
    """
    source, splits = open_splits(root, encoding)

    def known(path: Path) -> bool:
        return path.is_file() and file_fingerprint(path) in trained_on

    name = splits.best_held_out(known if trained_on else None) if split is None else splits.resolve(split)
    dataset = _read(splits.entries(name), name, source.all_notes())
    new = unseen(dataset.samples, trained_on) if trained_on else splits.unseen(name, splits.training)
    overlap = splits.overlap_notes(name, len(dataset.samples) - len(new))
    held_out = False if overlap else True if trained_on else None
    return replace(dataset, notes=[*splits.notes, *overlap, *dataset.notes], held_out=held_out)


def read_training_data(
    root: str | Path, split: str | None = None, encoding: Encoding = "utf-8"
) -> tuple[Dataset, Dataset | None]:
    """The split to train on, and the images of the `val` split that it lacks, if there are any."""
    source, splits = open_splits(root, encoding)
    name = splits.training if split is None else splits.resolve(split)
    if name is None:
        given = sorted(splits.given)
        fault = f"{root}: has only {' and '.join(given)} and no train split"
        raise DetectorError(f"{fault}; to train, pass --split {given[-1]}")
    val = "holdout" if "holdout" in splits.given else "val"
    held_out = splits.unseen(val, name) if val in splits.given else []
    notes = [*splits.notes, *splits.alike.values()]
    if val in splits.given and (seen := len(splits.given[val]) - len(held_out)):
        notes.append(f"'{val}' shares {counted(seen, 'image')} with '{name}'; those are not used to validate")
    datasets, errors = [], []
    for part in ((splits.entries(name), name, source.all_notes()), (held_out, val, [])):
        try:
            datasets.append(_read(*part))
        except DetectorError as error:
            errors.append(str(error))
    if errors:
        raise DetectorError("\n".join(errors))
    return replace(datasets[0], notes=[*notes, *datasets[0].notes]), datasets[1] if held_out else None


def open_splits(root: str | Path, encoding: Encoding = "utf-8") -> tuple[Source, Splits]:
    """Find a data set's files and its splits, without opening any image."""
    source = open_source(Path(root), encoding)
    # Whoever names a val file means all of it.
    return source, Splits(source, divide_val=Path(root).is_dir())


def _read(entries: Sequence[Entry], name: str, notes: Sequence[str]) -> Dataset:
    reading = read_samples(entries, f"reading {name}")
    if errors := list(dict.fromkeys(reading.errors)):  # a broken class list fails each of its images
        share = f"{len(reading.errors)} of the {counted(len(entries), 'image')}"
        more = f"and {len(errors) - MAX_REPORTED} more, which `rcnn inspect` lists"
        shown = [*errors[:MAX_REPORTED], more] if errors[MAX_REPORTED:] else errors
        raise DetectorError("\n  ".join([f"cannot read {share} of split '{name}':", *shown]))
    counts = [f"skipped {counted(len(reading.skipped), 'empty box')} in '{name}'"] if reading.skipped else []
    notes = [*counts, *reading.notes, *notes, *reading.skipped]
    dataset, ids = Dataset(reading.samples, notes, name), _category_ids(entries)
    # Labels in another format may bring classes that have no id.
    return replace(dataset, category_ids=ids) if ids.keys() >= set(dataset.classes) else dataset


def _category_ids(entries: Sequence[Entry]) -> dict[str, int]:
    """The ids of the split's COCO files, unless those files disagree."""
    mappings = {id(entry.category_ids): entry.category_ids for entry in entries}
    pairs = {pair for mapping in mappings.values() if mapping for pair in mapping.items()}
    ids = dict(sorted(pairs))
    return ids if len(pairs) == len(ids) == len(set(ids.values())) else {}
