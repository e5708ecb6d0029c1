"""The one compiled step of mmcv's differentiable IoU. It runs where a user has changed the other steps."""

import math

import torch
from torch import Tensor

from roiops._adapters.mmcv.conventions import working

_CORNERS = 8  # of both boxes, and the most that their overlap has


def diff_iou_rotated_sort_vertices_forward(vertices: Tensor, mask: Tensor, num_valid: Tensor) -> Tensor:
    """The indices of each overlap's vertices by angle, then of the first again, then padding.

    Args:
        vertices: `[B, N, 24, 2]` around their mean: both boxes' corners, then where their edges cross.
        mask: which of them belong to the overlap.

    Returns:
        int32 `[B, N, 9]`. The padding is a crossing that does not exist, which the caller has set to 0.
    """
    points, count = working(vertices), num_valid[..., None].long()
    angles = torch.atan2(points[..., 1], points[..., 0]) % math.tau
    order = angles.masked_fill(~mask, math.inf).argsort(dim=-1, stable=True)
    # Where edges nearly coincide, rounding lets in more vertices than there is room for.
    for _ in range(int(count.max()) - _CORNERS if count.numel() else 0):
        order, count = _without_flattest(points, order, count), count - (count > _CORNERS).long()
    place = torch.arange(_CORNERS + 1, device=order.device)
    ring = torch.where(place < count, order[..., : _CORNERS + 1], order[..., :1])
    padding = _CORNERS + mask[..., _CORNERS:].int().argmin(dim=-1, keepdim=True)
    return torch.where((place <= count) & (count >= 3), ring, padding).int()


def _without_flattest(points: Tensor, order: Tensor, count: Tensor) -> Tensor:
    """Drops from each polygon with too many vertices the one that adds least to its area."""
    place, sides = torch.arange(order.shape[-1], device=order.device), count.clamp(min=1)
    before, here, after = (
        points.take_along_dim(order.gather(-1, (place + step) % sides)[..., None], dim=-2)
        for step in (-1, 0, 1)
    )
    into, out = here - before, after - here
    adds = (into[..., 0] * out[..., 1] - into[..., 1] * out[..., 0]).abs()
    flattest = adds.masked_fill(place >= count, math.inf).argmin(dim=-1, keepdim=True)
    return torch.where((count > _CORNERS) & (place >= flattest), order.roll(-1, dims=-1), order)
