"""`rcnn eval`."""

import json
from argparse import Namespace
from collections.abc import Sequence

from detector.cli.outputs import Output
from detector.data import Dataset, read_split
from detector.data.fingerprints import unseen
from detector.devices import pick_device
from detector.errors import DetectorError
from detector.evaluate import Evaluation, evaluate
from detector.evaluate.coco import coco_installed
from detector.evaluate.results_file import read_results
from detector.model.file import load_model
from detector.notes import say, say_notes
from detector.predict.counting import with_min_score
from detector.text import counted


def run(args: Namespace) -> None:
    """Print the figures, and draw the pictures that are asked for."""
    paths = {"--plot": args.plot, "--f1-plot": args.f1_plot, "--confusion-matrix": args.confusion_matrix}
    pictures = [Output(path, "eval", option) for option, path in paths.items() if path]
    if len({output.path.resolve() for output in pictures}) < len(pictures):
        raise DetectorError(f"{' and '.join(each.option for each in pictures)} each need their own file")
    is_results = args.model.suffix.lower() == ".json"
    dataset, result, chose = (_score_results if is_results else _score_model)(args)
    figures = {"split": dataset.split, "held_out": dataset.held_out, "chose_weights": chose}
    print(json.dumps(figures | result.figures(), indent=2) if args.json else result.table())
    for output in pictures:
        from detector.evaluate.plots import PICTURES, render

        kind = output.path.suffix[1:].lower()
        output.write(render(PICTURES[output.option], result, dataset.split, kind, output.mark))
        say(f"wrote {output.path}")


def _score_model(args: Namespace) -> tuple[Dataset, Evaluation, bool]:
    model = load_model(args.model, pick_device(args.device))
    dataset = read_split(args.data, args.split, model.trained_on, args.encoding)
    _describe(dataset, model.config.classes, "the model was not trained on")
    if dataset.held_out is None:
        say(f"the model does not record its training images, so '{dataset.split}' may not be held out")
    if tuned_on := len(dataset.samples) - len(unseen(dataset.samples, model.chosen_on)):
        say(
            f"{counted(tuned_on, 'image')} of '{dataset.split}' chose the model's weights or thresholds, "
            "so its figures are a little optimistic"
        )
    model.config, min_scores = with_min_score(model.config, args.min_score)
    result = evaluate(model, dataset, coco=coco_installed(tell=True), scale=args.scale, min_scores=min_scores)
    return dataset, result, tuned_on > 0


def _score_results(args: Namespace) -> tuple[Dataset, Evaluation, bool]:
    if args.scale is not None:
        raise DetectorError(f"--scale is for a model, but {args.model} holds results")
    found, dataset, classes, least = read_results(args.model, args.data, args.split, args.encoding)
    _describe(dataset, classes, f"{args.model} has no detection of")
    min_scores = [least if args.min_score is None else args.min_score] * len(classes)
    result = evaluate(
        found.__getitem__, dataset, classes, coco=coco_installed(tell=True), min_scores=min_scores
    )
    return dataset, result, False


def _describe(dataset: Dataset, classes: Sequence[str], lacks: str) -> None:
    say_notes(dataset)
    say(f"scoring on '{dataset.split}', {counted(len(dataset.samples), 'image')}")
    if unknown := [name for name in dataset.classes if name not in classes]:
        say(f"{lacks} these classes, which score 0: {', '.join(unknown)}")
