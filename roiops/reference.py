"""Each op in plain PyTorch: slow, short and independent of the kernels, to test them against.

They take the arguments of their namesakes, check none of them, and take RoIs as `[K, 5]` only.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import torch
from torch import Tensor


def _work(*tensors: Tensor) -> torch.dtype:
    return torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32


def _pair(value: float | Sequence[float]) -> Sequence[float]:
    return value if isinstance(value, Sequence) else (value, value)


def _round_away(value: float) -> int:
    whole = math.floor(abs(Fraction(value)) + Fraction(1, 2))
    return -whole if value < 0 else whole


def _pool_bins(low: float, high: float, bins: int, size: int) -> list[slice]:
    start = _round_away(low)
    extent = max(_round_away(high) - start + 1, 1)
    edges = [(start + i * extent // bins, start - (-(i + 1) * extent // bins)) for i in range(bins)]
    return [slice(min(max(begin, 0), size), min(max(end, 0), size)) for begin, end in edges]


def _maximum(cells: Tensor) -> Tensor:
    """Over `[C, n]`: the first maximum, or the last NaN, as max_pool2d chooses."""
    if cells.shape[1] == 0:
        return cells.sum(dim=1)
    last_nan = cells.shape[1] - 1 - cells.isnan().flip(1).byte().argmax(dim=1)
    winner = torch.where(cells.isnan().any(dim=1), last_nan, cells.argmax(dim=1))
    return cells.gather(1, winner[:, None])[:, 0]


def _each_roi(
    pool: Callable[[Tensor, Tensor, int, int], Tensor],
    input: Tensor,
    boxes: Tensor,
    output_size: int | Sequence[int],
    spatial_scale: float,
) -> Tensor:
    bins_y, bins_x = map(int, _pair(output_size))
    features, rois = input.to(_work(input)), boxes.detach().to(_work(input))
    shape = (input.shape[1], bins_y, bins_x)
    rows = [features[:0].sum() + features.new_empty((0, *shape))]  # keeps the graph when no RoI does
    for image, box in zip(rois[:, 0].tolist(), rois[:, 1:] * spatial_scale, strict=True):
        if box.isfinite().all():
            rows.append(pool(features[int(image)], box, bins_y, bins_x).reshape(1, *shape))
        else:
            rows.append(features.new_full((1, *shape), math.nan))
    return torch.cat(rows).to(input.dtype)


def roi_pool(
    input: Tensor, boxes: Tensor, output_size: int | Sequence[int], spatial_scale: float = 1.0
) -> Tensor:
    def pool(plane: Tensor, box: Tensor, bins_y: int, bins_x: int) -> Tensor:
        x1, y1, x2, y2 = box.tolist()
        maxima = [
            _maximum(plane[:, down, across].flatten(1))
            for down in _pool_bins(y1, y2, bins_y, plane.shape[1])
            for across in _pool_bins(x1, x2, bins_x, plane.shape[2])
        ]
        return torch.stack(maxima, dim=1)

    return _each_roi(pool, input, boxes, output_size, spatial_scale)


def _align_weights(low: Tensor, high: Tensor, bins: int, size: int, ratio: int, aligned: bool) -> Tensor:
    """`[bins, size]`: the weight of each cell in each bin, along one axis."""
    start, end = (low - 0.5, high - 0.5) if aligned else (low, high)
    step = (end - start if aligned else (end - start).clamp(min=1)) / bins
    samples = ratio if ratio > 0 else max(math.ceil(step), 0)
    bin_index, sample, cell = (torch.arange(n).to(low) for n in (bins, samples, size))
    at = (start + bin_index[:, None] * step + (sample + 0.5) * step / samples)[..., None]
    nearness = (1 - (at.clamp(0, size - 1) - cell).abs()).clamp(min=0)
    return (nearness * ((at >= -1) & (at <= size))).sum(dim=1) / max(samples, 1)


def _weighted_sums(values: Tensor, weights: Tensor) -> Tensor:
    """`[..., size]` to `[bins, ...]`, reading no cell of weight 0."""
    return torch.stack([(values[..., row != 0] * row[row != 0]).sum(dim=-1) for row in weights])


def roi_align(
    input: Tensor,
    boxes: Tensor,
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    def pool(plane: Tensor, box: Tensor, bins_y: int, bins_x: int) -> Tensor:
        down = _align_weights(box[1], box[3], bins_y, plane.shape[1], sampling_ratio, aligned)
        across = _align_weights(box[0], box[2], bins_x, plane.shape[2], sampling_ratio, aligned)
        return _weighted_sums(_weighted_sums(plane, across), down).permute(2, 0, 1)

    return _each_roi(pool, input, boxes, output_size, spatial_scale)


def _each_level(
    pool: Callable[[Tensor, Tensor, float], Tensor],
    features: Sequence[Tensor],
    boxes: Tensor,
    scales: Sequence[float],
    canonical_scale: float,
    canonical_level: int,
) -> Tensor:
    corners = boxes.detach().to(_work(features[0]))[:, 1:]
    side = (corners[:, 2:] - corners[:, :2]).prod(dim=1).double().sqrt()
    wanted = canonical_level + (side / canonical_scale).log2() + 1e-6
    levels = (wanted[:, None] >= -wanted.new_tensor(scales[1:]).log2()).sum(dim=1)
    parts = [pool(level, boxes[levels == i], scales[i]) for i, level in enumerate(features)]
    return torch.cat(parts)[levels.argsort(stable=True).argsort()]


def pyramid_roi_pool(
    features: Sequence[Tensor],
    boxes: Tensor,
    output_size: int | Sequence[int],
    scales: Sequence[float],
    canonical_scale: float = 224,
    canonical_level: int = 4,
) -> Tensor:
    def pool(level: Tensor, rois: Tensor, scale: float) -> Tensor:
        return roi_pool(level, rois, output_size, scale)

    return _each_level(pool, features, boxes, scales, canonical_scale, canonical_level)


def pyramid_roi_align(
    features: Sequence[Tensor],
    boxes: Tensor,
    output_size: int | Sequence[int],
    scales: Sequence[float],
    sampling_ratio: int = -1,
    aligned: bool = False,
    canonical_scale: float = 224,
    canonical_level: int = 4,
) -> Tensor:
    def pool(level: Tensor, rois: Tensor, scale: float) -> Tensor:
        return roi_align(level, rois, output_size, scale, sampling_ratio, aligned)

    return _each_level(pool, features, boxes, scales, canonical_scale, canonical_level)


def box_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    dtype = _work(boxes1, boxes2)
    first, second = boxes1.to(dtype)[:, None], boxes2.to(dtype)[None]
    sides = [boxes[..., 2:] - boxes[..., :2] for boxes in (first, second)]
    areas = [side.prod(dim=-1) for side in sides]
    proper = [(side > 0).all(dim=-1) & area.isfinite() for side, area in zip(sides, areas, strict=True)]
    overlap = torch.minimum(first[..., 2:], second[..., 2:]) - torch.maximum(first[..., :2], second[..., :2])
    shared = overlap.clamp(min=0).prod(dim=-1)
    return torch.where(proper[0] & proper[1] & (shared > 0), shared / (areas[0] + areas[1] - shared), 0)


def _by_falling_score(scores: Tensor) -> Tensor:
    values = scores.tolist()
    ranked = sorted(range(len(values)), key=lambda i: (1, 0) if math.isnan(values[i]) else (0, -values[i]))
    return torch.tensor(ranked, dtype=torch.int64, device=scores.device)


def batched_nms(
    boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float, max_output: int | None = None
) -> Tensor:
    rest = _by_falling_score(scores)
    keep: list[int] = []
    while len(rest) and len(keep) != max_output:
        best, rest = rest[:1], rest[1:]
        keep.append(int(best))
        too_close = box_iou(boxes[best], boxes[rest])[0] > iou_threshold
        same_class = (idxs[rest] == idxs[best]) | (idxs[rest].isnan() & idxs[best].isnan())
        rest = rest[~(too_close & same_class)]
    return rest.new_tensor(keep)


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, max_output: int | None = None) -> Tensor:
    return batched_nms(boxes, scores, torch.zeros_like(scores), iou_threshold, max_output)


def padded_nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    max_output: int,
    idxs: Tensor | None = None,
    score_threshold: float | None = None,
) -> tuple[Tensor, Tensor]:
    keep = boxes.new_full((len(boxes), max_output), -1, dtype=torch.int64)
    classes = torch.zeros_like(scores) if idxs is None else idxs
    for image, values in enumerate(scores):
        rows = torch.arange(len(values), device=values.device)
        if score_threshold is not None:
            rows = rows[
                values.to(_work(values) if values.is_floating_point() else torch.float64) > score_threshold
            ]
        kept = batched_nms(boxes[image, rows], values[rows], classes[image, rows], iou_threshold, max_output)
        keep[image, : len(kept)] = rows[kept]
    return keep, (keep >= 0).sum(dim=1)


def propose(
    anchors: Tensor,
    scores: Tensor,
    deltas: Tensor,
    image_sizes: Tensor,
    pre_nms: int,
    post_nms: int,
    iou_threshold: float = 0.7,
    min_size: float = 0.0,
    level_sizes: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    out = anchors.new_zeros((len(scores), post_nms, 4), dtype=_work(anchors, deltas))
    out_scores, counts = scores.new_zeros(out.shape[:2]), scores.new_zeros(len(scores), dtype=torch.int64)
    levels = torch.arange(len(anchors), device=anchors.device).split(list(level_sizes or [len(anchors)]))
    for image, values in enumerate(scores.detach()):
        best = [level[_by_falling_score(values[level])[:pre_nms]] for level in levels]
        rows, classes = torch.cat(best), torch.cat([torch.full_like(part, i) for i, part in enumerate(best)])
        boxes = decode_boxes(deltas[image, rows].detach(), anchors[rows]).clamp(min=0)
        boxes = boxes.minimum(image_sizes[image].to(boxes).flip(0).repeat(2))
        large = (boxes[:, 2:] - boxes[:, :2] >= min_size).all(dim=1)
        boxes, values = boxes[large], values[rows][large]
        keep = batched_nms(boxes, values, classes[large], iou_threshold, post_nms)
        counts[image] = len(keep)
        out[image, : len(keep)], out_scores[image, : len(keep)] = boxes[keep], values[keep]
    return out, out_scores, counts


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
        for cells, step in zip(_pair(grid_size), _pair(stride), strict=True)
    )
    y, x = torch.meshgrid(down, across, indexing="ij")
    return (torch.stack([x, y, x, y], dim=-1)[:, :, None] + base.float()).reshape(-1, 4)


def _centre_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    size = boxes[..., 2:] - boxes[..., :2]
    return boxes[..., :2] + size / 2, size


def _in_fours(values: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
    """`values` as `[N, K, 4]` and `anchors` as `[N, 1, 4]`, in the working precision."""
    dtype = _work(values, anchors)
    return values.to(dtype).flatten(1).unflatten(1, (-1, 4)), anchors.detach().to(dtype)[:, None]


def encode_boxes(boxes: Tensor, anchors: Tensor, weights: Sequence[float] = (1, 1, 1, 1)) -> Tensor:
    (centre, size), (anchor_centre, anchor_size) = map(_centre_and_size, _in_fours(boxes, anchors))
    deltas = torch.cat([(centre - anchor_centre) / anchor_size, (size / anchor_size).log()], dim=-1)
    return (deltas * deltas.new_tensor(weights)).reshape(boxes.shape)


def decode_boxes(deltas: Tensor, anchors: Tensor, weights: Sequence[float] = (1, 1, 1, 1)) -> Tensor:
    steps, anchors = _in_fours(deltas, anchors)
    steps = steps / steps.new_tensor(weights)
    anchor_centre, anchor_size = _centre_and_size(anchors)
    centre = steps[..., :2] * anchor_size + anchor_centre
    reach = steps[..., 2:].clamp(max=math.log(1000 / 16)).exp() * anchor_size / 2
    return torch.cat([centre - reach, centre + reach], dim=-1).reshape(deltas.shape)
