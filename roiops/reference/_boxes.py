"""IoU, matching, anchors and box coding. Rotated IoU clips polygons in float64."""

import math
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from roiops.reference._shared import Calls, IntPair, SampleInputs, pair, work_dtype


def _corners(boxes: Tensor, fmt: str) -> Tensor:
    if fmt == "xyxy":
        return boxes
    before = {"xywh": 0.0, "cxcywh": 0.5}[fmt] * boxes[..., 2:]
    return torch.cat([boxes[..., :2] - before, boxes[..., :2] + (boxes[..., 2:] - before)], dim=-1)


def _area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]).clamp(min=0) * (boxes[..., 3] - boxes[..., 1]).clamp(min=0)


def _valid_or_point(boxes: Tensor) -> Tensor:
    area = _area(boxes.detach())
    return torch.where(((area > 0) & area.isfinite())[..., None], boxes, 0)


def box_iou(boxes1: Tensor, boxes2: Tensor, fmt: str = "xyxy") -> Tensor:
    if fmt in ("cxcywhr", "xywhr", "xyxyxyxy"):
        return box_iou_rotated(_as_cxcywhr(boxes1, fmt), _as_cxcywhr(boxes2, fmt)).to(
            work_dtype(boxes1, boxes2)
        )
    first, second = (
        _valid_or_point(_corners(boxes.to(work_dtype(boxes1, boxes2)), fmt)) for boxes in (boxes1, boxes2)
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
    base: Tensor, grid_size: IntPair, stride: float | Sequence[float], offset: float = 0.0
) -> Tensor:
    along_y, along_x = (
        (torch.arange(cells, dtype=torch.float32, device=base.device) + offset) * step
        for cells, step in zip(pair(grid_size), pair(stride), strict=True)
    )
    y, x = torch.meshgrid(along_y, along_x, indexing="ij")
    return (torch.stack([x, y, x, y], dim=-1)[:, :, None] + base.detach().float()).reshape(-1, 4)


def _centre_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    size = boxes[..., 2:] - boxes[..., :2]
    return boxes[..., :2] + size / 2, size


