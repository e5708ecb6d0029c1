"""Between a caller's images and the batch that the backbone sees."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def size_of(image: Tensor) -> tuple[int, int]:
    """`(height, width)`."""
    return image.shape[-2], image.shape[-1]


def input_scale(size: tuple[int, int], min_size: int, max_size: int) -> float:
    """The factor that takes the short side to `min_size`, unless the long side would pass `max_size`."""
    return min(min_size / min(size), max_size / max(size))


def resize_image(image: Tensor, min_size: int, max_size: int) -> Tensor:
    """Resize a `[3, H, W]` image by `input_scale`."""
    scale = input_scale(size_of(image), min_size, max_size)
    size = [max(round(side * scale), 1) for side in size_of(image)]
    return F.interpolate(image[None].float(), size, mode="bilinear", antialias=True)[0]


def resize_boxes(boxes: Tensor, old: tuple[int, int], new: tuple[int, int]) -> Tensor:
    """Carry `[N, 4]` boxes from an image of size `old` to the same image at size `new`."""
    boxes = boxes.float()
    # Dividing first takes a box on the old edge exactly to the new one.
    return boxes / boxes.new_tensor(old[::-1] * 2) * boxes.new_tensor(new[::-1] * 2)


def batch_images(images: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Pad images, right and below, into one batch `[B, 3, H, W]`. Returns it and their sizes `[B, 2]`."""
    sizes, device = [size_of(image) for image in images], images[0].device
    height, width = map(max, zip(*sizes, strict=True))
    batch = torch.zeros(len(images), height, width, 3, device=device).permute(0, 3, 1, 2)
    for i, image in enumerate(images):
        batch[i, :, : image.shape[1], : image.shape[2]] = image
    return batch, torch.tensor(sizes, device=device)


def normalise(batch: Tensor, sizes: Tensor, mean: Tensor, std: Tensor, stride: int) -> Tensor:
    """The backbone's input: normalised, channels-last, in whole cells, and 0 outside each image."""
    batch = F.pad(batch, (0, -batch.shape[3] % stride, 0, -batch.shape[2] % stride))
    below = torch.arange(batch.shape[2], device=batch.device) >= sizes[:, :1]
    beside = torch.arange(batch.shape[3], device=batch.device) >= sizes[:, 1:]
    outside = below[:, None, :, None] | beside[:, None, None, :]
    batch = (batch.to(mean.dtype) - mean) / std
    return batch.masked_fill_(outside, 0).contiguous(memory_format=torch.channels_last)


def batch_boxes(boxes: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Pad each image's `[N, 4]` boxes into one `[B, R, 4]`, with R at least 1. Returns it and the counts."""
    counts = [len(part) for part in boxes]
    padded = [F.pad(part, (0, 0, 0, max(*counts, 1) - len(part))) for part in boxes]
    return torch.stack(padded), torch.tensor(counts, device=boxes[0].device)


def unbatch_boxes(boxes: Tensor, counts: Tensor) -> list[Tensor]:
    """The inverse of `batch_boxes`. This waits for the device."""
    return [part[:count] for part, count in zip(boxes, counts.tolist(), strict=True)]
