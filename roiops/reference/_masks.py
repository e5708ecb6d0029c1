"""Pasting masks into an image."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from roiops.reference._shared import work


def paste_masks(masks: Tensor, boxes: Tensor, image_size: int | Sequence[int]) -> Tensor:
    height, width = (image_size, image_size) if isinstance(image_size, int) else image_size
    low, high = boxes.detach().to(work(boxes)).chunk(2, dim=1)
    reach = (high - low) / 2 * ((masks.shape[-1] + 2) / masks.shape[-1])
    grown = torch.cat([(high + low) / 2 - reach, (high + low) / 2 + reach], dim=1)
    images = pad(masks[:, :, :0, :0], [0, width, 0, height])  # zeros that depend on `masks`, for autograd
    for index, box in enumerate(grown):
        if not box.isfinite().all():
            continue
        left, top, right, bottom = map(int, box)
        if max(left, 0) <= min(right, width - 1) and max(top, 0) <= min(bottom, height - 1):
            bordered = pad(masks[index, None].to(work(masks)), [1] * 4)
            resized = interpolate(bordered, (bottom - top + 1, right - left + 1), mode="bilinear")[0]
            images[index] = pad(resized, [left, width - 1 - right, top, height - 1 - bottom])
    return images
