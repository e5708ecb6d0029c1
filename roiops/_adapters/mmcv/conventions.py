"""mmcv's boxes and thresholds in our terms."""

import numpy as np
import torch
from torch import Tensor

from roiops._adapters.replacement import NotServed
from roiops._ops.nms.nms import batched_nms, nms
from roiops._ops.nms.soft_nms import soft_nms
from roiops._runtime.native import work_dtype


def lacking(what: str) -> NotServed:
    error = NotServed(
        f"roiops stands in for mmcv's compiled ops, and does not have {what}. That needs an mmcv with "
        "its own compiled ops, which roiops.patch_mmcv() can still speed up"
    )
    error.reason = f"roiops does not have {what}"
    return error


def working(tensor: Tensor) -> Tensor:
    """`tensor` as a constant, in float32 or float64."""
    return tensor.detach().to(work_dtype(tensor))


def continuous(boxes: Tensor, offset: int) -> Tensor:
    """With an `offset` of 1, mmcv counts both end pixels of a box."""
    if not offset:
        return boxes
    boxes = working(boxes)
    return torch.cat([boxes[:, :2], boxes[:, 2:] + offset], dim=1)


def rotated_rois(rois: Tensor, clockwise: bool) -> Tensor:
    """Our angles are in degrees counter-clockwise, and mmcv's in radians."""
    rois = working(rois)
    degrees = rois[:, -1:].rad2deg()
    return torch.cat([rois[:, :-1], -degrees if clockwise else degrees], dim=1)


def rotated_boxes(boxes: Tensor, clockwise: bool = True) -> Tensor:
    """`[..., 5]` boxes as our IoU takes them, with their gradient. For mmcv two negative sides cancel."""
    centres, sides, radians = boxes.to(work_dtype(boxes)).split([2, 2, 1], dim=-1)
    degrees = radians.rad2deg()
    return torch.cat([centres, sides * sides[..., :1].sign(), -degrees if clockwise else degrees], dim=-1)


def _just_below(threshold: float, dtype: torch.dtype) -> float:
    """A value of `dtype` is above this if and only if it is `threshold` or more."""
    kind = np.float64 if dtype is torch.float64 else np.float32
    return float(np.nextafter(kind(threshold), kind(-np.inf)))


def soften(
    boxes: Tensor,
    scores: Tensor,
    classes: Tensor | None,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: str,
    offset: int,
) -> tuple[Tensor, Tensor]:
    """mmcv's Soft-NMS decays at an IoU equal to the threshold, and keeps a score equal to `min_score`."""
    boxes, scores, dtype = continuous(boxes, offset), working(scores), work_dtype(boxes, scores)
    above, least = max(_just_below(iou_threshold, dtype), 0.0), _just_below(min_score, dtype)
    if method != "naive":
        keep, new_scores = soft_nms(boxes, scores, above, method, sigma, least, classes)
    elif min_score > 0 and iou_threshold > 0:
        keep = nms(boxes, scores, above) if classes is None else batched_nms(boxes, scores, classes, above)
        keep = keep[scores[keep].to(dtype) > least]
        new_scores = scores[keep]
    else:
        raise lacking('softnms with method="naive" and a min_score or iou_threshold of 0 or less')
    if not len(keep):  # it takes the best box whatever its score
        new_scores, keep = scores.max(dim=0, keepdim=True)
    return keep, new_scores
