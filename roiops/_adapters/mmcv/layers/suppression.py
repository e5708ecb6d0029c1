"""mmcv's `batched_nms`, with no shift of coordinates and no loop over the classes."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from roiops._adapters.mmcv.conventions import continuous, rotated_boxes, soften
from roiops._adapters.serving import together
from roiops._ops.nms import nms as _nms
from roiops._ops.nms import nms_rotated as _nms_rotated

MODULE = "mmcv.ops.nms"
# For each of mmcv's functions: the columns of a box, and its options with their defaults.
_KINDS: dict[str, tuple[int, dict[str, Any]]] = {
    "nms": (4, {"iou_threshold": -1, "offset": 0, "score_threshold": 0}),
    "soft_nms": (4, {"iou_threshold": 0.3, "sigma": 0.5, "min_score": 1e-3, "method": "linear", "offset": 0}),
    "nms_rotated": (5, {"iou_threshold": -1, "clockwise": True}),
}


def batched_nms(
    boxes: Tensor, scores: Tensor, idxs: Tensor, nms_cfg: Any, class_agnostic: bool
) -> tuple[Tensor, Tensor] | str:
    if not (
        isinstance(nms_cfg, Mapping) and together(boxes, scores, idxs) and boxes.dim() == 2 and len(boxes)
    ):
        return "there are no boxes or no nms_cfg, or the tensors are on different devices"
    given = dict(nms_cfg)
    if (kind := _kind(given.pop("type", "nms"))) is None:
        return "the type is not nms, soft_nms or nms_rotated"
    # From `split_thr` boxes on, mmcv goes class by class, even if told not to, and applies `max_num` itself.
    split = len(boxes) >= given.pop("split_thr", 10_000)
    classes = None if given.pop("class_agnostic", class_agnostic) and not split else idxs
    max_num = given.pop("max_num", -1) if split or kind == "nms" else -1
    columns, defaults = _KINDS[kind]
    options, most = {**defaults, **given}, max_num if max_num > 0 else None
    if not (
        options.keys() == defaults.keys()
        and boxes.shape[1] == columns
        and scores.shape == idxs.shape == boxes.shape[:1]
        and options["iou_threshold"] >= 0
        and options.get("offset", 0) in (0, 1)
    ):
        return "nms_cfg has an option or a value that we do not take, or the shapes do not match"
    if kind == "soft_nms":
        # Class by class, mmcv would keep each one's best box even below `min_score`.
        if options["method"] not in ("linear", "gaussian") or (split and scores.min() < options["min_score"]):
            return "soft_nms has another method, or goes class by class with scores below min_score"
        keep, new_scores = (each[:most] for each in soften(boxes, scores, classes, **options))
        return torch.cat([boxes[keep], new_scores[:, None].to(boxes.dtype)], dim=1), keep
    threshold = float(options["iou_threshold"])
    if kind == "nms_rotated":
        rotated = rotated_boxes(boxes.detach(), options["clockwise"])
        if classes is None:
            keep = _nms_rotated.nms_rotated(rotated, scores, threshold, most)
        else:
            keep = _nms_rotated.batched_nms_rotated(rotated, scores, classes, threshold, most)
    else:
        keep = _hard(
            continuous(boxes, options["offset"]), scores, classes, threshold, most, options["score_threshold"]
        )
    return torch.cat([boxes[keep], scores[keep, None]], dim=1), keep


def _kind(given: Any) -> str | None:
    """A config names the function or holds it."""
    names = vars(sys.modules[MODULE])
    return next((name for name in _KINDS if given == name or given is names[name]), None)


def _hard(
    boxes: Tensor, scores: Tensor, classes: Tensor | None, threshold: float, most: int | None, least: float
) -> Tensor:
    if least > 0:
        rows = (scores > least).nonzero()[:, 0]
        return rows[
            _hard(boxes[rows], scores[rows], None if classes is None else classes[rows], threshold, most, 0)
        ]
    if classes is None:
        return _nms.nms(boxes, scores, threshold, most)
    return _nms.batched_nms(boxes, scores, classes, threshold, most)
