"""Multi-scale deformable attention. mmcv has Deformable DETR's functions, but makes the gradients itself."""

from torch import Tensor

from roiops._adapters.detr import extension


def ms_deform_attn_forward(
    value: Tensor, value_spatial_shapes: Tensor, value_level_start_index: Tensor,
    sampling_locations: Tensor, attention_weights: Tensor, im2col_step: int,
) -> Tensor:  # fmt: skip
    levels = value_spatial_shapes, value_level_start_index
    return extension.forward(value, *levels, sampling_locations, attention_weights, im2col_step)


def ms_deform_attn_backward(
    value: Tensor, value_spatial_shapes: Tensor, value_level_start_index: Tensor,
    sampling_locations: Tensor, attention_weights: Tensor, grad_output: Tensor,
    grad_value: Tensor, grad_sampling_loc: Tensor, grad_attn_weight: Tensor, im2col_step: int,
) -> None:  # fmt: skip
    levels = value_spatial_shapes, value_level_start_index
    found = extension.backward(
        value, *levels, sampling_locations, attention_weights, grad_output, im2col_step
    )
    grad_value += found[0]
    grad_sampling_loc.copy_(found[1])
    grad_attn_weight.copy_(found[2])
