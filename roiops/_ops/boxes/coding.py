"""Boxes as deltas from anchors, and back."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from roiops._runtime import checks, native
from roiops._runtime.native import dense, work_dtype
from roiops._runtime.registry import Function, register
from roiops._runtime.transforms import attach

MAX_LOG_GROWTH = math.log(1000 / 16)


def encode_boxes(
    boxes: Tensor, anchors: Tensor, weights: tuple[float, float, float, float] = (1.0, 1.0, 1.0, 1.0)
) -> Tensor:
    """The deltas `(dx, dy, dw, dh)`, times `weights`, that take `anchors` to `boxes`. All are `[N, 4]`."""
    if torch.jit.is_scripting():
        return torch.ops.roiops.encode_boxes(boxes, anchors, weights)
    return _encode_op(boxes, anchors, weights)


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
    if torch.jit.is_scripting():
        return torch.ops.roiops.decode_boxes(deltas, anchors, weights)
    return _decode_op(deltas, anchors, weights)


def _output(name: str, values: Tensor, anchors: Tensor, weights: Sequence[float]) -> Tensor:
    checks.check_boxes("anchors", anchors)
    shape = values.shape
    whole_boxes = (len(shape) == 2 and shape[1] % 4 == 0) or (len(shape) == 3 and shape[2] == 4)
    if not whole_boxes or checks.sizes_differ(shape[0], anchors.shape[0]):
        needed = f"[N, 4], [N, K, 4] or [N, 4K] for N = {anchors.shape[0]} anchors"
        raise ValueError(f"{name} must be {needed}, got {list(shape)}")
    checks.check_real(name, values)
    checks.check_count(name, values.numel() // 4)
    checks.check_same_device("anchors", anchors, name, values)
    if len(weights) != 4:
        raise ValueError(f"weights must be four numbers, for (dx, dy, dw, dh), got {weights}")
    return values.new_empty(shape, dtype=work_dtype(values, anchors))


def _code(name: str, values: Tensor, anchors: Tensor, weights: Sequence[float]) -> Tensor:
    out = _output(name, values, anchors, weights)
    checks.check_positive("weights", weights)
    if out.numel():
        shape, anchors = (anchors.shape[0], -1, 4), dense(anchors, out.dtype)
        values, decode = dense(values, out.dtype).view(shape), name == "deltas"
        native.core.code_boxes(
            values=values, anchors=anchors, weights=weights, decode=decode, out=out.view(shape)
        )
    return out


def _decode_gradient(compute: Function, deltas: Tensor, anchors: Tensor, weights: Sequence[float]) -> Tensor:
    def pull_back(grad: Tensor, deltas: Tensor, anchors: Tensor) -> list[Tensor]:
        shape = (anchors.shape[0], math.prod(deltas.shape[1:]) // 4, 4)
        corners, growth = grad.reshape(shape).unbind(2), deltas.reshape(shape).to(grad.dtype)
        anchors = anchors.detach().to(grad.dtype)
        shifts, stretches = [], []
        for axis in (0, 1):
            side, weight = (anchors[:, axis + 2] - anchors[:, axis])[:, None], weights[axis + 2]
            low, high, log_growth = corners[axis], corners[axis + 2], growth[..., axis + 2] / weight
            slope = log_growth.clamp(max=MAX_LOG_GROWTH).exp() * (log_growth <= MAX_LOG_GROWTH)
            shifts.append((low + high) * side / weights[axis])
            stretches.append((high - low) * slope * side / (2 * weight))
        return [torch.stack(shifts + stretches, dim=2).reshape(deltas.shape)]

    return attach([compute()], [deltas], [deltas, anchors], pull_back)[0]


_encode_op = register(
    "encode_boxes(Tensor boxes, Tensor anchors, float[] weights) -> Tensor",
    kernel=partial(_code, "boxes"),
    outputs=partial(_output, "boxes"),
)
_decode_op = register(
    "decode_boxes(Tensor deltas, Tensor anchors, float[] weights) -> Tensor",
    kernel=partial(_code, "deltas"),
    outputs=partial(_output, "deltas"),
    gradient=_decode_gradient,
    differentiable=["deltas"],
)
