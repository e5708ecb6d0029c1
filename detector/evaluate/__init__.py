"""A model's accuracy on a data set."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, astuple, dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
from torch import Tensor
from tqdm import tqdm

from detector.data import Dataset
from detector.errors import DetectorError
from detector.evaluate.coco import FIGURES, MAX_DETECTIONS, NOT_INSTALLED, CocoTally, coco_installed
from detector.evaluate.confusion import Confusion, Mistakes
from detector.evaluate.thresholds import Counts, Point, Sweep
from detector.evaluate.voc import Curve, Tally, add_image
from detector.model.config import MIN_SHOWN_SCORE
from detector.model.rcnn import RCNN
from detector.predict.counting import reported
from detector.predict.inference import Scale, detect
from detector.proposals import search_ahead
from detector.text import table

Detect = Callable[[Path], Mapping[str, Tensor]]
ByName = dict[str, float | None]
STEPS = [step / 20 for step in range(1, 20)]  # the thresholds that are always reported


@dataclass(frozen=True)
class Evaluation:
    """Figures from 0 to 1. A class with no object in the data has None, and is left out of the means."""

    images: int
    map50: float  # VOC, all-point
    map50_11point: float
    coco: ByName  # ap, ap50, ap75, ap_small, ap_medium and ap_large
    ap50: ByName
    ap50_11point: ByName
    coco_ap: ByName
    coco_max_detections: int | None  # for a class in an image; None if there was no limit
    thresholds: dict[str, float]  # from which each of the model's classes is reported
    counts: Counts  # of what is reported there
    counts_by_class: dict[str, Counts]
    best: Point  # the threshold with the highest F1 over all objects
    best_by_class: dict[str, Point | None]
    by_score: list[Point]
    confusion: Confusion = field(repr=False)  # at the best threshold
    curves: dict[str, Curve] = field(repr=False, compare=False)
    sweep: Sweep = field(repr=False, compare=False)

    def figures(self) -> dict[str, object]:
        """Everything but the curves and the sweep, ready for JSON."""
        figures = asdict(replace(self, curves={}, sweep=None, confusion=None))  # type: ignore[arg-type]
        best = figures.pop("best")
        del figures["curves"], figures["sweep"]
        cells = [{"true": true, "found": found, "count": n} for (true, found), n in self.confusion.items()]
        return figures | {"best_threshold": best.pop("threshold"), **best, "confusion": cells}

    def table(self) -> str:
        """The figures as lines of text."""
        classes = [
            ["class", "AP50", "AP50 11-point", "COCO AP", "best threshold", "precision", "recall", "F1"]
        ]
        for name, ap in self.ap50.items():
            aps = map(_shown, (ap, self.ap50_11point[name], self.coco_ap[name]))
            classes.append([name, *aps, *_cells(self.best_by_class[name])])
        classes.append(["mean", *map(_shown, (self.map50, self.map50_11point, self.coco["ap"]))])
        steps = [["threshold", "precision", "recall", "F1"], *map(_cells, self.by_score[1::2])]
        best = "best threshold {} for all classes: precision {}, recall {}, F1 {}".format(*_cells(self.best))
        coco = ", ".join(
            f"{key.replace('ap', 'AP').replace('_', ' ')} {_shown(ap)}" for key, ap in self.coco.items()
        )
        if self.coco_max_detections is None and self.coco["ap"] is not None:
            coco += f"\nCOCO's limit of {MAX_DETECTIONS} detections is lifted, as an image has more objects"
        counts = [
            ["as reported", "threshold", "labelled", "reported", "count error", "precision", "recall", "F1"]
        ]
        for name, each in self.counts_by_class.items():
            counts.append([name, _threshold(self.thresholds.get(name)), *_count_cells(each)])
        counts.append(["all classes", "", *_count_cells(self.counts)])
        tables = "\n\n".join(map(table, (classes, steps, counts)))
        return f"{tables}\n\n{best}\nCOCO {coco}\nmAP50 {self.map50:.3f}"


def evaluate(
    model: RCNN | Detect,
    dataset: Dataset,
    classes: Sequence[str] | None = None,
    *,
    coco: bool = True,
    scale: Scale = None,
    min_scores: Sequence[float] | None = None,
    cross_class_nms: float | None = None,
) -> Evaluation:
    """Score a model in eval mode, or a function from an image's path to `boxes`, `labels` and `scores`.

    A function needs `classes`, where label `i` is `classes[i - 1]`. Classes are matched to the data's by
    name, and one that the model lacks scores 0. With `coco` false the COCO figures are None, and
    faster-coco-eval is not needed. `scale` goes to `detect`. The counts are of the detections that reach
    their class's score in `min_scores`: by default a model's own thresholds, and 0.5 for a function.
    """
    if coco and not coco_installed():
        raise DetectorError(NOT_INSTALLED)
    if not dataset.has_objects:
        raise DetectorError("there is nothing to score: no image of the split has a usable box")
    if isinstance(model, RCNN):
        config = model.config
        if not config.has_rpn:
            search_ahead([sample.path for sample in dataset.samples], config.inputs)
        model, classes = partial(detect, model, scale=scale), config.classes
        min_scores = min_scores or config.min_scores
        cross_class_nms = cross_class_nms or config.cross_class_nms
    elif classes is None:
        raise ValueError("classes must name the labels that the function returns, got None")
    elif scale is not None:
        raise ValueError(f"scale is for a model, not for a function, got {scale}")
    thresholds = dict(zip(classes, min_scores or [MIN_SHOWN_SCORE] * len(classes), strict=True))

    tallies, shown = ({name: Tally() for name in [*classes, *dataset.classes]} for _ in range(2))
    coco_tally, mistakes = CocoTally(dataset.samples), Mistakes()
    for image, sample in enumerate(tqdm(dataset.samples, "evaluating", leave=False, disable=None)):
        found = _checked(model(sample.path), len(classes))
        marks, found_at = add_image(tallies, found, sample, classes)
        wrong = marks == 0
        names = [classes[label - 1] for label in found["labels"][wrong].tolist()]
        mistakes.add(found["boxes"][wrong], found["scores"][wrong], names, sample, found_at)
        rows = reported(found, [thresholds[name] for name in classes], cross_class_nms)
        add_image(shown, {key: value[rows] for key, value in found.items()}, sample, classes)
        if coco:
            coco_tally.add(image, found, classes)

    sweep, sweeps = Sweep(tallies.values()), {name: Sweep([tally]) for name, tally in tallies.items()}
    best = sweep.best()
    curves = {name: curve for name, tally in tallies.items() if (curve := tally.curve())}
    ap50 = {name: curves[name].all_point() if name in curves else None for name in tallies}
    eleven = {name: curves[name].eleven_point() if name in curves else None for name in tallies}
    figures = {name: coco_tally.figures(name) if coco else dict.fromkeys(FIGURES) for name in tallies}
    return Evaluation(
        images=len(dataset.samples),
        map50=_mean(ap50.values()) or 0.0,
        map50_11point=_mean(eleven.values()) or 0.0,
        coco={key: _mean(one[key] for one in figures.values()) for key in FIGURES},
        ap50=ap50,
        ap50_11point=eleven,
        coco_ap={name: one["ap"] for name, one in figures.items()},
        coco_max_detections=coco_tally.limit,
        thresholds=thresholds,
        counts=Counts.of(shown.values()),
        counts_by_class={name: Counts.of([tally]) for name, tally in shown.items()},
        best=best,
        best_by_class={name: one.best() if one.objects else None for name, one in sweeps.items()},
        by_score=[sweep.at(threshold) for threshold in STEPS],
        confusion=mistakes.confusion(sweeps, best.threshold),
        curves=curves,
        sweep=sweep,
    )


def _checked(found: Mapping[str, Tensor], classes: int) -> dict[str, Tensor]:
    boxes, labels, scores = (found[key].detach().cpu() for key in ("boxes", "labels", "scores"))
    if ((labels < 1) | (labels > classes)).any():
        raise ValueError(f"labels must be from 1 to {classes}, got {labels.unique().tolist()}")
    return {"boxes": boxes.float().reshape(-1, 4), "labels": labels.long(), "scores": scores.float()}


def _mean(values: Iterable[float | None]) -> float | None:
    scored = [value for value in values if value is not None]
    return sum(scored) / len(scored) if scored else None


def _shown(ap: float | None) -> str:
    return "-" if ap is None else f"{ap:.3f}"


def _threshold(score: float | None) -> str:
    return "-" if score is None else np.format_float_positional(score, min_digits=3)


def _count_cells(counts: Counts) -> list[str]:
    error = "-" if counts.count_error is None else f"{counts.count_error:+.1%}"
    figures = map(_shown, (counts.precision, counts.recall, counts.f1))
    return [str(counts.labelled), str(counts.reported), error, *figures]


def _cells(point: Point | None) -> list[str]:
    if point is None:
        return ["-"] * 4
    threshold, *figures = astuple(point)
    return [_threshold(threshold), *map(_shown, figures)]
