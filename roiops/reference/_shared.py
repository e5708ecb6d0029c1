"""What the references share: how they read their arguments, and the inputs of their sample calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

IntPair = int | Sequence[int]


def work_dtype(*tensors: Tensor) -> torch.dtype:
    return torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32


def pair(value: float | Sequence[float]) -> Sequence[float]:
    return value if isinstance(value, Sequence) else (value, value)


class SampleInputs:
    """Seeded tensors for each family's `sample_calls`: two images, with `count` boxes on each."""

    def __init__(self, count: int, channels: int, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)

        def uniform(*shape: int) -> Tensor:
            return torch.rand(shape, generator=generator)

        corners = uniform(2, count, 2) * 60 - 4
        self.count, self.few = count, 3 + count // 10
        self.boxes = torch.cat([corners, corners + 2 + uniform(2, count, 2) * 40], dim=2)
        self.scores, self.deltas = uniform(2, count), uniform(2, count, 4) - 0.5
        self.classes = torch.arange(2 * count).view(2, -1) % 3
        self.fine, self.coarse = uniform(2, channels, 14, 17) - 0.5, uniform(2, channels, 7, 9) - 0.5
        self.rotated = torch.cat(
            [corners, 2 + uniform(2, count, 2) * 40, uniform(2, count, 1) * 720 - 360], 2
        )
        self.sensitive = uniform(2, channels * 4, 14, 17) - 0.5  # position-sensitive maps for four bins


# Valid arguments in each form, under a public function's name or under an instance of a public module.
Calls = dict[str | torch.nn.Module, list[tuple[Any, ...]]]
