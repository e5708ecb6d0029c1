"""Average precision by the COCO protocol, from faster-coco-eval."""

from collections import Counter
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np

from detector.data import Sample
from detector.model.rcnn import Detections
from detector.notes import say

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


def coco_installed(tell: bool = False) -> bool:
    """Whether the library is there, which nothing else needs. With `tell`, the user hears if it is not."""
    if not (installed := find_spec("faster_coco_eval") is not None) and tell:
        say(f"only VOC AP is scored. {NOT_INSTALLED}")
    return installed


def detection_limit(samples: Sequence[Sample]) -> int | None:
    """The protocol's limit, or None where an image has more objects of one class than that could find."""
    most = max(count for sample in samples for count in Counter(sample.names).values())
    return MAX_DETECTIONS if most <= MAX_DETECTIONS else None


def coco_figures(
    found: Detections, samples: Sequence[Sample], name: str, limit: int | None
) -> dict[str, float]:
    """The `FIGURES` of one class, whose detections have `images` to index `samples`.

    A range of areas that holds no object is left out.
    """
    from faster_coco_eval import COCO, COCOeval_faster

    truth = [record for image, sample in enumerate(samples) for record in _truth(image, sample, name)]
    rows = zip(*(found[key].tolist() for key in ("images", "boxes", "scores")), strict=True)
    results = [_record(image, *box) | {"score": score} for image, box, score in rows]
    for number, record in enumerate(truth + results, 1):  # the library takes id 0 for no match
        record["id"] = number
    images = [{"id": image} for image in sorted({record["image_id"] for record in truth + results})]
    common = {"images": images, "categories": [{"id": 1}]}
    scorer = COCOeval_faster(*(COCO(common | {"annotations": part}) for part in (truth, results)), "bbox")
    scorer.params.maxDets = [limit or max(len(results), 1)]
    scorer.evaluate()
    scorer.accumulate()
    precision = np.asarray(scorer.eval["precision"])[:, :, 0, :, 0]
    return {key: mean for key, index in FIGURES.items() if (mean := float(precision[index].mean())) >= 0}


def _truth(image: int, sample: Sample, name: str) -> Iterator[dict[str, Any]]:
    for i in (i for i, other in enumerate(sample.names) if other == name):
        record = _record(image, *sample.boxes[i].tolist())
        if sample.crowd is not None and sample.crowd[i]:
            record["iscrowd"] = 1
        elif sample.ignored[i]:
            # A box outside every range of areas is ignored but matched by IoU, as VOC's difficult ones are.
            record["area"] = -1.0
        elif sample.areas is not None and sample.areas[i] > 0:
            record["area"] = float(sample.areas[i])
        yield record


def _record(image: int, x1: float, y1: float, x2: float, y2: float) -> dict[str, Any]:
    bbox = [x1, y1, x2 - x1, y2 - y1]
    return {"image_id": image, "category_id": 1, "bbox": bbox, "area": bbox[2] * bbox[3], "iscrowd": 0}
