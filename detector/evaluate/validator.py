"""What `rcnn train` and `rcnn calibrate` do with held-out images: score them, and fit the thresholds."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from detector import selective_search
from detector.data import Dataset, Sample
from detector.data.fingerprints import fingerprints, unseen
from detector.evaluate import evaluate
from detector.evaluate.coco import coco_installed
from detector.evaluate.fitting import fit_cross_class_nms, fit_thresholds
from detector.model.rcnn import RCNN, Detections
from detector.notes import say
from detector.predict.inference import detect
from detector.text import counted
from detector.training.processes import place, shared_map


class Validator:
    """Detects in each image once for each set of weights. Every process of a group makes the same calls."""

    def __init__(self) -> None:
        self._found: dict[bytes, dict[Path, Detections]] = {}

    def detections(self, model: RCNN, dataset: Dataset) -> dict[Path, Detections]:
        """The model's detections by image."""
        rank, world = place()
        digest = hashlib.sha256()
        for name, weight in model.state_dict().items():
            if model.config.probe_zoom or not name.startswith("probe."):
                digest.update(weight.cpu().numpy().tobytes())
        found = self._found.setdefault(digest.digest(), {})
        paths = [sample.path for sample in dataset.samples if sample.path not in found]
        if not model.config.has_rpn:
            selective_search.search_all(paths[rank::world], model.config.inputs)
        found.update(zip(paths, shared_map(partial(detect, model), paths, "detecting"), strict=True))
        return found

    def figures(self, model: RCNN, dataset: Dataset) -> dict[str, float]:
        """The training loop's scorer. mAP50 rewards finding the objects, and COCO AP tight boxes too."""
        found = self.detections(model, dataset)
        result = evaluate(found.__getitem__, dataset, model.config.classes, coco=coco_installed())
        given = {"map50": result.map50, "coco_ap": result.coco["ap"]}
        figures = {name: value for name, value in given.items() if value is not None}
        return figures | {"score": round(sum(figures.values()) / len(figures), 4)}

    def calibrate(self, model: RCNN, dataset: Dataset, labelled: Sequence[Sample]) -> None:
        """Fit the model's thresholds on `dataset`. `labelled` shows whether two classes can share a box."""
        model.config = replace(model.config, thresholds=(), cross_class_nms=fit_cross_class_nms(labelled))
        found = self.detections(model, dataset)
        thresholds = fit_thresholds([found[s.path] for s in dataset.samples], dataset.samples, model.config)
        model.config = replace(model.config, thresholds=thresholds)
        model.chosen_on |= fingerprints(unseen(dataset.samples, model.trained_on))
        say(f"fitted the thresholds on {counted(len(dataset.samples), 'image')} of '{dataset.split}'")

    def table(self, model: RCNN, dataset: Dataset) -> str:
        """What `rcnn eval` prints."""
        config, found = model.config, self.detections(model, dataset)
        return evaluate(
            found.__getitem__,
            dataset,
            config.classes,
            coco=coco_installed(tell=True),
            min_scores=config.min_scores,
            cross_class_nms=config.cross_class_nms,
        ).table()
