"""A model's accuracy on a data set."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from detector import selective_search
from detector.data import Dataset
from detector.errors import DetectorError
from detector.evaluate.coco import FIGURES, NOT_INSTALLED, coco_figures, coco_installed, detection_limit
from detector.evaluate.curves import Curve
from detector.evaluate.matching import Confusion, confusion, matched, object_counts
from detector.evaluate.report import Evaluation
from detector.model.config import MIN_SHOWN_SCORE
from detector.model.rcnn import RCNN, Detections
from detector.predict.counting import chosen, concatenated, reported
from detector.predict.inference import Scale, detect

STEPS = [step / 20 for step in range(1, 20)]  # the thresholds that are always reported


def evaluate(
    model: RCNN | Callable[[Path], Mapping[str, Tensor]],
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
    samples = dataset.samples
    if isinstance(model, RCNN):
        config = model.config
        if not config.has_rpn:
            selective_search.search_all([sample.path for sample in samples], config.inputs)
        model, classes = partial(detect, model, scale=scale, min_scores=min_scores), config.classes
        min_scores = min_scores or config.min_scores
        cross_class_nms = cross_class_nms or config.cross_class_nms
    elif classes is None:
        raise ValueError("classes must name the labels that the function returns, got None")
    elif scale is not None:
        raise ValueError(f"scale is for a model, not for a function, got {scale}")
    min_scores = min_scores or [MIN_SHOWN_SCORE] * len(classes)

    detected, counted = [], []
    objects: Counter[str] = Counter()
    for image, sample in enumerate(tqdm(samples, "evaluating", leave=False, disable=None)):
        found = _checked(model(sample.path), len(classes))
        found["images"] = torch.full_like(found["labels"], image)
        detected.append(matched(found, sample, classes))
        # A box that goes to another class leaves its object to the next claim, so these are matched anew.
        counted.append(matched(chosen(found, reported(found, min_scores, cross_class_nms)), sample, classes))
        objects += object_counts(sample)

    names = list(dict.fromkeys([*classes, *dataset.classes]))
    every, shown, limit = concatenated(detected), concatenated(counted), detection_limit(samples)
    curves, counts, figures = {}, {}, {}
    for label, name in enumerate(names, 1):
        counts[name] = Curve(chosen(shown, shown["labels"] == label), objects[name]).counts()
        if objects[name]:
            ours = chosen(every, every["labels"] == label)
            curves[name] = Curve(ours, objects[name])
            figures[name] = coco_figures(ours, samples, name, limit) if coco else {}
    overall = Curve(every, objects.total())
    best = overall.best()
    cells: Confusion = Counter()
    for found, sample in zip(detected, samples, strict=True):
        cells.update(confusion(found, sample, classes, best.threshold))
    return Evaluation(
        images=len(samples),
        map50=_mean(map(Curve.all_point, curves.values())) or 0.0,
        map50_11point=_mean(map(Curve.eleven_point, curves.values())) or 0.0,
        coco={key: _mean(one[key] for one in figures.values() if key in one) for key in FIGURES},
        ap50={name: curves[name].all_point() if name in curves else None for name in names},
        ap50_11point={name: curves[name].eleven_point() if name in curves else None for name in names},
        coco_ap={name: figures.get(name, {}).get("ap") for name in names},
        coco_max_detections=limit,
        thresholds=dict(zip(classes, min_scores, strict=True)),
        counts=Curve(shown, objects.total()).counts(),
        counts_by_class=counts,
        best=best,
        best_by_class={name: curves[name].best() if name in curves else None for name in names},
        by_score=[overall.at(threshold) for threshold in STEPS],
        confusion=cells,
        curves=curves,
        overall=overall,
    )


def _checked(found: Mapping[str, Tensor], classes: int) -> Detections:
    boxes, labels, scores = (found[key].detach().cpu() for key in ("boxes", "labels", "scores"))
    if ((labels < 1) | (labels > classes)).any():
        raise ValueError(f"labels must be from 1 to {classes}, got {labels.unique().tolist()}")
    return {"boxes": boxes.float().reshape(-1, 4), "labels": labels.long(), "scores": scores.float()}


def _mean(values: Iterable[float]) -> float | None:
    given = list(values)
    return sum(given) / len(given) if given else None
