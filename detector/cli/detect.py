"""`rcnn detect`."""

import signal
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from detector.data.images import SUFFIXES, is_drawing
from detector.data.images.walk import walk, with_suffix
from detector.data.labels.formats.coco import CocoFile
from detector.devices import pick_device
from detector.errors import DetectorError
from detector.migrations.results import unmarked_drawings
from detector.model.file import load_model
from detector.notes import say
from detector.predict.counting import with_min_score
from detector.predict.folder import COUNTS_NAME, JSON_NAME
from detector.predict.fusion import fused
from detector.predict.results import write_report
from detector.signals import on_stop_signals
from detector.text import counted, printable


def run(args: Namespace) -> None:
    """Draw the detections of each image, and add them to the folder's lists."""
    paths = _images(args.images)
    coco = CocoFile(args.coco, args.encoding) if args.coco else None
    model = load_model(args.model, pick_device(args.device))
    model.config, min_scores = with_min_score(model.config, args.min_score)
    with on_stop_signals(signal.default_int_handler):  # each then ends the run as Ctrl-C does, with its lists
        report = write_report(fused(model), paths, args.out, min_scores, args.scale, coco)
    if model.config.inputs.scale and args.scale is None and any(not 0.75 < s < 1.33 for s in report.scales):
        scales = Counter(f"{scale:.2g}" for scale in report.scales).most_common(5)
        used = ", ".join(f"{scale} for {counted(images, 'image')}" for scale, images in scales)
        say(f"the scale was {used}; --scale sets it")
    if done := len(report.scales):
        lists = f"; they list {counted(report.listed, 'image')}" if report.listed > done else ""
        print(
            printable(f"wrote {counted(done, 'drawing')}, {JSON_NAME} and {COUNTS_NAME} to {args.out}{lists}")
        )
    if report.failures:
        raise DetectorError("\n  ".join(["these images were left out:", *report.failures]))


def _images(given: Sequence[Path]) -> list[Path]:
    """The files, and the images under the folders, each once. Our own drawings are left out."""
    paths: dict[Path, Path] = {}
    for path in given:
        # Phones' HEIC files cannot be read, and are to be named as such rather than passed over.
        found = with_suffix(walk(path), *SUFFIXES, ".heic", ".heif") if path.is_dir() else [path]
        if not found:
            raise DetectorError(f"{path}: this folder has no images ({', '.join(sorted(SUFFIXES))})")
        for image in found:
            paths.setdefault(image.parent.resolve() / image.name, image)
    drawings = {*filter(is_drawing, given), *unmarked_drawings(paths.values())}
    if drawings:
        say(f"skipped {counted(len(drawings), 'drawing')} of an earlier run")
    if not (images := [path for path in paths.values() if path not in drawings]):
        raise DetectorError("there is no image to detect in: give the originals, not their drawings")
    return images
