"""A model's accuracy on a data set."""

from dataclasses import dataclass

import torch
from tqdm import tqdm

from detector.data import Dataset
from detector.errors import DetectorError
from detector.inference import detect
from detector.metrics import class_ap
from detector.model import FasterRCNN


@dataclass(frozen=True)
class Evaluation:
    """AP at IoU 0.5. A class with no object in the data has None, and is left out of the mean."""

    map50: float
    ap50: dict[str, float | None]
    images: int

    def table(self) -> str:
        """The figures as lines of text."""
        rows = [*self.ap50.items(), ("mAP50", self.map50)]
        width = max(len(name) for name, _ in rows)
        return "\n".join(
            f"{name:<{width}}  {'no objects' if ap is None else f'{ap:.3f}'}" for name, ap in rows
        )


def evaluate(model: FasterRCNN, dataset: Dataset) -> Evaluation:
    """Score a model in eval mode. Classes are matched by name, and one that the model lacks scores 0."""
    if not dataset.has_objects:
        raise DetectorError("there is nothing to score: no image of the split has a usable box")
    names = dict.fromkeys([*model.config.classes, *dataset.classes])
    labels = {name: label for label, name in enumerate(names, 1)}
    targets = [
        {
            "boxes": torch.from_numpy(sample.boxes),
            "labels": torch.tensor([labels[name] for name in sample.names], dtype=torch.int64),
            "ignored": torch.from_numpy(sample.ignored),
        }
        for sample in dataset.samples
    ]
    progress = tqdm(dataset.samples, desc="evaluating", unit="image")
    detections = [detect(model, sample.path) for sample in progress]
    ap50 = {name: class_ap(detections, targets, label) for name, label in labels.items()}
    scored = [ap for ap in ap50.values() if ap is not None]
    return Evaluation(sum(scored) / len(scored), ap50, len(dataset.samples))
