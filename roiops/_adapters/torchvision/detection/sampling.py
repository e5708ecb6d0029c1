"""The anchors and RoIs of a training step. The draws are torchvision's, after one wait for the batch."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from roiops._adapters.serving import together, upload
from roiops._adapters.torchvision.detection import tensors

UNUSUAL = "the sampler's settings are out of range, or an image has nothing to sample"


def is_usual(sampler: Any, labels: list[Tensor]) -> bool:
    return (
        tensors.are_counts(sampler.batch_size_per_image)
        and tensors.are_numbers(sampler.positive_fraction)
        and 0 <= sampler.positive_fraction <= 1
        and together(*labels)
        and all(each.dim() == 1 and len(each) for each in labels)
    )


def sample(sampler: Any, labels: Tensor, lengths: list[int]) -> tuple[Tensor, np.ndarray]:
    """Places in the images' joined `labels`, and the `[2, B]` counts of positives and negatives among them.

    All positives come first, in rising order, and then the negatives.
    """
    device, budget = labels.device, sampler.batch_size_per_image
    # The pool is every positive and then every negative. A draw is a rank in it.
    seen = torch.cat([labels >= 1, labels == 0]).cumsum(dim=0)
    ends = seen[upload(np.cumsum(lengths * 2) - 1, device)].tolist()
    pools = np.diff(ends, prepend=0).reshape(2, -1)
    positives = np.minimum(pools[0], int(budget * sampler.positive_fraction))
    taken = np.stack([positives, np.minimum(pools[1], budget - positives)])
    draws = [
        torch.randperm(size, device=device)[:count]
        for size, count in zip(pools.T.ravel().tolist(), taken.T.ravel().tolist(), strict=True)
    ]
    first = np.repeat(np.array([0, *ends[:-1]]), taken.ravel())
    ranks = (torch.cat(draws[::2] + draws[1::2]) + upload(first, device)).sort().values
    return torch.searchsorted(seen, ranks, right=True) % len(labels), taken


def rcnn(self: Any, labels: list[Tensor]) -> list[Tensor] | str:
    if not is_usual(self.fg_bg_sampler, labels):
        return UNUSUAL
    lengths = [len(each) for each in labels]
    places, taken = sample(self.fg_bg_sampler, torch.cat(labels), lengths)
    counts = taken.sum(axis=0).tolist()
    first = upload(np.repeat(tensors.starts(lengths), counts), places.device)
    return tensors.parts(places.sort().values - first, counts)
