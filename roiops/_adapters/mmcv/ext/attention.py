"""Multi-scale deformable attention, as in Deformable DETR."""

from functools import partial

from torch import Tensor
from torch.nn.functional import grid_sample

from roiops._adapters.mmcv.ext import formula


def _attend(shapes: Tensor, starts: Tensor, value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    """`value` is `[B, cells, heads, C]`. `weights` are `[B, queries, heads, levels, points]`."""
    images, _, heads, channels = value.shape
    maps = value.permute(0, 2, 3, 1).flatten(0, 1)
    grids, weights = (each.transpose(1, 2).flatten(0, 1) for each in (2 * locations - 1, weights))
    total = value.new_zeros(images * heads, channels, locations.shape[1])
    for level, ((height, width), start) in enumerate(zip(shapes.tolist(), starts.tolist(), strict=True)):
        cells = maps[..., start : start + height * width].unflatten(-1, (height, width))
        samples = grid_sample(cells, grids[:, :, level], align_corners=False)
        total = total + (samples * weights[:, None, :, level]).sum(dim=-1)
    return total.unflatten(0, (images, heads)).flatten(1, 2).transpose(1, 2)


def ms_deform_attn_forward(
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int,
) -> Tensor:
    attend = partial(_attend, value_spatial_shapes, value_level_start_index)
    found = formula.value(attend, [value, sampling_locations, attention_weights])
    return value.new_empty(found.shape).copy_(found)  # autograd forbids changing a view that a Function made


def ms_deform_attn_backward(
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    grad_output: Tensor,
    grad_value: Tensor,
    grad_sampling_loc: Tensor,
    grad_attn_weight: Tensor,
    im2col_step: int,
) -> None:
    attend = partial(_attend, value_spatial_shapes, value_level_start_index)
    found = formula.gradients(attend, [value, sampling_locations, attention_weights], grad_output)
    grad_value += found[0]
    grad_sampling_loc.copy_(found[1])
    grad_attn_weight.copy_(found[2])
