"""Boxes as deltas from anchors, and back."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from roiops._runtime import checks, native, onnx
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
    in_fours = (len(shape) == 2 and shape[1] % 4 == 0) or (len(shape) == 3 and shape[2] == 4)
    if not in_fours or checks.differ(shape[0], anchors.shape[0]):
        needed = f"[N, 4], [N, K, 4] or [N, 4K] for N = {anchors.shape[0]} anchors"
        raise ValueError(f"{name} must be {needed}, got {list(shape)}")
    checks.check_real(name, values)
    checks.check_beside("anchors", anchors, name, values)
    if len(weights) != 4:
        raise ValueError(f"weights must be four numbers, for (dx, dy, dw, dh), got {weights}")
    return values.new_empty(shape, dtype=work_dtype(values, anchors))


def _code(name: str, values: Tensor, anchors: Tensor, weights: Sequence[float]) -> Tensor:
    out = _output(name, values, anchors, weights)
    checks.check_positive("weights", weights)
    if out.numel():
        shape, anchors = (len(anchors), -1, 4), dense(anchors, out.dtype)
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


def _onnx_terms(values: Tensor, anchors: Tensor, weights: Sequence[float]) -> tuple[Tensor, ...]:
    """`values` as `[N, K, 4]`, the anchors' centres and sizes as `[N, 1, 2]`, and the weights.

    The references will not do here: torch 2.11 cannot take on a constant tensor at this stage.
    """
    checks.check_positive("weights", weights)
    dtype = work_dtype(values, anchors)
    values, anchors = values.to(dtype), anchors.to(dtype)[:, None]
    size, one = anchors[..., 2:] - anchors[..., :2], values.new_ones(1)
    factors = torch.cat([one * onnx.constant(weight, one) for weight in weights])
    return values.flatten(1).unflatten(1, (-1, 4)), anchors[..., :2] + size / 2, size, factors


def _onnx_encode(boxes: Tensor, anchors: Tensor, weights: Sequence[float]) -> Tensor:
    corners, anchor_centre, anchor_size, factors = _onnx_terms(boxes, anchors, weights)
    size = corners[..., 2:] - corners[..., :2]
    shift = (corners[..., :2] + size / 2 - anchor_centre) / anchor_size
    return (torch.cat([shift, (size / anchor_size).log()], dim=2) * factors).reshape(boxes.shape)


def onnx_decode(deltas: Tensor, anchors: Tensor, weights: Sequence[float]) -> Tensor:
    steps, anchor_centre, anchor_size, factors = _onnx_terms(deltas, anchors, weights)
    steps, most = steps / factors, onnx.constant(MAX_LOG_GROWTH, steps)
    centre = steps[..., :2] * anchor_size + anchor_centre
    reach = torch.where(steps[..., 2:] > most, most, steps[..., 2:]).exp() * anchor_size / 2
    return torch.cat([centre - reach, centre + reach], dim=2).reshape(deltas.shape)


_encode_op = register(
    "encode_boxes(Tensor boxes, Tensor anchors, float[] weights) -> Tensor",
    kernel=partial(_code, "boxes"),
    outputs=partial(_output, "boxes"),
    onnx=_onnx_encode,
)
_decode_op = register(
    "decode_boxes(Tensor deltas, Tensor anchors, float[] weights) -> Tensor",
    kernel=partial(_code, "deltas"),
    outputs=partial(_output, "deltas"),
    onnx=onnx_decode,
    gradient=_decode_gradient,
    differentiable=["deltas"],
)
