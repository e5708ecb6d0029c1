"""A model's accuracy on a data set."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, astuple, dataclass, field
from functools import partial
from itertools import compress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from detector.data import Dataset
from detector.errors import DetectorError
from detector.evaluate.coco import FIGURES, MAX_DETECTIONS, NOT_INSTALLED, CocoTally, coco_installed
from detector.evaluate.confusion import Confusion, Mistakes
from detector.evaluate.thresholds import Point, Sweep
from detector.evaluate.voc import Curve, Tally
from detector.model.rcnn import RCNN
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
    best: Point  # the threshold with the highest F1 over all objects
    best_by_class: dict[str, Point | None]
    by_score: list[Point]
    confusion: Confusion = field(repr=False)  # at the best threshold
    curves: dict[str, Curve] = field(repr=False, compare=False)
    sweep: Sweep = field(repr=False, compare=False)

    def figures(self) -> dict[str, object]:
        """Everything but the curves and the sweep, ready for JSON."""
        best = asdict(self.best)
        return {key: value for key, value in vars(self).items() if key not in ("best", "curves", "sweep")} | {
            "best_threshold": best.pop("threshold"),
            **best,
            "best_by_class": {name: point and asdict(point) for name, point in self.best_by_class.items()},
            "by_score": [asdict(point) for point in self.by_score],
            "confusion": [{"true": a, "found": b, "count": n} for (a, b), n in self.confusion.items()],
        }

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
        return f"{table(classes)}\n\n{table(steps)}\n\n{best}\nCOCO {coco}\nmAP50 {self.map50:.3f}"


def evaluate(
    model: RCNN | Detect,
    dataset: Dataset,
    classes: Sequence[str] | None = None,
    *,
    coco: bool = True,
    scale: Scale = None,
) -> Evaluation:
    """Score a model in eval mode, or a function from an image's path to `boxes`, `labels` and `scores`.

    A function needs `classes`, where label `i` is `classes[i - 1]`. Classes are matched to the data's by
    name, and one that the model lacks scores 0. With `coco` false the COCO figures are None, and
    faster-coco-eval is not needed. `scale` goes to `detect`.
    """
    if coco and not coco_installed():
        raise DetectorError(NOT_INSTALLED)
    if not dataset.has_objects:
        raise DetectorError("there is nothing to score: no image of the split has a usable box")
    if isinstance(model, RCNN):
        if not model.config.has_rpn:
            search_ahead([sample.path for sample in dataset.samples], model.config.inputs)
        return evaluate(partial(detect, model, scale=scale), dataset, model.config.classes, coco=coco)
    if classes is None:
        raise ValueError("classes must name the labels that the function returns, got None")
    if scale is not None:
        raise ValueError(f"scale is for a model, not for a function, got {scale}")

    tallies = {name: Tally() for name in [*classes, *dataset.classes]}
    coco_tally, mistakes = CocoTally(dataset.samples), Mistakes()
    for image, sample in enumerate(tqdm(dataset.samples, desc="evaluating", unit="image", disable=None)):
        found = model(sample.path)
        boxes, scores = found["boxes"].cpu().float().reshape(-1, 4), found["scores"].cpu().float()
        labels = found["labels"].tolist()
        if not all(1 <= label <= len(classes) for label in labels):
            raise ValueError(f"labels must be from 1 to {len(classes)}, got {sorted(set(labels))}")
        names = [classes[label - 1] for label in labels]
        truth, ignored = torch.from_numpy(sample.boxes), torch.from_numpy(sample.ignored)
        crowd = torch.zeros_like(ignored) if sample.crowd is None else torch.from_numpy(sample.crowd)
        wrong, found_at = torch.zeros(len(boxes), dtype=torch.bool), torch.zeros(len(truth))
        for name in {*names, *sample.names}:
            ours, true = _places(names, name), _places(sample.names, name)
            wrong[ours], found_at[true] = tallies[name].add(
                boxes[ours], scores[ours], truth[true], ignored[true], crowd[true]
            )
            if coco:
                coco_tally.add(image, name, boxes[ours], scores[ours])
        mistakes.add(boxes[wrong], scores[wrong], list(compress(names, wrong.tolist())), sample, found_at)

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
        best=best,
        best_by_class={name: one.best() if one.objects else None for name, one in sweeps.items()},
        by_score=[sweep.at(threshold) for threshold in STEPS],
        confusion=mistakes.confusion(sweeps, best.threshold),
        curves=curves,
        sweep=sweep,
    )


def _places(names: Sequence[str], name: str) -> Tensor:
    return torch.tensor([i for i, other in enumerate(names) if other == name], dtype=torch.int64)


def _mean(values: Iterable[float | None]) -> float | None:
    scored = [value for value in values if value is not None]
    return sum(scored) / len(scored) if scored else None


def _shown(ap: float | None) -> str:
    return "-" if ap is None else f"{ap:.3f}"


def _cells(point: Point | None) -> list[str]:
    if point is None:
        return ["-"] * 4
    threshold, *figures = astuple(point)
    return [np.format_float_positional(threshold, min_digits=3), *map(_shown, figures)]
