"""Which tensors and settings the detectors' new code takes, and how small values reach the device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from roiops._adapters.torchvision import serving

FULL = (torch.float32, torch.float64)
Sizes = Sequence[Sequence[int]]  # each image's height and width


def upload(values: Any, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Unlike `torch.tensor(values, device=device)`, this does not wait for the device to finish its work."""
    host = torch.as_tensor(values, dtype=dtype, device="cpu")
    return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)


def together(*tensors: Any) -> bool:
    """Whether these are one or more ordinary tensors on one of our devices."""
    return serving.plain(*tensors) and len({tensor.device for tensor in tensors}) == 1


def alike(*tensors: Any) -> bool:
    """Whether they also have one shape and dtype."""
    return together(*tensors) and len({(tensor.shape, tensor.dtype) for tensor in tensors}) == 1


def are_boxes(*tensors: Any) -> bool:
    return together(*tensors) and all(
        tensor.shape[1:] == (4,) and tensor.is_floating_point() for tensor in tensors
    )


def needs_grad(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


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
