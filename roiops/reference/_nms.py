"""NMS, Soft-NMS, and the stages that end in NMS."""

import math
from collections.abc import Callable, Sequence
from types import ModuleType

import torch
from torch import Tensor

from roiops.reference._boxes import box_iou, box_iou_rotated, decode_boxes
from roiops.reference._shared import Calls, SampleInputs, work_dtype


def _by_falling_score(scores: Tensor) -> Tensor:
    values = scores.tolist()
    ranked = sorted(range(len(values)), key=lambda i: (1, 0) if math.isnan(values[i]) else (0, -values[i]))
    return torch.tensor(ranked, dtype=torch.int64, device=scores.device)


def _greedy(
    iou: Callable[[Tensor, Tensor], Tensor],
    boxes: Tensor,
    scores: Tensor,
    idxs: Tensor,
    iou_threshold: float,
    max_output: int | None,
) -> Tensor:
    """NMS by this measure of overlap."""
    rest = _by_falling_score(scores)
    keep: list[int] = []
    while len(rest) and len(keep) != max_output:
        best, rest = rest[:1], rest[1:]
        keep.append(int(best))
        overlapping = iou(boxes[best], boxes[rest])[0] > iou_threshold
        same_class = (idxs[rest] == idxs[best]) | (idxs[rest].isnan() & idxs[best].isnan())
        rest = rest[~(overlapping & same_class)]
    return rest.new_tensor(keep)


def batched_nms(
    boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float, max_output: int | None = None
) -> Tensor:
    return _greedy(box_iou, boxes, scores, idxs, iou_threshold, max_output)


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, max_output: int | None = None) -> Tensor:
    return batched_nms(boxes, scores, torch.zeros_like(scores), iou_threshold, max_output)


def padded_nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    max_output: int,
    idxs: Tensor | None = None,
    score_threshold: float | None = None,
) -> tuple[Tensor, Tensor]:
    keep = boxes.new_full((len(boxes), max_output), -1, dtype=torch.int64)
    classes = torch.zeros_like(scores) if idxs is None else idxs
    for image, values in enumerate(scores):
        rows = torch.arange(len(values), device=values.device)
        if score_threshold is not None:
            rows = rows[
                values.to(work_dtype(values) if values.is_floating_point() else torch.float64)
                > score_threshold
            ]
        kept = batched_nms(boxes[image, rows], values[rows], classes[image, rows], iou_threshold, max_output)
        keep[image, : len(kept)] = rows[kept]
    return keep, (keep >= 0).sum(dim=1)


def propose(
    anchors: Tensor,
    scores: Tensor,
    deltas: Tensor,
    image_sizes: Tensor,
    pre_nms: int,
    post_nms: int,
    iou_threshold: float = 0.7,
    min_size: float = 0.0,
    level_sizes: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    out = anchors.new_zeros((len(scores), post_nms, 4), dtype=work_dtype(anchors, deltas))
    out_scores, counts = scores.new_zeros(out.shape[:2]), scores.new_zeros(len(scores), dtype=torch.int64)
    levels = torch.arange(len(anchors), device=anchors.device).split(list(level_sizes or [len(anchors)]))
    for image, values in enumerate(scores.detach()):
        best = [level[_by_falling_score(values[level])[:pre_nms]] for level in levels]
        rows, classes = torch.cat(best), torch.cat([torch.full_like(part, i) for i, part in enumerate(best)])
        boxes = decode_boxes(deltas[image, rows].detach(), anchors[rows]).clamp(min=0)
        boxes = boxes.minimum(image_sizes[image].to(boxes).flip(0).repeat(2))
        large = (boxes[:, 2:] - boxes[:, :2] >= min_size).all(dim=1)
        boxes, values = boxes[large], values[rows][large]
        keep = batched_nms(boxes, values, classes[large], iou_threshold, post_nms)
        counts[image] = len(keep)
        out[image, : len(keep)], out_scores[image, : len(keep)] = boxes[keep], values[keep]
    return out, out_scores, counts


def batched_nms_rotated(
    boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float, max_output: int | None = None
) -> Tensor:
    return _greedy(box_iou_rotated, boxes, scores, idxs, iou_threshold, max_output)


def nms_rotated(boxes: Tensor, scores: Tensor, iou_threshold: float, max_output: int | None = None) -> Tensor:
    return batched_nms_rotated(boxes, scores, torch.zeros_like(scores), iou_threshold, max_output)


def soft_nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float = 0.3,
    method: str = "linear",
    sigma: float = 0.5,
    score_threshold: float = 0.001,
    idxs: Tensor | None = None,
    max_output: int | None = None,
) -> tuple[Tensor, Tensor]:
    dtype = work_dtype(boxes, scores)
    boxes, values = boxes.detach().to(dtype), scores.detach().to(dtype, copy=True)
    classes = torch.zeros_like(values) if idxs is None else idxs
    remaining, keep = torch.ones_like(values, dtype=torch.bool), list[int]()
    while len(keep) != max_output and (eligible := remaining & (values > score_threshold)).any():
        best = int(values.where(eligible, -math.inf).argmax())
        keep.append(best)
        remaining[best] = False
        iou = box_iou(boxes[best, None], boxes)[0]
        factor = (-(iou * iou) / sigma).exp() if method == "gaussian" else 1 - iou * (iou > iou_threshold)
        same_class = (classes == classes[best]) | (classes.isnan() & classes[best].isnan())
        values = torch.where(remaining & same_class, values * factor, values)
    taken = torch.tensor(keep, dtype=torch.int64, device=scores.device)
    return taken, values[taken].to(scores.dtype if scores.is_floating_point() else dtype)