def _per_anchor(values: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
    """`values` as `[N, K, 4]` and `anchors` as `[N, 1, 4]`, in the working precision."""
    dtype = work_dtype(values, anchors)
    return values.to(dtype).flatten(1).unflatten(1, (-1, 4)), anchors.detach().to(dtype)[:, None]


def encode_boxes(boxes: Tensor, anchors: Tensor, weights: Sequence[float] = (1, 1, 1, 1)) -> Tensor:
    (centre, size), (anchor_centre, anchor_size) = map(_centre_and_size, _per_anchor(boxes.detach(), anchors))
    deltas = torch.cat([(centre - anchor_centre) / anchor_size, (size / anchor_size).log()], dim=-1)
    return (deltas * deltas.new_tensor(weights)).reshape(boxes.shape)


def decode_boxes(deltas: Tensor, anchors: Tensor, weights: Sequence[float] = (1, 1, 1, 1)) -> Tensor:
    steps, anchors = _per_anchor(deltas, anchors)
    steps = steps / steps.new_tensor(weights)
    anchor_centre, anchor_size = _centre_and_size(anchors)
    centre = steps[..., :2] * anchor_size + anchor_centre
    half_size = steps[..., 2:].clamp(max=math.log(1000 / 16)).exp() * anchor_size / 2
    return torch.cat([centre - half_size, centre + half_size], dim=-1).reshape(deltas.shape)


def _frames(boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Centres, the outward normals of the four edges, and each edge's distance from the centre."""
    boxes = boxes.double()
    valid = (
        (boxes[..., 2:4] > 0).all(-1) & boxes.isfinite().all(-1) & (boxes[..., 2] * boxes[..., 3]).isfinite()
    )
    boxes = torch.where(valid[..., None], boxes, 0)
    radians = boxes[..., 4].fmod(360).deg2rad()
    cos, sin = radians.cos(), radians.sin()
    normals = torch.stack([cos, -sin, sin, cos, -cos, sin, -sin, -cos], dim=-1).unflatten(-1, (4, 2))
    return boxes[..., None, :2], normals, torch.cat([boxes[..., 2:4], boxes[..., 2:4]], dim=-1) / 2


def _vertices(normals: Tensor, distances: Tensor) -> Tensor:
    arms = normals * distances[..., None]
    return arms + arms.roll(-1, -2)


def _outside(points: Tensor, normals: Tensor, distances: Tensor) -> Tensor:
    """`[..., points, edges]`: how far outside each edge each point lies."""
    return (points[..., None, :] * normals[..., None, :, :]).sum(-1) - distances[..., None, :]


def _clipped(points: Tensor, normal: Tensor, distance: Tensor) -> Tensor:
    """The polygon cut by one edge, with twice the points. Those outside move onto it, and add no area."""
    out = _outside(points, normal, distance)
    following = out.roll(-1, -2)
    crosses = (out > 0) != (following > 0)
    crossing = points + (points.roll(-1, -2) - points) * (out / torch.where(crosses, out - following, 1))
    moved = torch.where(out > 0, points - out * normal, points)
    return torch.stack([moved, torch.where(crosses, crossing, moved)], dim=-2).flatten(-3, -2)


def box_iou_rotated(boxes1: Tensor, boxes2: Tensor, paired: bool = False, over: str = "union") -> Tensor:
    centre, normals, distances = _frames(boxes1 if paired else boxes1.unsqueeze(-2))
    other_centre, other_normals, other_distances = _frames(boxes2 if paired else boxes2.unsqueeze(-3))
    shift = other_centre - centre
    points = shift + _vertices(other_normals, other_distances)
    # Two convex shapes are apart if one lies wholly outside an edge of the other.
    gap = torch.maximum(
        _outside(points, normals, distances).amin(-2),
        _outside(_vertices(normals, distances) - shift, other_normals, other_distances).amin(-2),
    ).amax(-1)
    area, other_area = (4 * each[..., 0] * each[..., 1] for each in (distances, other_distances))
    overlap = (gap < -4e-16 * (distances.sum(-1) + other_distances.sum(-1))) & (area > 0) & (other_area > 0)
    points = torch.where(overlap[..., None, None], points, 0)
    for edge in range(4):
        points = _clipped(points, normals[..., edge : edge + 1, :], distances[..., edge : edge + 1])
    x, y = points.unbind(-1)
    shared = (x * y.roll(-1, -1) - y * x.roll(-1, -1)).sum(-1) / 2
    ratio = shared / torch.where(overlap, {"union": area + other_area - shared, "first": area}[over], 1)
    ratio = ratio + (ratio.clamp(0, 1) - ratio).detach()  # only rounding takes it outside
    return torch.where(overlap, ratio, 0).to(work_dtype(boxes1, boxes2))


def _as_cxcywhr(boxes: Tensor, fmt: str) -> Tensor:
    """Boxes of a rotated format as float64 `"cxcywhr"`."""
    boxes = boxes.double()
    if fmt == "cxcywhr":
        return boxes
    if fmt == "xywhr":
        _, normals, distances = _frames(boxes)
        return torch.cat([boxes[..., :2] + _vertices(normals, distances)[..., 0, :], boxes[..., 2:]], dim=-1)
    first, second, third, _ = torch.complex(boxes[..., ::2], boxes[..., 1::2]).unbind(-1)
    first_side, second_side = second - first, third - second
    normal = 1j * first_side.sgn() * second_side.abs() * (second_side * first_side.conj()).imag.sign()
    centre = first + (first_side + normal) / 2
    return torch.stack(
        [centre.real, centre.imag, first_side.abs(), normal.abs(), -first_side.angle().rad2deg()], dim=-1
    )


def _sample_calls(roiops: ModuleType, given: SampleInputs) -> Calls:
    (boxes, others), (rotated, rotated_others), few = given.boxes, given.rotated, given.few
    weights = (10.0, 10.0, 5.0, 5.0)
    return {
        "match_boxes": [(boxes, boxes[:few] + 3, 0.3, 0.7, True), (boxes.long(), others.double(), 0.1, 0.2)],
        "grid_anchors": [(boxes[:3], (few, 5), (16.0, 8.0), 0.5), (boxes[:1].double(), 2, 4)],
        "box_iou": [(boxes, others[:few]), (given.boxes[:, :few].double(), others.long(), "xywh")],
        "box_iou_rotated": [
            (rotated, rotated_others[:few]),
            (rotated.double(), rotated_others, True, "first"),
        ],
        "encode_boxes": [(boxes, others, weights), (given.boxes.transpose(0, 1).contiguous(), others)],
        "decode_boxes": [
            (given.deltas[0], boxes, weights),
            (torch.cat([*given.deltas], dim=1).half(), boxes),
        ],
        roiops.AnchorGenerator([32], [1, 2], 16): [(given.fine,), ([given.fine],)],
    }
