"""Overlap, matching, anchors and box coding."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from roiops.reference._rotated import box_iou_rotated, centred
from roiops.reference._shared import pair, work


def _corners(boxes: Tensor, fmt: str) -> Tensor:
    if fmt == "xyxy":
        return boxes
    before = {"xywh": 0.0, "cxcywh": 0.5}[fmt] * boxes[..., 2:]
    return torch.cat([boxes[..., :2] - before, boxes[..., :2] + (boxes[..., 2:] - before)], dim=-1)


def _area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]).clamp(min=0) * (boxes[..., 3] - boxes[..., 1]).clamp(min=0)


def _proper_or_point(boxes: Tensor) -> Tensor:
    area = _area(boxes.detach())
    return torch.where(((area > 0) & area.isfinite())[..., None], boxes, 0)


def box_iou(boxes1: Tensor, boxes2: Tensor, fmt: str = "xyxy") -> Tensor:
    if fmt in ("cxcywhr", "xywhr", "xyxyxyxy"):
        return box_iou_rotated(centred(boxes1, fmt), centred(boxes2, fmt)).to(work(boxes1, boxes2))
    first, second = (
        _proper_or_point(_corners(boxes.to(work(boxes1, boxes2)), fmt)) for boxes in (boxes1, boxes2)
    )
    first, second = first.unsqueeze(-2), second.unsqueeze(-3)
    shared = _area(torch.cat([first.maximum(second)[..., :2], first.minimum(second)[..., 2:]], dim=-1))
    return torch.where(
        shared > 0, shared / torch.where(shared > 0, _area(first) + _area(second) - shared, 1), 0
    )


def match_boxes(boxes: Tensor, truth: Tensor, low: float, high: float, keep_best: bool = False) -> Tensor:
    if len(boxes) == 0 or len(truth) == 0:
        return boxes.new_full((len(boxes),), -1, dtype=torch.int64)
    iou = box_iou(truth, boxes)
    overlap, index = iou.max(dim=0)
    matched = overlap >= high
    if keep_best:
        matched |= ((iou == iou.amax(dim=1, keepdim=True)) & (iou > 0)).any(dim=0)
    return torch.where(matched, index, torch.where(overlap < low, -1, -2))


def grid_anchors(
    base: Tensor, grid_size: int | Sequence[int], stride: float | Sequence[float], offset: float = 0.0
) -> Tensor:
    down, across = (
        (torch.arange(cells, dtype=torch.float32, device=base.device) + offset) * step
        for cells, step in zip(pair(grid_size), pair(stride), strict=True)
    )
    y, x = torch.meshgrid(down, across, indexing="ij")
    return (torch.stack([x, y, x, y], dim=-1)[:, :, None] + base.detach().float()).reshape(-1, 4)


def _centre_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    size = boxes[..., 2:] - boxes[..., :2]
    return boxes[..., :2] + size / 2, size


def _in_fours(values: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
    """`values` as `[N, K, 4]` and `anchors` as `[N, 1, 4]`, in the working precision."""
    dtype = work(values, anchors)
    return values.to(dtype).flatten(1).unflatten(1, (-1, 4)), anchors.detach().to(dtype)[:, None]


def encode_boxes(boxes: Tensor, anchors: Tensor, weights: Sequence[float] = (1, 1, 1, 1)) -> Tensor:
    (centre, size), (anchor_centre, anchor_size) = map(_centre_and_size, _in_fours(boxes.detach(), anchors))
    deltas = torch.cat([(centre - anchor_centre) / anchor_size, (size / anchor_size).log()], dim=-1)
    return (deltas * deltas.new_tensor(weights)).reshape(boxes.shape)


def decode_boxes(deltas: Tensor, anchors: Tensor, weights: Sequence[float] = (1, 1, 1, 1)) -> Tensor:
    steps, anchors = _in_fours(deltas, anchors)
    steps = steps / steps.new_tensor(weights)
    anchor_centre, anchor_size = _centre_and_size(anchors)
    centre = steps[..., :2] * anchor_size + anchor_centre
    reach = steps[..., 2:].clamp(max=math.log(1000 / 16)).exp() * anchor_size / 2
    return torch.cat([centre - reach, centre + reach], dim=-1).reshape(deltas.shape)
