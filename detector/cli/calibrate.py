"""`rcnn calibrate`."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from detector.cli.outputs import model_output
from detector.data import read_split, read_training_data
from detector.data.fingerprints import unseen
from detector.devices import pick_device
from detector.errors import DetectorError
from detector.evaluate.validator import Validator
from detector.model.file import load_model, save_model
from detector.model.rcnn import RCNN
from detector.notes import say_notes
from detector.training.validation import affordable_part


def run(args: Namespace) -> None:
    """Write the model with thresholds that are fitted to the data, and print its figures there."""
    model = load_model(args.model, pick_device(args.device))
    out = model_output(args.out or args.model, args.overwrite)
    figures = calibrate(model, args.data, args.encoding, args.split)
    save_model(model, out)
    print(f"wrote {out}\n{figures}")


def calibrate(model: RCNN, root: Path, encoding: str, split: str | None = None) -> str:
    """Fit the thresholds on the images of `split` that are new to the model, and return its figures there.

    By default those are all outside `test`. If a named split has no new image, its others are taken.
    """
    if split:
        train, val = read_split(root, split, model.trained_on, encoding), None
    else:
        train, val = read_training_data(root, None, encoding)
    say_notes(train, val)
    labelled = [*train.samples, *(val.samples if val else ())]
    if model.trained_on:
        held_out = replace(train, samples=unseen(labelled, model.trained_on))
    else:  # with no record of the model's images, only val is likely to be held out
        held_out = val or replace(train, samples=[])
    if val and len(held_out.samples) <= len(val.samples):
        held_out = replace(held_out, split=val.split)
    if not held_out.has_objects and not split:
        raise DetectorError(
            f"{root}: the thresholds need labelled images that the model was not trained on, and there are "
            "none outside 'test'; label some more, or name a split to use with --split"
        )
    dataset = held_out if held_out.has_objects else train
    if not dataset.has_objects or set(dataset.classes).isdisjoint(model.config.classes):
        raise DetectorError(f"{root}: '{dataset.split}' has no object of the model's classes")
    dataset, validator = affordable_part(dataset, model.config), Validator()
    validator.calibrate(model, dataset, labelled)
    return validator.table(model, dataset)
