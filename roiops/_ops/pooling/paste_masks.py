"""From a mask head's small masks to masks of the whole image."""

from collections.abc import Sequence

import torch
from torch import Tensor

from roiops._ops.arguments import IntPair, int_pair
from roiops._runtime import checks, native
from roiops._runtime.native import dense, work_dtype
from roiops._runtime.registry import Function, register
from roiops._runtime.transforms import attach

torch.fx.wrap("int_pair")

MAX_MASK_SIDE, MAX_IMAGE_SIDE = 2**14, 2**24


def paste_masks(masks: Tensor, boxes: Tensor, image_size: IntPair) -> Tensor:
    """Resize each mask into its box, on an image of zeros, as torchvision's `paste_masks_in_image` does.

    Args:
        masks: `[N, 1, M, M]` floats.
        boxes: `[N, 4]` as `(x1, y1, x2, y2)`. What lies outside the image is cut off.
        image_size: `(height, width)`.

    Returns:
        `[N, 1, height, width]` in the dtype of `masks`.
    """
    size = int_pair(image_size, "image_size")
    if torch.jit.is_scripting():
        return torch.ops.roiops.paste_masks(masks, boxes, size)
    return _op(masks, boxes, size)


def _output(masks: Tensor, boxes: Tensor, size: Sequence[int]) -> Tensor:
    checks.check_boxes("boxes", boxes)
    side = masks.shape[-1] if masks.dim() == 4 else "M"
    checks.check_shape("masks", masks, [boxes.shape[0], 1, side, side], ", a square for each box")
    checks.check_floats("masks", masks)
    checks.check_same_device("boxes", boxes, "masks", masks)
    if type(side) is int and not 1 <= side <= MAX_MASK_SIDE:
        raise ValueError(f"masks must have sides of 1 to {MAX_MASK_SIDE:,}, got {list(masks.shape)}")
    if len(size) != 2 or any(type(each) is int and not 0 <= each <= MAX_IMAGE_SIDE for each in size):
        raise ValueError(f"image_size must be (height, width), each 0 to {MAX_IMAGE_SIDE:,}, got {size}")
    return masks.new_empty((masks.shape[0], 1, *size))


def _paste_masks(masks: Tensor, boxes: Tensor, size: Sequence[int]) -> Tensor:
    out = _output(masks, boxes, size)
    if out.numel():
        native.core.paste_masks(masks=masks.contiguous(), boxes=dense(boxes, work_dtype(boxes)), out=out)
    return out


def _weights(boxes: Tensor, axis: int, side: int, pixels: int, dtype: torch.dtype) -> Tensor:
    """`[N, 1, pixels, side]`: the share of each mask cell in each pixel, along x (axis 0) or y."""
    low, high = (boxes[:, column, None, None, None].to(work_dtype(boxes)) for column in (axis, axis + 2))
    cells = torch.arange(side, device=boxes.device).to(dtype) + 1
    count = cells[-1:].double()  # `side` may be symbolic
    centre, half_size = (high + low) * 0.5, (high - low) * 0.5 * ((count + 2) / count).to(low.dtype)
    first, last = (centre - half_size).trunc().double(), (centre + half_size).trunc().double()
    positions = torch.arange(pixels, device=boxes.device)[:, None].double()
    covered = (positions >= first) & (positions <= last) & (last - first).isfinite()
    sources = (cells[-1:] + 2) / (last - first + 1).to(dtype) * ((positions - first).to(dtype) + 0.5) - 0.5
    return torch.where(covered, (1 - (sources - cells).abs()).clamp(min=0), 0.0)


def resize_weights(
    boxes: Tensor, side: int, size: Sequence[int], dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    return _weights(boxes, 1, side, size[0], dtype), _weights(boxes, 0, side, size[1], dtype)


def _gradient(compute: Function, masks: Tensor, boxes: Tensor, size: Sequence[int]) -> Tensor:
    side, dtype = masks.shape[-1], work_dtype(masks)

    def pull_back(grad: Tensor, boxes: Tensor) -> list[Tensor]:
        along_y, along_x = resize_weights(boxes.detach(), side, size, dtype)
        inside = along_y.any(dim=3, keepdim=True) & along_x.any(dim=3)[:, :, None]
        with torch.autocast(grad.device.type, enabled=False):
            return [(along_y.mT @ torch.where(inside, grad.to(dtype), 0.0) @ along_x).to(grad.dtype)]

    return attach([compute()], [masks], [boxes], pull_back)[0]


_op = register(
    "paste_masks(Tensor masks, Tensor boxes, SymInt[2] image_size) -> Tensor",
    kernel=_paste_masks,
    outputs=_output,
    gradient=_gradient,
    differentiable=["masks"],
)
