"""Overlap and NMS of rotated boxes, by clipping polygons in float64."""

import torch
from torch import Tensor

from roiops.reference._shared import greedy, work


def _frames(boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Centres, the outward normals of the four edges, and each edge's distance from the centre."""
    boxes = boxes.double()
    proper = (
        (boxes[..., 2:4] > 0).all(-1) & boxes.isfinite().all(-1) & (boxes[..., 2] * boxes[..., 3]).isfinite()
    )
    boxes = torch.where(proper[..., None], boxes, 0)
    radians = boxes[..., 4].fmod(360).deg2rad()
    cos, sin = radians.cos(), radians.sin()
    normals = torch.stack([cos, -sin, sin, cos, -cos, sin, -sin, -cos], dim=-1).unflatten(-1, (4, 2))
    return boxes[..., None, :2], normals, torch.cat([boxes[..., 2:4], boxes[..., 2:4]], dim=-1) / 2


def _corners(normals: Tensor, distances: Tensor) -> Tensor:
    arms = normals * distances[..., None]
    return arms + arms.roll(-1, -2)


def _beyond(points: Tensor, normals: Tensor, distances: Tensor) -> Tensor:
    """`[..., points, edges]`: how far outside each edge each point lies."""
    return (points[..., None, :] * normals[..., None, :, :]).sum(-1) - distances[..., None, :]


def _clipped(points: Tensor, normal: Tensor, distance: Tensor) -> Tensor:
    """The polygon cut by one edge, with twice the points. Those outside move onto it, and add no area."""
    out = _beyond(points, normal, distance)
    following = out.roll(-1, -2)
    crosses = (out > 0) != (following > 0)
    crossing = points + (points.roll(-1, -2) - points) * (out / torch.where(crosses, out - following, 1))
    moved = torch.where(out > 0, points - out * normal, points)
    return torch.stack([moved, torch.where(crosses, crossing, moved)], dim=-2).flatten(-3, -2)


def box_iou_rotated(boxes1: Tensor, boxes2: Tensor, paired: bool = False, over: str = "union") -> Tensor:
    centre, normals, distances = _frames(boxes1 if paired else boxes1.unsqueeze(-2))
    other_centre, other_normals, other_distances = _frames(boxes2 if paired else boxes2.unsqueeze(-3))
    shift = other_centre - centre
    points = shift + _corners(other_normals, other_distances)
    # Two convex shapes are apart if one lies wholly outside an edge of the other.
    gap = torch.maximum(
        _beyond(points, normals, distances).amin(-2),
        _beyond(_corners(normals, distances) - shift, other_normals, other_distances).amin(-2),
    ).amax(-1)
    area, other_area = (4 * each[..., 0] * each[..., 1] for each in (distances, other_distances))
    meet = (gap < -4e-16 * (distances.sum(-1) + other_distances.sum(-1))) & (area > 0) & (other_area > 0)
    points = torch.where(meet[..., None, None], points, 0)
    for edge in range(4):
        points = _clipped(points, normals[..., edge : edge + 1, :], distances[..., edge : edge + 1])
    x, y = points.unbind(-1)
    shared = (x * y.roll(-1, -1) - y * x.roll(-1, -1)).sum(-1) / 2
    ratio = shared / torch.where(meet, {"union": area + other_area - shared, "first": area}[over], 1)
    ratio = ratio + (ratio.clamp(0, 1) - ratio).detach()  # only rounding takes it outside
    return torch.where(meet, ratio, 0).to(work(boxes1, boxes2))


def centred(boxes: Tensor, fmt: str) -> Tensor:
    """Boxes of a rotated format as float64 `"cxcywhr"`."""
    boxes = boxes.double()
    if fmt == "cxcywhr":
        return boxes
    if fmt == "xywhr":
        _, normals, distances = _frames(boxes)
        return torch.cat([boxes[..., :2] + _corners(normals, distances)[..., 0, :], boxes[..., 2:]], dim=-1)
    first, second, third, _ = torch.complex(boxes[..., ::2], boxes[..., 1::2]).unbind(-1)
    along, down = second - first, third - second
    across = 1j * along.sgn() * down.abs() * (down * along.conj()).imag.sign()
    centre = first + (along + across) / 2
    return torch.stack(
        [centre.real, centre.imag, along.abs(), across.abs(), -along.angle().rad2deg()], dim=-1
    )


def batched_nms_rotated(
    boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float, max_output: int | None = None
) -> Tensor:
    return greedy(box_iou_rotated, boxes, scores, idxs, iou_threshold, max_output)


def nms_rotated(boxes: Tensor, scores: Tensor, iou_threshold: float, max_output: int | None = None) -> Tensor:
    return batched_nms_rotated(boxes, scores, torch.zeros_like(scores), iou_threshold, max_output)
