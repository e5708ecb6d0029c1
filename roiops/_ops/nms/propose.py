"""The proposal stage of a region proposal network."""

from collections.abc import Sequence

import torch
from torch import Tensor

from roiops._ops.nms import nms
from roiops._runtime import checks, native
from roiops._runtime.native import dense, work_dtype
from roiops._runtime.registry import register


def propose(
    anchors: Tensor,
    scores: Tensor,
    deltas: Tensor,
    image_sizes: Tensor,
    pre_nms: int,
    post_nms: int,
    iou_threshold: float = 0.7,
    min_size: float = 0.0,
    level_sizes: list[int] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """For each image: take the best anchors, decode and clip them, drop the small boxes, and run NMS.

    The shapes are fixed, there is no host-device sync, and no result has a gradient.

    Args:
        anchors: `[N, 4]`, level after level.
        scores: `[B, N]`. The lower index wins a tie, and NaN comes last.
        deltas: `[B, N, 4]`, as `decode_boxes` takes them with weights of 1.
        image_sizes: `[B, 2]` as height and width, on the same device.
        pre_nms: the anchors to take from each level.
        post_nms: the boxes to keep of all levels together.
        min_size: a box with a shorter side is dropped.
        level_sizes: the anchors in each level. NMS compares boxes within a level only.

    Returns:
        Boxes `[B, post_nms, 4]` and their scores `[B, post_nms]`, by falling score and padded with 0,
        and each image's count `[B]`.
    """
    arguments = (anchors, scores, deltas, image_sizes, pre_nms, post_nms, iou_threshold, min_size)
    if torch.jit.is_scripting():
        return torch.ops.roiops.propose(*arguments, level_sizes)
    if torch.jit.is_tracing() and level_sizes is not None:
        sizes = [size if isinstance(size, Tensor) else torch.tensor(size) for size in level_sizes]
        return _traced(*arguments[:4], (pre_nms, post_nms, float(iou_threshold), float(min_size)), sizes)
    return _op(*arguments, level_sizes)


@torch.jit.script_if_tracing
def _traced(
    anchors: Tensor,
    scores: Tensor,
    deltas: Tensor,
    image_sizes: Tensor,
    settings: tuple[int, int, float, float],
    level_sizes: list[Tensor],
) -> tuple[Tensor, Tensor, Tensor]:
    """torch.jit.trace cannot pass traced sizes as a list of symbolic integers, but scripted code can."""
    sizes = [int(size) for size in level_sizes]
    return torch.ops.roiops.propose(anchors, scores, deltas, image_sizes, *settings, sizes)


def _outputs(
    anchors: Tensor, scores: Tensor, deltas: Tensor, image_sizes: Tensor, _: int, post_nms: int, *__: object
) -> tuple[Tensor, Tensor, Tensor]:
    checks.check_boxes("anchors", anchors)
    checks.check_shape("scores", scores, ["B", anchors.shape[0]], ", one for each image and anchor")
    checks.check_floats("scores", scores)
    images = scores.shape[0]
    checks.check_shape("deltas", deltas, [*scores.shape, 4])
    checks.check_shape("image_sizes", image_sizes, [images, 2], " as (height, width)")
    for name, tensor in (("anchors", anchors), ("deltas", deltas), ("image_sizes", image_sizes)):
        checks.check_same_device(name, tensor, "scores", scores)
    return (
        scores.new_empty((images, post_nms, 4), dtype=work_dtype(anchors, deltas)),
        scores.new_empty((images, post_nms)),
        scores.new_empty(images, dtype=torch.int64),
    )


def check_proposal_settings(pre_nms: int, post_nms: int, iou_threshold: float, min_size: float) -> None:
    nms.check_settings(iou_threshold)
    for name, value in (("pre_nms", pre_nms), ("post_nms", post_nms), ("min_size", min_size)):
        if not value >= 0:
            raise ValueError(f"{name} must be 0 or more, got {value}")
    checks.check_at_most("post_nms", post_nms, checks.MAX_BOXES)


def _propose(
    anchors: Tensor,
    scores: Tensor,
    deltas: Tensor,
    image_sizes: Tensor,
    pre_nms: int,
    post_nms: int,
    iou_threshold: float,
    min_size: float,
    level_sizes: Sequence[int] | None,
) -> tuple[Tensor, Tensor, Tensor]:
    check_proposal_settings(pre_nms, post_nms, iou_threshold, min_size)
    checks.check_boxes("anchors", anchors)
    count, limit = anchors.shape[0], native.core.max_levels
    sizes = [count] if level_sizes is None else level_sizes
    if not 1 <= len(sizes) <= limit or min(sizes) < 0 or sum(sizes) != count:
        raise ValueError(
            f"level_sizes must be 1 to {limit} counts that add up to {count} anchors, got {sizes}"
        )
    boxes, out_scores, counts = _outputs(anchors, scores, deltas, image_sizes, pre_nms, post_nms)
    if scores.numel() == 0 or pre_nms == 0 or post_nms == 0:
        return boxes.zero_(), out_scores.zero_(), counts.zero_()

    dtype, score_dtype = boxes.dtype, work_dtype(scores)
    values = out_scores if scores.dtype == score_dtype else torch.empty_like(out_scores, dtype=score_dtype)
    native.core.propose(
        anchors=dense(anchors, dtype),
        scores=dense(scores, score_dtype),
        deltas=dense(deltas, dtype),
        image_sizes=dense(image_sizes, dtype),
        level_sizes=sizes,
        pre_nms=pre_nms,
        iou_threshold=iou_threshold,
        min_size=min_size,
        out_boxes=boxes,
        out_scores=values,
        counts=counts,
    )
    return boxes, dense(values, scores.dtype), counts


_op = register(
    "propose(Tensor anchors, Tensor scores, Tensor deltas, Tensor image_sizes, SymInt pre_nms,"
    " SymInt post_nms, float iou_threshold, float min_size, SymInt[]? level_sizes)"
    " -> (Tensor, Tensor, Tensor)",
    kernel=_propose,
    outputs=_outputs,
)
