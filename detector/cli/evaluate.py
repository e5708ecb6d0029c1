"""`rcnn eval`."""

import json
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from detector.cli.notes import say, say_notes
from detector.cli.outputs import Output
from detector.data import Dataset, read_split
from detector.data.fingerprints import unseen
from detector.devices import pick_device
from detector.errors import DetectorError
from detector.evaluate import Detect, Evaluation, evaluate
from detector.evaluate.coco import NOT_INSTALLED, coco_installed
from detector.evaluate.results_file import read_results
from detector.model.file import load_model
from detector.model.rcnn import RCNN
from detector.text import counted


def run(args: Namespace) -> None:
    """Print the figures, and draw the pictures that are asked for."""
    pictures = _pictures(args)
    is_results = args.model.suffix.lower() == ".json"
    dataset, result, chose = (_score_results if is_results else _score_model)(args)
    figures = {"split": dataset.split, "held_out": dataset.held_out, "chose_weights": chose}
    print(json.dumps(figures | result.figures(), indent=2) if args.json else result.table())
    for drawing, output in pictures.items():
        from detector.evaluate import plots

        kind = output.path.suffix[1:].lower()
        output.write(plots.render(getattr(plots, drawing), result, dataset.split, kind, output.mark))
        say(f"wrote {output.path}")


def _score_model(args: Namespace) -> tuple[Dataset, Evaluation, bool]:
    model = load_model(args.model, pick_device(args.device))
    dataset = read_split(args.data, args.split, model.trained_on, args.encoding)
    _describe(dataset, model.config.classes, "the model was not trained on")
    if dataset.held_out is None:
        say(f"the model does not record its training images, so '{dataset.split}' may not be held out")
    if choosers := len(dataset.samples) - len(unseen(dataset.samples, model.chosen_on)):
        say(
            f"{counted(choosers, 'image')} of '{dataset.split}' chose the model's weights or thresholds, "
            "so its figures are a little optimistic"
        )
    if args.min_score is not None:
        model.config = replace(model.config, thresholds=(args.min_score,) * len(model.config.classes))
    return dataset, score(model, dataset, scale=args.scale), choosers > 0


def _score_results(args: Namespace) -> tuple[Dataset, Evaluation, bool]:
    if args.scale is not None:
        raise DetectorError(f"--scale is for a model, but {args.model} holds results")
    found, dataset, classes, least = read_results(args.model, args.data, args.split, args.encoding)
    _describe(dataset, classes, f"{args.model} has no detection of")
    least = least if args.min_score is None else [args.min_score] * len(classes)
    return dataset, score(found.__getitem__, dataset, classes=classes, min_scores=least), False


def _describe(dataset: Dataset, classes: Sequence[str], lacks: str) -> None:
    say_notes(dataset)
    say(f"scoring on '{dataset.split}', {counted(len(dataset.samples), 'image')}")
    if unknown := [name for name in dataset.classes if name not in classes]:
        say(f"{lacks} these classes, which score 0: {', '.join(unknown)}")


def score(model: RCNN | Detect, dataset: Dataset, **options: Any) -> Evaluation:
    """Every figure that the installed libraries can give, with a note if some are left out."""
    if not (coco := coco_installed()):
        say(f"only VOC AP is scored. {NOT_INSTALLED}")
    return evaluate(model, dataset, coco=coco, **options)


def _pictures(args: Namespace) -> dict[str, Output]:
    """Each file to draw, by its function in `plots`."""
    options = {
        "draw_curves": (args.plot, "--plot"),
        "draw_f1": (args.f1_plot, "--f1-plot"),
        "draw_confusion": (args.confusion_matrix, "--confusion-matrix"),
    }
    pictures = {name: Output(path, "eval", option) for name, (path, option) in options.items() if path}
    if len({output.path.resolve() for output in pictures.values()}) < len(pictures):
        raise DetectorError(
            f"{' and '.join(each.option for each in pictures.values())} each need their own file"
        )
    return pictures
