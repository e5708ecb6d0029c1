"""rfdetr's whole attention layer. Its core function takes the map transposed, which would cost two copies."""

from typing import Any

import torch
from torch import Tensor

from roiops._adapters.detr.functions import attend
from roiops._adapters.serving import together


def layer(
    self: Any,
    query: Tensor,
    references: Tensor,
    cells: Tensor,
    shapes: Tensor,
    _starts: Tensor,
    padding: Tensor | None,
    pairs: Any = None,
) -> Tensor | str:
    if not together(query, references, cells, shapes):
        return "the tensors are on different devices"
    if getattr(self, "_export", False):
        return "the layer is in its export mode"
    if (
        references.dim() != 4
        or references.shape[2] not in (1, self.n_levels)
        or references.shape[3] not in (2, 4)
    ):
        return "the reference points have a shape that we do not know"
    value = self.value_proj(cells)
    if padding is not None:
        value = value.masked_fill(padding.unsqueeze(-1), 0.0)
    points = (self.n_heads, self.n_levels, self.n_points)
    weights = (
        self.attention_weights(query).unflatten(2, (self.n_heads, -1)).softmax(3).unflatten(3, points[1:])
    )
    offsets, references = (
        self.sampling_offsets(query).unflatten(2, (*points, 2)),
        references[:, :, None, :, None],
    )
    if references.shape[-1] == 2:  # offsets count cells from a point, or shares of half a box from its centre
        moves = offsets / torch.flip(shapes, [1])[:, None]
    else:
        moves = offsets / self.n_points * references[..., 2:] * 0.5
    value, locations = value.unflatten(2, (self.n_heads, -1)), references[..., :2] + moves
    found = attend(value, shapes if pairs is None else pairs, locations, weights)
    return found if isinstance(found, str) else self.output_proj(found)