def select_detections(
    boxes: Tensor, scores: Tensor, iou_threshold: float, score_threshold: float | None, max_output: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    boxes = boxes if boxes.is_floating_point() else boxes.float()
    boxes = (boxes if boxes.dim() == 4 else boxes[:, :, None]).expand(*scores.shape, 4)
    labels = torch.arange(scores.shape[2], device=scores.device).expand_as(scores)
    boxes, scores, labels = (part.detach().flatten(1, 2) for part in (boxes, scores, labels))
    keep, counts = padded_nms(boxes, scores, iou_threshold, max_output, labels, score_threshold)
    images = torch.arange(len(keep), device=keep.device)[:, None]

    def kept(values: Tensor) -> Tensor:
        padding = values.new_zeros((len(values), 1, *values.shape[2:]))  # where an index of -1 leads
        return torch.cat([values, padding], dim=1)[images, keep]

    return kept(boxes), kept(scores), kept(labels), counts


def _sample_calls(roiops: ModuleType, given: SampleInputs) -> Calls:
    batch, batch_scores, count, few = given.boxes, given.scores, given.count, given.few
    boxes, rotated, scores, classes = batch[0], given.rotated[0], batch_scores[0], given.classes[0]
    rpn = (given.deltas, torch.tensor([[70, 90], [60, 50]]), count // 2)
    return {
        "nms": [(boxes, scores, 0.3), (boxes.double(), scores.half(), 0.3, 4)],
        "batched_nms": [(boxes, scores, classes, 0.3), (boxes, scores, classes > 0, 0.3, 4)],
        "nms_rotated": [(rotated, scores, 0.3), (rotated.double(), scores.half(), 0.3, 4)],
        "batched_nms_rotated": [(rotated, scores, classes, 0.3), (rotated, scores, classes > 0, 0.3, 4)],
        "padded_nms": [
            (batch, batch_scores, 0.3, count // 2, given.classes, 0.2),
            (batch.double(), batch_scores.half(), 0.3, count + 5),
        ],
        "soft_nms": [(boxes, scores), (boxes.double(), scores.half(), 0.3, "gaussian", 0.5, 0.1, classes, 4)],
        "select_detections": [
            (batch, given.deltas + 0.5, 0.3, 0.4, count),
            (batch.transpose(0, 1)[None].double(), batch_scores.T[None].half(), 0.3, 0.1, 4),
        ],
        "propose": [
            (boxes, batch_scores, *rpn, count, 0.5, 2.0, [count - few, few]),
            (boxes.double(), batch_scores.half(), *rpn, 4),
        ],
    }
