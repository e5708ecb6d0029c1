"""From a head's outputs to detections, for a whole batch at once and with one wait for a GPU."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from roiops._adapters.serving import needs_grad, together, upload
from roiops._adapters.torchvision.conventions import nms_threshold
from roiops._adapters.torchvision.detection import candidates, tensors
from roiops._adapters.torchvision.detection.candidates import DROPPED
from roiops._adapters.torchvision.detection.tensors import Sizes, pick
from roiops._ops.nms.select_detections import select_detections
from roiops._runtime import native

Found = tuple[Tensor, Tensor, Tensor, Tensor]  # padded boxes, scores and labels, and each image's count
Records = list[dict[str, Tensor]]
_LEAST_SIDE = 1e-2  # of an R-CNN's detection


def _is_usual(self: Any, *counts: Any) -> bool:
    return candidates.is_usual(self.score_thresh, self.nms_thresh, self.detections_per_img, *counts)


def _why_not(self: Any, *counts: Any) -> str:
    if not _is_usual(self, *counts):
        return candidates.UNUSUAL
    return "there are no candidates, or the head's outputs do not match the batch"


def _suppressed(self: Any, boxes: Tensor, scores: Tensor, labels: Tensor) -> Found:
    """For `[B, N]` candidates. Unlike those of `select_detections`, the results carry a gradient."""
    keep, counts = candidates.survivors(
        boxes, scores, labels, self.nms_thresh, self.detections_per_img, self.score_thresh
    )
    return pick(boxes, keep), scores.gather(1, keep), labels.expand_as(scores).gather(1, keep), counts


def _records(found: list[Tensor], counts: list[int]) -> Records:
    images = zip(*candidates.kept(counts, *found), strict=True)
    return [dict(zip(("boxes", "scores", "labels"), image, strict=True)) for image in images]


def rcnn(self: Any, logits: Tensor, deltas: Tensor, proposals: list[Tensor], sizes: Sizes) -> Any:
    if not (
        together(logits, deltas, *proposals)
        and _is_usual(self)
        and tensors.are_sizes(sizes, len(proposals))
        and logits.dim() == 2
        and len(logits) == sum(counts := [len(each) for each in proposals]) > 0
        and deltas.numel() == 4 * logits.numel()
        and logits.shape[1] > 1
    ):
        return _why_not(self)
    boxes = self.box_coder.decode(deltas, proposals).flatten(1)[:, 4:]  # class 0 is the background
    scores, shape = logits.softmax(dim=1)[:, 1:], (len(counts), max(counts))
    if min(counts) == max(counts):
        boxes, scores = boxes.unflatten(0, shape), scores.unflatten(0, shape)
    else:
        index = upload(tensors.padded_rows(counts), logits.device)
        boxes, scores = boxes[index], scores[index].masked_fill_(index[..., None] < 0, DROPPED)
    boxes = candidates.clipped(boxes, sizes).unflatten(2, (-1, 4))
    scores = torch.where(candidates.are_large(boxes, _LEAST_SIDE), scores, DROPPED)
    if needs_grad(boxes, scores):
        columns = torch.arange(scores.shape[2], device=scores.device).repeat(shape[1])
        found = _suppressed(self, boxes.flatten(1, 2), scores.flatten(1), columns)
    else:
        most = min(int(self.detections_per_img), scores[0].numel())
        found = select_detections(
            boxes, scores, nms_threshold(boxes, self.nms_thresh), self.score_thresh, most
        )
    return tuple(candidates.kept(found[3].tolist(), found[0], found[1], found[2] + 1))


def _needed(self: Any, best: Tensor, levels: list[int], fcos: bool) -> list[int]:
    """How many anchors to take of each level. A CPU can count those near the threshold without waiting.

    `best` holds logits, or the squares of FCOS's scores.
    """
    if native.uses_cuda(best) or self.score_thresh < 1e-3:
        return [self.topk_candidates] * len(levels)
    floor = 0.9 * self.score_thresh**2 if fcos else math.log(0.9 * self.score_thresh)  # with room to round
    hopeless = np.split((best <= floor).numpy(), tensors.starts(levels)[1:], axis=1)
    return [min(int((~level).sum(axis=1).max(initial=1)), self.topk_candidates) for level in hopeless]


def dense(self: Any, outputs: Any, anchors: list[list[Tensor]], sizes: Sizes, fcos: bool) -> Records | str:
    """A level's best k pairs of anchor and class lie among its best k anchors, so only those are scored."""
    logits, deltas = outputs["cls_logits"], outputs["bbox_regression"]
    centred = outputs["bbox_ctrness"] if fcos else []
    if not (
        _is_usual(self, self.topk_candidates)
        and together(*logits, *deltas, *centred, *(level for image in anchors for level in image))
        and tensors.are_sizes(sizes, len(anchors))
        and all(level.dim() == 3 and level.numel() and len(level) == len(anchors) for level in logits)
        and len({level.shape[2] for level in logits}) == 1
    ):
        return _why_not(self, self.topk_candidates)
    batch, classes, levels = len(anchors), logits[0].shape[2], [level.shape[1] for level in logits]
    shapes = [[level.shape for level in each] for each in (deltas, centred, *anchors)]
    needed = [[(batch, n, 4) for n in levels], [(batch, n, 1) for n in levels if fcos]]
    if shapes != needed + [[(n, 4) for n in levels]] * batch:
        return "the head's outputs do not match the anchors"

    centres = torch.cat(centred, dim=1).sigmoid() if fcos else None
    best = torch.cat([level.detach().amax(dim=2) for level in logits], dim=1)
    best = best if centres is None else best.sigmoid() * centres.detach()[..., 0]
    top, rows, counts = candidates.best_of_each(best.split(levels, dim=1), _needed(self, best, levels, fcos))
    scores = torch.cat(
        [pick(*each) for each in zip(logits, rows.split(counts, dim=1), strict=True)], 1
    ).sigmoid()
    rows = rows + upload(np.repeat(tensors.starts(levels), counts), rows.device)
    scores = scores if centres is None else scores * pick(centres, rows)

    pairs = scores.detach().flatten(1).split([count * classes for count in counts], dim=1)
    _, places, taken = candidates.best_of_each(pairs, [self.topk_candidates] * len(levels))
    places += upload(np.repeat(tensors.starts(counts) * classes, taken), rows.device)
    scores, rows = scores.flatten(1).gather(1, places), rows.gather(1, places // classes)
    codes = pick(torch.cat(deltas, dim=1), rows)
    chosen = pick(torch.cat([level for image in anchors for level in image]).view(batch, -1, 4), rows)
    boxes = (
        self.box_coder.decode(codes, chosen) if fcos else candidates.decoded(self.box_coder, codes, chosen)
    )
    scores = scores.sqrt() if fcos else scores
    *found, lengths = _suppressed(self, candidates.clipped(boxes, sizes), scores, places % classes)
    # A NaN takes the place of a real score in `topk`, whereas torchvision's threshold drops it first.
    if min(counted := lengths.masked_fill_(top.isnan().any(), -1).tolist()) < 0:
        return "a score is NaN"
    return _records(found, counted)


def ssd(self: Any, outputs: Any, anchors: list[Tensor], sizes: Sizes) -> Records | str:
    logits, deltas = outputs["cls_logits"], outputs["bbox_regression"]
    if not (
        _is_usual(self, self.topk_candidates)
        and together(logits, deltas, *anchors)
        and tensors.alike(*anchors)
        and tensors.are_sizes(sizes, len(anchors))
        and deltas.shape == (len(anchors), *anchors[0].shape) == (*logits.shape[:-1], 4)
        and logits[..., 1:].numel()
    ):
        return _why_not(self, self.topk_candidates)
    boxes = candidates.clipped(candidates.decoded(self.box_coder, deltas, torch.stack(anchors)), sizes)
    scores = logits.softmax(dim=2)[..., 1:].mT
    scores = torch.where(scores > self.score_thresh, scores, DROPPED)
    scores, rows = scores.topk(min(self.topk_candidates, scores.shape[2]))
    labels = torch.arange(1, logits.shape[2], device=rows.device)[:, None].expand(rows.shape[1:]).flatten()
    *found, counts = _suppressed(self, pick(boxes, rows.flatten(1)), scores.flatten(1), labels)
    return _records(found, counts.tolist())
