"""`rcnn inspect`. Only `--preview` imports torch, so that it starts at once."""

import json
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from detector.cli.notes import say
from detector.data import Dataset, Sample, open_splits
from detector.data.labels.samples import Reading, read_samples
from detector.data.splits import ALL, Splits
from detector.data.types import Source
from detector.errors import DetectorError
from detector.text import counted, printable, table


def run(args: Namespace) -> None:
    """Print what a data set holds over all its splits, and each problem."""
    source, splits = open_splits(args.data)
    reading = read_samples(splits.everything, "reading")
    summary = summarise(source, splits, reading)
    try:  # first, as a pipe into `head` ends the command once it prints
        if args.preview and reading.samples:
            _preview(splits, reading, args.preview)
    finally:
        print(json.dumps(summary, indent=2) if args.json else _as_text(summary))
    if errors := summary["errors"]:
        raise DetectorError(f"{counted(len(errors), 'error')} must be put right; the first is {errors[0]}")


def _preview(splits: Splits, reading: Reading, folder: Path) -> None:
    from detector.cli.preview import write_previews

    trained = {entry.path for entry in splits.entries(splits.training or ALL)}
    training = Dataset([sample for sample in reading.samples if sample.path in trained])
    written = write_previews(reading, training, folder)
    say(f"drew {len(written)} of the {counted(len(reading.samples), 'image')} in {folder}")


def summarise(source: Source, splits: Splits, reading: Reading) -> dict[str, Any]:
    """Counts over the images that can be read, each taken once however many splits it is in."""
    samples = {sample.path: sample for sample in reading.samples}
    by_split = {}
    for name, entries in sorted(splits.given.items()):
        members = [samples[entry.path] for entry in entries if entry.path in samples]
        by_split[name] = {"images": len(members), "boxes": _boxes(members)}
    overlaps = [note for name in ("val", "test") if name in by_split for note in splits.overlap_notes(name)]
    return {
        "format": source.format,
        "images": len(samples),
        "boxes": _boxes(reading.samples),
        "ignored_boxes": _boxes(reading.samples, ignored=True),
        "empty_boxes": len(reading.skipped),
        "clipped_boxes": reading.clipped,
        "background_images": sum(not sample.names for sample in reading.samples),
        "unannotated_images": len(source.unannotated),
        "splits": by_split,
        "notes": [*splits.notes, *overlaps, *reading.notes, *reading.skipped, *source.all_notes()],
        "errors": reading.errors,
    }


def _boxes(samples: Iterable[Sample], ignored: bool = False) -> dict[str, int]:
    pairs = (pair for sample in samples for pair in zip(sample.names, sample.ignored, strict=True))
    return dict(sorted(Counter(name for name, flag in pairs if flag == ignored).items()))


def _as_text(summary: dict[str, Any]) -> str:
    columns = [summary, *summary["splits"].values()]
    rows = [["", "all", *summary["splits"]], ["images", *(str(column["images"]) for column in columns)]]
    rows += [[f"  {name}", *(str(c["boxes"].get(name, 0)) for c in columns)] for name in summary["boxes"]]
    counts: list[list[Any]] = [
        ["images with no object", summary["background_images"]],
        ["images skipped for having no annotation", summary["unannotated_images"]],
        ["boxes ignored as difficult or crowds", sum(summary["ignored_boxes"].values())],
        ["boxes clipped to their image", summary["clipped_boxes"]],
        ["boxes skipped as empty", summary["empty_boxes"]],
    ]
    parts = [summary["format"], table(rows), table([[title, str(count)] for title, count in counts])]
    for kind in ("notes", "errors"):
        if summary[kind]:
            parts.append("\n  ".join([f"{kind}:", *map(printable, summary[kind])]))
    return "\n\n".join(parts)
