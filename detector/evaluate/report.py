"""The figures of an evaluation, as JSON and as text."""

from dataclasses import astuple, dataclass, field

import msgspec
import numpy as np

from detector.evaluate.coco import MAX_DETECTIONS
from detector.evaluate.curves import Counts, Curve, Point
from detector.evaluate.matching import Confusion
from detector.text import table

ByName = dict[str, float | None]
RATES = ["precision", "recall", "F1"]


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
    overall: Curve = field(repr=False, compare=False)  # of all classes together

    def figures(self) -> dict[str, object]:
        """Everything but the curves, ready for JSON."""
        cells = [{"true": true, "found": found, "count": n} for (true, found), n in self.confusion.items()]
        figures, best = vars(self) | {"confusion": cells}, dict(vars(self.best))
        del figures["curves"], figures["overall"], figures["best"]
        return msgspec.to_builtins(
            figures | {"best_threshold": best.pop("threshold"), **best}, enc_hook=float
        )

    def table(self) -> str:
        """The figures as lines of text."""
        classes = [["class", "AP50", "AP50 11-point", "COCO AP", "best threshold", *RATES]]
        counts = [["as reported", "threshold", "labelled", "reported", "count error", *RATES]]
        for name, ap in self.ap50.items():
            aps = map(_shown, (ap, self.ap50_11point[name], self.coco_ap[name]))
            classes.append([name, *aps, *_point_cells(self.best_by_class[name])])
            counts.append(
                [name, _exact(self.thresholds.get(name)), *_count_cells(self.counts_by_class[name])]
            )
        classes.append(["mean", *map(_shown, (self.map50, self.map50_11point, self.coco["ap"]))])
        counts.append(["all classes", "", *_count_cells(self.counts)])
        steps = [["threshold", *RATES], *map(_point_cells, self.by_score[1::2])]
        best = "best threshold {} for all classes: precision {}, recall {}, F1 {}"
        coco = ", ".join(
            f"{key.replace('ap', 'AP').replace('_', ' ')} {_shown(ap)}" for key, ap in self.coco.items()
        )
        if self.coco_max_detections is None and self.coco["ap"] is not None:
            coco += f"\nCOCO's limit of {MAX_DETECTIONS} detections is lifted, as an image has more objects"
        tables = "\n\n".join(map(table, (classes, steps, counts)))
        return f"{tables}\n\n{best.format(*_point_cells(self.best))}\nCOCO {coco}\nmAP50 {self.map50:.3f}"


def _shown(figure: float | None) -> str:
    return "-" if figure is None else f"{figure:.3f}"


def _exact(threshold: float | None) -> str:
    return "-" if threshold is None else np.format_float_positional(threshold, min_digits=3)


def _count_cells(counts: Counts) -> list[str]:
    error = "-" if counts.count_error is None else f"{counts.count_error:+.1%}"
    rates = map(_shown, (counts.precision, counts.recall, counts.f1))
    return [str(counts.labelled), str(counts.reported), error, *rates]


def _point_cells(point: Point | None) -> list[str]:
    return [_exact(point.threshold), *map(_shown, astuple(point)[1:])] if point else ["-"] * 4
