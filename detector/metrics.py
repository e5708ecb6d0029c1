"""Average precision by the PASCAL VOC protocol."""

from collections.abc import Sequence

import torch
from torch import Tensor

from roiops import box_iou


def judge(boxes: Tensor, truth: Tensor, ignored: Tensor, iou_threshold: float = 0.5) -> Tensor:
    """Mark one image's detections of one class, given best first: 1 right, 0 wrong, -1 not counted.

    A detection claims the true box that it overlaps most. A second claim on a box is wrong, and a claim
    on an ignored box is not counted.
    """
    marks = torch.zeros(len(boxes), dtype=torch.int64)
    if len(boxes) == 0 or len(truth) == 0:
        return marks
    overlaps, indices = box_iou(boxes, truth).max(dim=1)
    claimed = set()
    for i, (overlap, index) in enumerate(zip(overlaps.tolist(), indices.tolist(), strict=True)):
        if overlap < iou_threshold:
            continue
        if ignored[index]:
            marks[i] = -1
        elif index not in claimed:
            claimed.add(index)
            marks[i] = 1
    return marks


def precision_recall(scores: Tensor, marks: Tensor, positives: int) -> tuple[Tensor, Tensor]:
    """Precision and recall after each counted detection, by falling score."""
    marks = marks[scores.argsort(descending=True, stable=True)]
    right = marks[marks >= 0].cumsum(0).double()
    return right / torch.arange(1, len(right) + 1), right / positives


def average_precision(precision: Tensor, recall: Tensor) -> float:
    """The area under the curve, each precision being raised to the best at any higher recall."""
    envelope = precision.flip(0).cummax(0).values.flip(0)
    return float((envelope * recall.diff(prepend=recall.new_zeros(1))).sum())


def class_ap(
    detections: Sequence[dict[str, Tensor]], targets: Sequence[dict[str, Tensor]], label: int
) -> float | None:
    """One class's AP at IoU 0.5 over a set of images, or None if they hold no such object."""
    scores, marks, positives = [], [], 0
    for found, target in zip(detections, targets, strict=True):
        ours, true = found["labels"] == label, target["labels"] == label
        score, order = found["scores"][ours].sort(descending=True, stable=True)
        scores.append(score)
        marks.append(judge(found["boxes"][ours][order], target["boxes"][true], target["ignored"][true]))
        positives += int((~target["ignored"][true]).sum())
    if positives == 0:
        return None
    return average_precision(*precision_recall(torch.cat(scores), torch.cat(marks), positives))
