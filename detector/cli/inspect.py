"""`rcnn inspect`. It imports torch only once the data is read, so that faults are reported at once."""

import json
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from detector.data import Dataset, Sample, open_splits
from detector.data.fingerprints import fingerprints, unseen
from detector.data.labels.samples import Reading, read_samples
from detector.data.splits import HELD_OUT, Splits
from detector.data.types import Source
from detector.errors import DetectorError
from detector.notes import say
from detector.text import counted, printable, table


def run(args: Namespace) -> None:
    """Print what a data set holds over all its splits, each problem, and how it would be trained on."""
    source, splits = open_splits(args.data, args.encoding)
    reading = read_samples(splits.everything, "reading")
    samples = {sample.path: sample for sample in reading.samples}
    members = {
        name: [samples[entry.path] for entry in entries if entry.path in samples]
        for name, entries in sorted(splits.given.items())
    }
    training = Dataset(members.get(splits.training or "", []))
    summary = _summary(source, splits, reading, members)
    try:  # first, as a pipe into `head` ends the command once it prints
        if training.has_objects and not reading.errors:
            summary["training"] = _recipe(training)
        if args.preview and samples:
            from detector.cli.preview import write_previews

            written = write_previews(reading, training, args.preview)
            say(f"drew {len(written)} of the {counted(len(samples), 'image')} in {args.preview}")
    finally:
        print(json.dumps(summary, indent=2) if args.json else _as_text(summary))
    if errors := summary["errors"]:
        raise DetectorError(f"{counted(len(errors), 'error')} must be put right; the first is {errors[0]}")


def _summary(
    source: Source, splits: Splits, reading: Reading, members: Mapping[str, Sequence[Sample]]
) -> dict[str, Any]:
    """Counts over the images that can be read, each taken once however many splits it is in."""
    scored = {name: members[name] for name in HELD_OUT if name in members}
    trained_on = fingerprints(members[splits.training]) if scored and splits.training else frozenset()
    copies = {name: len(samples) - len(unseen(samples, trained_on)) for name, samples in scored.items()}
    overlaps = [note for name, count in copies.items() for note in splits.overlap_notes(name, count)]
    return {
        "format": source.format,
        "images": len(reading.samples),
        "boxes": _boxes(reading.samples),
        "ignored_boxes": _boxes(reading.samples, ignored=True),
        "empty_boxes": len(reading.skipped),
        "clipped_boxes": reading.clipped,
        "background_images": sum(not sample.names for sample in reading.samples),
        "unannotated_images": len(source.unannotated),
        "splits": {name: {"images": len(part), "boxes": _boxes(part)} for name, part in members.items()},
        "training": None,
        "notes": [*splits.notes, *overlaps, *reading.notes, *reading.skipped, *source.all_notes()],
        "errors": list(dict.fromkeys(reading.errors)),
        "unlabelled_files": sorted(map(str, [*source.unannotated, *source.backgrounds])),
    }


def _recipe(training: Dataset) -> dict[str, Any]:
    """What `rcnn train` would choose by default."""
    from detector.training.recipe import make_recipe

    config, schedule = make_recipe(training, {})
    return {
        "trunk": config.trunk,
        "min_size": config.min_size,
        "scale": config.inputs.scale,
        "anchor_sizes": config.anchor_sizes,
        "steps": schedule.steps,
        "batch_size": schedule.batch_size,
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
    if recipe := summary["training"]:
        anchors = ", ".join(f"{size:g}" for size in recipe["anchor_sizes"])
        parts.append(
            f"`rcnn train` would scale a typical image by {recipe['scale']:.3g}, to a short side of "
            f"{recipe['min_size']}, with anchors of {anchors} pixels,\nand train {recipe['trunk']} for "
            f"{counted(recipe['steps'], 'step')} of {counted(recipe['batch_size'], 'image')}"
        )
    for kind in ("notes", "errors"):
        if summary[kind]:
            parts.append("\n  ".join([f"{kind}:", *map(printable, summary[kind])]))
    return "\n\n".join(parts)
