"""What the references share: how they read their arguments, and greedy suppression."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def work(*tensors: Tensor) -> torch.dtype:
    return torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32


def pair(value: float | Sequence[float]) -> Sequence[float]:
    return value if isinstance(value, Sequence) else (value, value)


def as_rois(boxes: Tensor | Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    if isinstance(boxes, Tensor):
        return boxes.detach().to(dtype)
    parts = [as_rois(part, dtype) for part in boxes]
    return torch.cat(
        [torch.cat([torch.full_like(part[:, :1], i), part], dim=1) for i, part in enumerate(parts)]
    )


def by_falling_score(scores: Tensor) -> Tensor:
    values = scores.tolist()
    ranked = sorted(range(len(values)), key=lambda i: (1, 0) if math.isnan(values[i]) else (0, -values[i]))
    return torch.tensor(ranked, dtype=torch.int64, device=scores.device)


def greedy(
    iou: Callable[[Tensor, Tensor], Tensor],
    boxes: Tensor,
    scores: Tensor,
    idxs: Tensor,
    iou_threshold: float,
    max_output: int | None,
) -> Tensor:
    """NMS by this measure of overlap."""
    rest = by_falling_score(scores)
    keep: list[int] = []
    while len(rest) and len(keep) != max_output:
        best, rest = rest[:1], rest[1:]
        keep.append(int(best))
        too_close = iou(boxes[best], boxes[rest])[0] > iou_threshold
        same_class = (idxs[rest] == idxs[best]) | (idxs[rest].isnan() & idxs[best].isnan())
        rest = rest[~(too_close & same_class)]
    return rest.new_tensor(keep)
