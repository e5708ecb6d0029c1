"""A detector's last stage: the score threshold, NMS within each class, and the cut to the best few."""

import torch
from torch import Tensor

from roiops._ops.nms import nms
from roiops._runtime import checks, native
from roiops._runtime.registry import register


def select_detections(
    boxes: Tensor, scores: Tensor, iou_threshold: float, score_threshold: float | None, max_output: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For each image: NMS within each class, over the pairs of a box and a class that score high enough.

    The shapes are fixed, there is no host-device sync, and no result has a gradient.

    Args:
        boxes: `[B, N, 4]` as `(x1, y1, x2, y2)`, or `[B, N, K, 4]` if each class has its own.
        scores: `[B, N, K]`. The earlier row wins a tie, and then the earlier column.
        score_threshold: only pairs that score above it take part. With None, all do.
        max_output: the detections to keep of all classes together.

    Returns:
        Boxes `[B, max_output, 4]`, their scores and their int64 columns `[B, max_output]`, by falling score
        and padded with 0, and each image's count `[B]`.
    """
    if torch.jit.is_scripting():
        return torch.ops.roiops.select_detections(boxes, scores, iou_threshold, score_threshold, max_output)
    return _op(boxes, scores, iou_threshold, score_threshold, max_output)


def box_dtype(boxes: Tensor) -> torch.dtype:
    return boxes.dtype if boxes.is_floating_point() else torch.float32


def check_detections(boxes: Tensor, scores: Tensor) -> None:
    checks.check_shape("scores", scores, ["B", "N", "K"])
    checks.check_floats("scores", scores)
    images, rows, columns = scores.shape
    shape = [images, rows, columns, 4] if boxes.dim() > 3 else [images, rows, 4]
    checks.check_shape("boxes", boxes, shape, ": [B, N, 4] or [B, N, K, 4] for scores of [B, N, K]")
    checks.check_same_device("boxes", boxes, "scores", scores)
    checks.check_count("scores", rows * columns, "scores for each image")
    checks.check_count("boxes", rows)


def _outputs(
    boxes: Tensor, scores: Tensor, _: float, __: float | None, max_output: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    check_detections(boxes, scores)
    images = scores.shape[0]
    labels = scores.new_empty((images, max_output), dtype=torch.int64)
    return (
        boxes.new_empty((images, max_output, 4), dtype=box_dtype(boxes)),
        scores.new_empty((images, max_output)),
        labels,
        labels.new_empty(images),
    )


def _select(
    boxes: Tensor, scores: Tensor, iou_threshold: float, score_threshold: float | None, max_output: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    nms.check_settings(iou_threshold, max_output, score_threshold)
    checks.check_at_most("max_output", max_output, checks.MAX_BOXES)
    out_boxes, out_scores, labels, counts = _outputs(
        boxes, scores, iou_threshold, score_threshold, max_output
    )
    images, rows, columns = scores.shape
    if 0 in (images, rows, columns, max_output):
        return out_boxes.zero_(), out_scores.zero_(), labels.zero_(), counts.zero_()
    native.core.select_detections(
        boxes=boxes if boxes.dtype is out_boxes.dtype else boxes.to(out_boxes.dtype),
        scores=scores if 1 in (rows, columns, *scores.stride()[1:]) else scores.contiguous(),
        iou_threshold=iou_threshold,
        score_threshold=score_threshold,
        out_boxes=out_boxes,
        out_scores=out_scores,
        labels=labels,
        counts=counts,
    )
    return out_boxes, out_scores, labels, counts


_op = register(
    "select_detections(Tensor boxes, Tensor scores, float iou_threshold, float? score_threshold,"
    " SymInt max_output) -> (Tensor, Tensor, Tensor, Tensor)",
    kernel=_select,
    outputs=_outputs,
)
