"""Overlap and delta coding of boxes."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from roiops import _checks, _native
from roiops._library import register
from roiops._native import DTYPES, address, dense, result_dtype

MAX_LOG_GROWTH = math.log(1000 / 16)


def box_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """The `[N, M]` intersection over union of `[N, 4]` and `[M, 4]` boxes, with no gradient.

    A box that is empty, inverted or not finite has IoU 0 with everything.
    """
    if not torch.jit.is_scripting():
        _checks.require_tensor("boxes1", boxes1)
        _checks.require_tensor("boxes2", boxes2)
    return torch.ops.roiops.box_iou(boxes1, boxes2)


def encode_boxes(
    boxes: Tensor, anchors: Tensor, weights: tuple[float, float, float, float] = (1.0, 1.0, 1.0, 1.0)
) -> Tensor:
    """The deltas `(dx, dy, dw, dh)`, times `weights`, that take `anchors` to `boxes`. All are `[N, 4]`."""
    if not torch.jit.is_scripting():
        _require_types("boxes", boxes, anchors, weights)
    return torch.ops.roiops.encode_boxes(boxes, anchors, weights)


def decode_boxes(
    deltas: Tensor, anchors: Tensor, weights: tuple[float, float, float, float] = (1.0, 1.0, 1.0, 1.0)
) -> Tensor:
    """Apply `deltas` to `anchors`, growing no side more than 1000 / 16 times.

    Args:
        deltas: `[N, 4]`, or `[N, K, 4]` or `[N, 4K]` for K boxes from each anchor. They get a gradient.
        anchors: `[N, 4]`.

    Returns:
        Boxes in the shape of `deltas`.
    """
    if not torch.jit.is_scripting():
        _require_types("deltas", deltas, anchors, weights)
    return torch.ops.roiops.decode_boxes(deltas, anchors, weights)


def _require_types(name: str, values: Tensor, anchors: Tensor, weights: Sequence[float]) -> None:
    _checks.require_tensor(name, values)
    _checks.require_tensor("anchors", anchors)
    _checks.require_numbers("weights", weights)


def _check_iou(boxes1: Tensor, boxes2: Tensor) -> None:
    _checks.check_boxes("boxes1", boxes1)
    _checks.check_boxes("boxes2", boxes2)
    _checks.check_beside("boxes2", boxes2, "boxes1", boxes1)


def _box_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    _check_iou(boxes1, boxes2)
    dtype, shape = result_dtype(boxes1, boxes2), (boxes1.shape[0], boxes2.shape[0])
    first, second, out = (
        dense(boxes1, dtype),
        dense(boxes2, dtype),
        _native.output(shape, dtype, boxes1.device),
    )
    _native.run("box_iou", out, DTYPES[dtype], address(first), address(second), *shape, address(out))
    return out


def _fake_box_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    _check_iou(boxes1, boxes2)
    return boxes1.new_empty((boxes1.shape[0], boxes2.shape[0]), dtype=result_dtype(boxes1, boxes2))


def _coding_output(name: str, values: Tensor, anchors: Tensor, weights: Sequence[float]) -> Tensor:
    _checks.check_boxes("anchors", anchors)
    shape = values.shape
    in_fours = (len(shape) == 2 and shape[1] % 4 == 0) or (len(shape) == 3 and shape[2] == 4)
    if not in_fours or _checks.differ(shape[0], anchors.shape[0]):
        needed = f"[N, 4], [N, K, 4] or [N, 4K] for N = {anchors.shape[0]} anchors"
        raise ValueError(f"{name} must be {needed}, got {list(shape)}")
    _checks.check_real(name, values)
    _checks.check_beside("anchors", anchors, name, values)
    if len(weights) != 4:
        raise ValueError(f"weights must be four numbers, for (dx, dy, dw, dh), got {weights}")
    return values.new_empty(shape, dtype=result_dtype(values, anchors))


def _code(kernel: str, name: str, values: Tensor, anchors: Tensor, weights: Sequence[float]) -> Tensor:
    out = _coding_output(name, values, anchors, weights)
    _checks.check_positive("weights", weights)
    if rows := out.numel() // 4:
        values, anchors = dense(values, out.dtype), dense(anchors, out.dtype)
        sources = (address(values), address(anchors), rows, rows // anchors.shape[0])
        _native.run(kernel, out, DTYPES[out.dtype], *sources, weights, address(out))
    return out


class _Decode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, deltas: Tensor, anchors: Tensor, weights: Sequence[float]) -> Tensor:
        ctx.save_for_backward(deltas, anchors)
        ctx.weights = weights
        return torch.ops.roiops.decode_boxes(deltas, anchors, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        deltas, anchors = ctx.saved_tensors
        shape = (anchors.shape[0], math.prod(deltas.shape[1:]) // 4, 4)
        corners, growth = grad.reshape(shape), deltas.reshape(shape).to(grad.dtype)
        anchors = anchors.detach().to(grad.dtype)
        shifts, stretches = [], []
        for axis in (0, 1):
            side, weight = (anchors[:, axis + 2] - anchors[:, axis])[:, None], ctx.weights[axis + 2]
            low, high, log_growth = corners[..., axis], corners[..., axis + 2], growth[..., axis + 2] / weight
            slope = log_growth.clamp(max=MAX_LOG_GROWTH).exp() * (log_growth <= MAX_LOG_GROWTH)
            shifts.append((low + high) * side / ctx.weights[axis])
            stretches.append((high - low) * slope * side / (2 * weight))
        return torch.stack(shifts + stretches, dim=-1).reshape(deltas.shape).to(deltas.dtype), None, None


register("box_iou(Tensor boxes1, Tensor boxes2) -> Tensor", _box_iou, _fake_box_iou)
register(
    "encode_boxes(Tensor boxes, Tensor anchors, float[] weights) -> Tensor",
    partial(_code, "encode_boxes", "boxes"),
    partial(_coding_output, "boxes"),
)
register(
    "decode_boxes(Tensor deltas, Tensor anchors, float[] weights) -> Tensor",
    partial(_code, "decode_boxes", "deltas"),
    partial(_coding_output, "deltas"),
    _Decode.apply,
)
