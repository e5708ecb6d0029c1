"""Soft-NMS, which lowers the scores of overlapping boxes where NMS drops them."""

import torch
from torch import Tensor

from roiops._ops.nms import nms
from roiops._runtime import checks, native
from roiops._runtime.native import dense, work_dtype
from roiops._runtime.registry import register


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
    """Take the best remaining box and decay the others' scores, until none is above `score_threshold`.

    Args:
        boxes: `[N, 4]` as `(x1, y1, x2, y2)`. One that is empty, inverted or not finite overlaps nothing.
        scores: `[N]`. The lower index wins a tie, and NaN is never taken.
        method: `"linear"` multiplies a score by `1 - IoU` where the IoU is above `iou_threshold`.
            `"gaussian"` multiplies it by `exp(-IoU² / sigma)`.
        idxs: class ids `[N]`. A box decays only those of its class.
        max_output: stop after taking this many, of all classes together.

    Returns:
        The taken boxes' int64 indices, and their scores when taken, in that order.
    """
    arguments = (boxes, scores, iou_threshold, method, sigma, score_threshold, idxs, max_output)
    if torch.jit.is_scripting():
        return torch.ops.roiops.soft_nms(*arguments)
    return _op(*arguments)


def _score_dtype(boxes: Tensor, scores: Tensor) -> torch.dtype:
    return scores.dtype if scores.is_floating_point() else work_dtype(boxes)


def _soft_nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    method: str,
    sigma: float,
    score_threshold: float,
    idxs: Tensor | None = None,
    max_output: int | None = None,
) -> tuple[Tensor, Tensor]:
    nms.check_tensors(boxes, scores, idxs)
    nms.check_settings(iou_threshold, max_output, score_threshold)
    if method not in ("linear", "gaussian"):
        raise ValueError(f"method must be 'linear' or 'gaussian', got {method!r}")
    if gaussian := method == "gaussian":
        checks.check_positive("sigma", [sigma])
    count, dtype = boxes.shape[0], work_dtype(boxes, scores)
    limit = count if max_output is None else min(count, max_output)
    keep, new_scores = boxes.new_empty(limit, dtype=torch.int64), boxes.new_empty(limit, dtype=dtype)
    if limit:
        native.core.soft_nms(
            boxes=dense(boxes, dtype),
            scores=dense(scores, dtype),
            classes=None if idxs is None else nms.class_ids(idxs),
            gaussian=gaussian,
            iou_threshold=iou_threshold,
            sigma=sigma,
            score_threshold=score_threshold,
            keep=keep,
            new_scores=new_scores,
            count=(kept := keep.new_empty(())),
        )
        limit = int(kept)  # the only host-device sync
    return keep.resize_(limit), dense(new_scores.resize_(limit), _score_dtype(boxes, scores))


def _outputs(boxes: Tensor, scores: Tensor, *settings: Tensor | None) -> tuple[Tensor, Tensor]:
    nms.check_tensors(boxes, scores, settings[4] if len(settings) > 4 else None)
    keep = boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)
    return keep, torch.empty_like(keep, dtype=_score_dtype(boxes, scores))


_op = register(
    "soft_nms(Tensor boxes, Tensor scores, float iou_threshold, str method, float sigma,"
    " float score_threshold, Tensor? idxs=None, SymInt? max_output=None) -> (Tensor, Tensor)",
    kernel=_soft_nms,
    outputs=_outputs,
    tags=nms.DYNAMIC_LENGTH,
)
