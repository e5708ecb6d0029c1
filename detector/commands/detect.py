"""`rcnn detect`."""

from argparse import Namespace
from dataclasses import replace

from detector.devices import pick_device
from detector.errors import DetectorError
from detector.model_file import load_model
from detector.report import JSON_NAME, write_report


def run(args: Namespace) -> None:
    """Draw the detections of each image, and list them all as JSON."""
    model = load_model(args.model, pick_device(args.device))
    model.config = replace(model.config, score_threshold=min(model.config.score_threshold, args.min_score))
    failures = write_report(model, args.images, args.out, args.min_score)
    if len(failures) < len(set(args.images)):
        print(f"wrote the drawings and {JSON_NAME} to {args.out}")
    if failures:
        raise DetectorError("\n  ".join(["these images were left out:", *failures]))
