"""The settings that the replacements take, and a batch of unequal parts as one tensor."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from roiops._adapters.serving import together

FULL = (torch.float32, torch.float64)
Sizes = Sequence[Sequence[int]]  # each image's height and width


def alike(*tensors: Any) -> bool:
    """Whether these are ordinary tensors of one device, shape and dtype."""
    return together(*tensors) and len({(tensor.shape, tensor.dtype) for tensor in tensors}) == 1


def are_numbers(*values: Any) -> bool:
    return all(isinstance(value, (int, float, np.number)) and value == value for value in values)


def are_counts(*values: Any) -> bool:
    return all(isinstance(value, (int, np.integer)) and value > 0 for value in values)


def are_sizes(sizes: Sizes, images: int) -> bool:
    return len(sizes) == images and all(len(size) == 2 and are_counts(*size) for size in sizes)


def starts(counts: Sequence[int]) -> np.ndarray:
    """Where each of some joined parts begins."""
    return np.cumsum([0, *counts[:-1]])


def padded_rows(counts: Sequence[int]) -> np.ndarray:
    """`[B, max(counts)]`: the rows of each of some joined parts, padded with -1."""
    place = np.arange(max(counts))
    return np.where(place < np.array(counts)[:, None], place + starts(counts)[:, None], -1)


def parts(joined: Tensor, counts: Sequence[int]) -> list[Tensor]:
    """As `split`, but to autograd the parts are separate tensors, so a caller may change each in place.

    No backward pass may read `joined` itself, since it would not notice such a change.
    """
    if joined.requires_grad:
        return list(joined.unsafe_split_with_sizes(counts))
    return [part.data for part in joined.split_with_sizes(counts)]


def pick(rows: Tensor, index: Tensor) -> Tensor:
    """From `[B, N, C]`, the rows that `index`, `[B, L]`, names in each image."""
    return rows.gather(1, index[..., None].expand(-1, -1, rows.shape[2]))
