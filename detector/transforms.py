"""Between a caller's images and the batch that the trunk sees."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from detector.config import STRIDE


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


def batch_images(images: Sequence[Tensor], mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """Normalise images and pad them, right and below, into one channels-last batch of whole cells."""
    height, width = (-(-max(sides) // STRIDE) * STRIDE for sides in zip(*map(size_of, images), strict=True))
    batch = torch.zeros(len(images), height, width, 3, device=images[0].device).permute(0, 3, 1, 2)
    shift, spread = batch.new_tensor([mean, std])[:, :, None, None]
    for slot, image in zip(batch, images, strict=True):
        slot[:, : image.shape[1], : image.shape[2]] = (image - shift) / spread
    return batch
