"""Box coding. In half precision torchvision rounds at every step, so `BoxCoder` then keeps its own code."""

from typing import Any

import torch
from torch import Tensor

from roiops._adapters.serving import are_boxes, needs_grad, together
from roiops._adapters.torchvision.detection import tensors
from roiops._ops.boxes.coding import MAX_LOG_GROWTH, decode_boxes, encode_boxes

_BAD_WEIGHTS = "the coder's weights are not four positive numbers"


def _weights(coder: Any) -> Any:
    weights = coder.weights
    usual = isinstance(weights, (list, tuple)) and len(weights) == 4 and tensors.are_numbers(*weights)
    return tuple(map(float, weights)) if usual and all(1e-30 < each < 1e30 for each in weights) else None


def _fit(values: Tensor, anchors: Tensor) -> bool:
    return (
        together(values, anchors)
        and are_boxes(anchors)
        and not needs_grad(anchors)
        and values.dtype in tensors.FULL
        and values.dim() == 2
        and len(values) == len(anchors)
    )


def _why_not(values: Tensor, anchors: Tensor) -> str:
    for tensor in (values, anchors):
        if tensor.dtype not in tensors.FULL:
            return f"a tensor is {tensor.dtype}, in which torchvision rounds at every step"
    return "the anchors need a gradient" if needs_grad(anchors) else "the shapes or devices do not match"


def encode(self: Any, boxes: Tensor, anchors: Tensor) -> Tensor | str:
    if not (_fit(boxes, anchors) and boxes.shape[1] == 4 and anchors.dtype in tensors.FULL):
        return _why_not(boxes, anchors)
    if needs_grad(boxes):
        return "the boxes need a gradient"
    return encode_boxes(boxes, anchors, weights) if (weights := _weights(self)) else _BAD_WEIGHTS


def _has_our_cap(coder: Any) -> bool:
    return tensors.are_numbers(coder.bbox_xform_clip) and coder.bbox_xform_clip == MAX_LOG_GROWTH


def decode(self: Any, deltas: Tensor, anchors: Tensor) -> Tensor | str:
    if not (_fit(deltas, anchors) and deltas.shape[1] % 4 == 0 and _has_our_cap(self)):
        return _why_not(deltas, anchors) if _has_our_cap(self) else "the coder has another bbox_xform_clip"
    return (
        decode_boxes(deltas, anchors.to(deltas.dtype), weights)
        if (weights := _weights(self))
        else _BAD_WEIGHTS
    )


def is_unweighted(coder: Any) -> bool:
    """Whether it decodes as `propose` does."""
    return _weights(coder) == (1, 1, 1, 1) and _has_our_cap(coder)


def decode_distances(self: Any, distances: Tensor, anchors: Tensor) -> Tensor | str:
    """FCOS's code is how far each side of a box is from its anchor's centre."""
    if not (together(distances, anchors) and distances.shape == anchors.shape and anchors.shape[-1:] == (4,)):
        return "the distances and the anchors differ in shape or device"
    low, high = anchors.to(distances.dtype).chunk(2, dim=-1)
    centres, reach = (low + high) / 2, distances.unflatten(-1, (2, 2))
    before, after = (reach * (high - low)[..., None, :] if self.normalize_by_size else reach).unbind(-2)
    return torch.cat([centres - before, centres + after], dim=-1)
