"""`MaxIoUAssigner` without the matrix of all IoUs, and without its loop over the true boxes."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from roiops._adapters import reasons
from roiops._adapters.serving import needs_grad, together
from roiops._ops.boxes.box_iou import box_iou
from roiops._ops.boxes.match_boxes import match_with_overlaps

MODULE = "mmdet.models.task_modules.assigners.max_iou_assigner"
CALCULATORS = "mmdet.models.task_modules.assigners.iou2d_calculator"


def assign(self: Any, pred_instances: Any, gt_instances: Any, gt_instances_ignore: Any, **kwargs: Any) -> Any:
    """`gpu_assign_thr` only saves the memory of the matrix, so it has nothing to do here."""
    if not _usual_settings(self):
        return "it has an fp16 IoU calculator, perm_repeat_gt_cfg or unusual thresholds"
    as_tensor = sys.modules[CALCULATORS].get_box_tensor
    boxes, truth, labels = (
        as_tensor(pred_instances.priors),
        as_tensor(gt_instances.bboxes),
        gt_instances.labels,
    )
    if not _usual_input(boxes, truth, labels):
        return reasons.of_tensors([boxes, truth, labels]) or _why_not(boxes, truth)
    boxes, truth = boxes[:, :4], truth[:, :4]
    ignore = None if gt_instances_ignore is None else gt_instances_ignore.bboxes
    if self.ignore_iof_thr > 0 and ignore is not None and ignore.numel():
        if self.ignore_wrt_candidates:
            covered = self.iou_calculator(boxes, ignore, mode="iof").amax(dim=1)
        else:
            covered = self.iou_calculator(ignore, boxes, mode="iof").amax(dim=0)
        rows = (~(covered > self.ignore_iof_thr)).nonzero()[:, 0]
        if not len(rows):
            return "every box lies in an ignored region"
        numbers, overlaps = (
            found.new_full((len(boxes),), -1).index_copy_(0, rows, found)
            for found in _match(self, boxes[rows], truth)
        )
    else:
        numbers, overlaps = _match(self, boxes, truth)
    return sys.modules[MODULE].AssignResult(
        num_gts=len(truth),
        gt_inds=numbers,
        max_overlaps=overlaps,
        labels=pad(labels, (2, 0), value=-1).index_select(0, numbers + 1),
    )


def _negative_range(assigner: Any) -> tuple[float, float] | None:
    """MMDetection finds no negatives with a threshold of any other type."""
    threshold = assigner.neg_iou_thr
    if isinstance(threshold, float):
        return 0.0, threshold
    return threshold if isinstance(threshold, tuple) and len(threshold) == 2 else None


def _usual_settings(assigner: Any) -> bool:
    return (
        assigner.iou_calculator.dtype != "fp16"
        and getattr(assigner, "perm_repeat_gt_cfg", None) is None
        and (negative := _negative_range(assigner)) is not None
        and negative[0] >= 0
        and assigner.pos_iou_thr >= 0
    )


def _usual_input(boxes: Tensor, truth: Tensor, labels: Tensor) -> bool:
    return (
        together(boxes, truth, labels)
        and boxes.dtype is truth.dtype
        and boxes.dtype in (torch.float32, torch.float64)
        and all(each.dim() == 2 and len(each) and each.shape[1] in (4, 5) for each in (boxes, truth))
        and not needs_grad(boxes, truth)
        and (labels.dtype, labels.shape) == (torch.int64, truth.shape[:1])
    )


def _why_not(boxes: Tensor, truth: Tensor) -> str:
    if not (len(boxes) and len(truth)):
        return "the image has no ground-truth box, or no box to assign"
    if boxes.dtype is not truth.dtype or boxes.itemsize < 4:
        return f"the boxes are {boxes.dtype} and the ground truth is {truth.dtype}"
    return "the boxes need a gradient or are not upright, or the labels are not int64"


def _match(assigner: Any, boxes: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    """For each box, its true box counted from 1 (0 for a negative, -1 to ignore it), and its best IoU."""
    high, claiming = float(assigner.pos_iou_thr), bool(assigner.match_low_quality)
    matches, overlaps = match_with_overlaps(boxes, truth, high, high, claiming)
    least, most = _negative_range(assigner) or (0.0, 0.0)
    negative = overlaps < most if least == 0 else (overlaps >= least) & (overlaps < most)
    numbers = torch.where(overlaps >= high, matches, negative.long().sub_(2)).add_(1)
    if not claiming:
        return numbers, overlaps
    # Each true box claims its best boxes, and the last claim holds. Those boxes are among the few that were
    # matched, except that a true box which overlaps nothing ties with all, of which box 0 is the first.
    matches[:1] = 0
    rows = (matches >= 0).nonzero()[:, 0]
    iou = box_iou(truth, boxes[rows])
    best, first = iou.max(dim=1, keepdim=True)
    claimants = torch.arange(1, len(truth) + 1, device=truth.device)[:, None] * (best >= assigner.min_pos_iou)
    if assigner.gt_max_assign_all:
        claims = (claimants * (iou == best)).amax(dim=0)
        if assigner.min_pos_iou <= 0:
            of_all = (claimants * (best == 0)).amax()
            numbers = torch.where(of_all > 0, of_all, numbers)
    else:
        claims = (claimants * (torch.arange(len(rows), device=rows.device) == first)).amax(dim=0)
    return numbers.index_copy_(0, rows, torch.where(claims > 0, claims, numbers[rows])), overlaps
