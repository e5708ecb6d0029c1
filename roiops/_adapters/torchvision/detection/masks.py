"""Mask pasting."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate
from torchvision.models.detection import roi_heads as theirs

from roiops._adapters.serving import are_boxes, needs_grad, together
from roiops._adapters.torchvision.detection import tensors
from roiops._ops.pooling.paste_masks import paste_masks


def paste(masks: Tensor, boxes: Tensor, size: Any, padding: int) -> Tensor | str:
    if not (
        padding == 1
        and together(masks, boxes)
        and are_boxes(boxes)
        and tensors.are_sizes([size], 1)
        and masks.is_floating_point()
        and masks.dim() == 4
        and masks.shape[:3] == (len(boxes), 1, side := masks.shape[3])
    ):
        return "the padding is not 1, or the masks are not square floats with one box each"
    if boxes.dtype not in tensors.FULL:
        # torchvision widens these in half precision. This finds boxes that we widen to the same pixels.
        pixels = theirs.expand_boxes(boxes, (side + 2) / side).float().trunc()
        boxes = theirs.expand_boxes(pixels + pixels.sign() / 4, side / (side + 2))
    elif needs_grad(masks):
        boxes = boxes.detach().clone()  # the backward pass reads them, and callers change theirs in place
    if masks.numel() and masks.dtype not in tensors.FULL and torch.is_autocast_enabled(masks.device.type):
        masks = masks.to(interpolate(masks[:1], 1, mode="bilinear").dtype)  # it depends on the device
    return paste_masks(masks, boxes, (int(size[0]), int(size[1])))
