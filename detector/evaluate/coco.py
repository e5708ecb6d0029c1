"""Average precision by the COCO protocol, from faster-coco-eval."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from detector.data import Sample

KEYS = ("boxes", "labels", "scores")
MAX_DETECTIONS = 100  # the protocol's limit for one class in one image
# Indices into a class's precision, [IoU threshold, recall, range of areas].
FIGURES: dict[str, Any] = {
    "ap": np.s_[:, :, 0],
    "ap50": np.s_[0, :, 0],
    "ap75": np.s_[5, :, 0],
    "ap_small": np.s_[:, :, 1],
    "ap_medium": np.s_[:, :, 2],
    "ap_large": np.s_[:, :, 3],
}
NOT_INSTALLED = "COCO AP needs faster-coco-eval, which is not installed: pip install faster-coco-eval"

Figures = dict[str, float | None]


def coco_installed() -> bool:
    """Whether `CocoTally.figures` has its library. Nothing else in the detector needs it."""
    return find_spec("faster_coco_eval") is not None


class CocoTally:
    """Detections packed in arrays. They become the library's records for one class at a time.

    Attributes:
        limit: the protocol's, or None where an image has more objects of one class than that could find.
    """

    def __init__(self, samples: Sequence[Sample]) -> None:
        self.samples = samples
        most = max((count for sample in samples for count in Counter(sample.names).values()), default=0)
        self.limit = MAX_DETECTIONS if most <= MAX_DETECTIONS else None
        self._images: dict[str, array[int]] = defaultdict(lambda: array("i"))
        self._rows: dict[str, array[float]] = defaultdict(lambda: array("f"))

    def add(self, image: int, found: Mapping[str, Tensor], classes: Sequence[str]) -> None:
        """Keep the detections in `samples[image]`, up to the limit for each class."""
        order = found["scores"].argsort(descending=True, stable=True)
        taken: Counter[int] = Counter()
        for box, label, score in zip(*(found[key][order].tolist() for key in KEYS), strict=True):
            taken[label] += 1
            if self.limit is None or taken[label] <= self.limit:
                self._images[classes[label - 1]].append(image)
                self._rows[classes[label - 1]].extend([*box, score])

    def figures(self, name: str) -> Figures:
        """One class's figures. None stands for no objects of that size."""
        from faster_coco_eval import COCO, COCOeval_faster

        truth = [record for i, sample in enumerate(self.samples) for record in _truth(i, sample, name)]
        if not truth:
            return dict.fromkeys(FIGURES)
        rows = np.array(self._rows[name], np.float32).reshape(-1, 5)
        found = [
            _record(image, row[:4]) | {"score": float(row[4])}
            for image, row in zip(self._images[name], rows, strict=True)
        ]
        images = [{"id": image} for image in sorted({record["image_id"] for record in truth + found})]
        scorer = COCOeval_faster(COCO(_numbered(images, truth)), COCO(_numbered(images, found)), "bbox")
        scorer.params.maxDets = [self.limit or max(len(found), 1)]
        scorer.evaluate()
        scorer.accumulate()
        precision = np.asarray(scorer.eval["precision"])[:, :, 0, :, 0]
        means = {key: float(precision[index].mean()) for key, index in FIGURES.items()}
        return {key: None if mean < 0 else mean for key, mean in means.items()}


def _truth(image: int, sample: Sample, name: str) -> list[dict[str, Any]]:
    records = []
    for i in (i for i, other in enumerate(sample.names) if other == name):
        record = _record(image, sample.boxes[i])
        if sample.crowd is not None and sample.crowd[i]:
            record["iscrowd"] = 1
        elif sample.ignored[i]:
            # A box outside every range of areas is ignored but matched by IoU, as VOC's difficult ones are.
            record["area"] = -1.0
        elif sample.areas is not None and sample.areas[i] > 0:
            record["area"] = float(sample.areas[i])
        records.append(record)
    return records


def _record(image: int, box: NDArray[np.float32]) -> dict[str, Any]:
    x1, y1, x2, y2 = box.tolist()
    bbox = [x1, y1, x2 - x1, y2 - y1]
    return {"image_id": image, "category_id": 1, "bbox": bbox, "area": bbox[2] * bbox[3], "iscrowd": 0}


def _numbered(images: list[dict[str, int]], records: list[dict[str, Any]]) -> dict[str, Any]:
    for number, record in enumerate(records, 1):  # the library takes id 0 for no match
        record["id"] = number
    return {"images": images, "annotations": records, "categories": [{"id": 1}]}
