"""Anchors and SSD's default boxes. They have torchvision's bits, on which ties in matching depend."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from roiops._adapters.serving import are_boxes, needs_grad, together, upload
from roiops._adapters.torchvision.detection import tensors
from roiops._ops.boxes.anchors import grid_anchors


def _level(base: Tensor, cells: tuple[int, int], stride: tuple[int, int]) -> Tensor:
    if base.dtype is torch.float32:
        return grid_anchors(base, cells, stride)
    shifts = grid_anchors(base.new_zeros(1, 4), cells, stride).to(base.dtype)
    return (shifts[:, None] + base).flatten(0, 1)


def grid(self: Any, image_list: Any, maps: list[Tensor]) -> list[Tensor] | str:
    if not (
        together(image_list.tensors, *maps)
        and isinstance(self.cell_anchors, (list, tuple))
        and len(self.cell_anchors) == len(maps)
        and are_boxes(*self.cell_anchors)
        and not needs_grad(*self.cell_anchors)
    ):
        return "the cell anchors need a gradient, or are not one [A, 4] tensor for each map"
    (height, width), images = image_list.tensors.shape[-2:], len(image_list.image_sizes)
    cells = [(level.shape[-2], level.shape[-1]) for level in maps]
    if not images or not all(0 < down <= height and 0 < across <= width for down, across in cells):
        return "the batch or a map is empty, or a map is larger than the image"
    self.set_cell_anchors(maps[0].dtype, maps[0].device)
    levels = [
        _level(base, size, (height // size[0], width // size[1]))
        for base, size in zip(self.cell_anchors, cells, strict=True)
    ]
    return tensors.parts(torch.cat(levels * images), [sum(map(len, levels))] * images)


@functools.lru_cache(maxsize=8)
def _layout(*levels: tuple[int, int, float, float, int]) -> tuple[np.ndarray, np.ndarray]:
    """Each default box's centre, as a fraction of the image, and which of all the levels' shapes it has."""
    centres, shapes, first = [], [], 0
    for down, across, rows, columns, count in levels:
        y, x, shape = np.indices((down, across, count)).reshape(3, -1)
        centres.append((np.stack([x, y], 1) + 0.5).astype(np.float32) / np.array([columns, rows], np.float32))
        shapes.append(shape + first)
        first += count
    return np.concatenate(centres), np.concatenate(shapes)


def default_boxes(self: Any, image_list: Any, maps: list[Tensor]) -> list[Tensor] | str:
    if not (
        together(image_list.tensors, *maps)
        and torch.get_default_dtype() is torch.float32
        and len(self._wh_pairs) == len(maps)
        and together(*self._wh_pairs)
        and all(each.is_cpu and each.dtype is torch.float32 for each in self._wh_pairs)
        and not needs_grad(*self._wh_pairs)
        and (self.steps is None or (len(self.steps) == len(maps) and tensors.are_numbers(*self.steps)))
    ):
        return "the box sizes are not float32 constants, or the steps do not match the maps"
    (height, width), images = image_list.tensors.shape[-2:], len(image_list.image_sizes)
    cells = [(level.shape[-2], level.shape[-1]) for level in maps]
    spans = cells if self.steps is None else [(height / step, width / step) for step in self.steps]
    places, shapes = _layout(
        *((*size, *span, len(each)) for size, span, each in zip(cells, spans, self._wh_pairs, strict=True))
    )
    dtype, device = maps[0].dtype, maps[0].device
    sides = upload(torch.cat(self._wh_pairs), device, torch.float32)
    reach = (sides.clamp(0, 1) if self.clip else sides).div(2).index_select(0, upload(shapes, device))
    centres = upload(places, device, dtype)
    corners = torch.cat([centres - reach, centres + reach], dim=1)
    boxes = corners * upload([[[width, height] * 2]] * images, device, corners.dtype)
    return [boxes[image] for image in range(images)]
