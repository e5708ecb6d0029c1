"""RoI max pooling, as in Fast R-CNN."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from roiops._ops.arguments import IntPair, RoIs, as_rois, int_pair
from roiops._ops.pooling import shared
from roiops._ops.pooling.module import PoolingModule
from roiops._ops.pooling.shared import AXIS_ALIGNED
from roiops._runtime import checks, native
from roiops._runtime.registry import Function, register
from roiops._runtime.transforms import attach

torch.fx.wrap("as_rois")
torch.fx.wrap("int_pair")


def roi_pool(input: Tensor, boxes: RoIs, output_size: IntPair, spatial_scale: float = 1.0) -> Tensor:
    """Cut each box into bins of whole cells, and take each bin's maximum.

    Args:
        input: `[N, C, H, W]` features.
        boxes: `[K, 5]` as `(image, x1, y1, x2, y2)`, or a list with one `[L, 4]` tensor per image.
        output_size: the bins, as one number or `(height, width)`.
        spatial_scale: cells per unit of box coordinates: 1 / 16 for a map at stride 16.

    Returns:
        `[K, C, height, width]`, contiguous, in the dtype of `input`. A bin off the map is 0.
    """
    rois, size = as_rois(boxes, input), int_pair(output_size)
    if torch.jit.is_scripting():
        return torch.ops.roiops.roi_pool(input, rois, size, spatial_scale)
    return _op(input, rois, size, spatial_scale)


class RoIPool(PoolingModule):
    """`roi_pool` as a module."""

    def forward(self, input: Tensor, rois: RoIs) -> Tensor:
        return roi_pool(input, rois, self.output_size, self.spatial_scale)


def _pool(features: list[Tensor], rois: Tensor, size: Any, scales: Any, min_cells: float, _: Any) -> Tensor:
    out = shared.output(features, rois, size, scales, AXIS_ALIGNED)
    return shared.forward(native.core.roi_pool, features, rois, scales, min_cells, out, {"argmax": None})


def _pool_gradient(compute: Function, features: list[Tensor], rois: Tensor, size: Any, *rest: Any) -> Tensor:
    scales, min_cells, _ = rest
    arguments = (features, rois, size, _fits_narrow(features), scales, min_cells)
    out, argmax = compute(name="roi_pool_with_argmax", arguments=arguments)
    return _attach(out, argmax, features, rois, scales, min_cells)


def _attach(out: Tensor, argmax: Tensor, features: list[Tensor], rois: Tensor, *levels: Any) -> Tensor:
    """`levels` are the `scales` and `min_cells` that choose each box's level."""
    settings = shared.layout_of(features) + levels
    return attach([out], features, [rois, argmax], lambda *some: _backward_op(*some, *settings))[0]


def _fits_narrow(features: Sequence[Tensor]) -> bool:
    """Whether 16 bits can number the cells. A dynamic size counts as large, so that it stays dynamic."""
    cells = 0
    for level in features:
        shape = level.shape
        cells += shape[2] * shape[3] if len(shape) == 4 else 0
    return isinstance(cells, int) and cells < 2**16


def _with_argmax_outputs(
    features: list[Tensor], rois: Tensor, size: Sequence[int], narrow: bool, scales: list[float], _: float
) -> tuple[Tensor, Tensor]:
    out = shared.output(features, rois, size, scales, AXIS_ALIGNED, fake=True)
    return out, torch.empty_like(out, dtype=torch.int16 if narrow else torch.int32)


def _with_argmax(
    features: list[Tensor], rois: Tensor, size: Any, narrow: bool, scales: list[float], min_cells: float
) -> tuple[Tensor, Tensor]:
    out = shared.output(features, rois, size, scales, AXIS_ALIGNED)
    if narrow and not _fits_narrow(features):
        raise ValueError(f"narrow needs fewer than 65,536 cells, got {[list(f.shape[2:]) for f in features]}")
    argmax = out.new_empty(*out.shape, dtype=torch.int16 if narrow else torch.int32)
    shared.forward(native.core.roi_pool, features, rois, scales, min_cells, out, {"argmax": argmax})
    return out, argmax


def _with_argmax_gradient(
    compute: Function, features: list[Tensor], rois: Tensor, _: Sequence[int], __: bool, *rest: Any
) -> tuple[Tensor, Tensor]:
    out, argmax = compute()
    return _attach(out, argmax, features, rois, *rest), argmax


def _backward(grad: Tensor, rois: Tensor, argmax: Tensor, *rest: Any) -> list[Tensor]:
    if argmax.shape != grad.shape or argmax.dtype not in (torch.int16, torch.int32):
        got = f"{argmax.dtype} {list(argmax.shape)}"
        raise ValueError(f"argmax must be int16 or int32 in the shape of grad, {list(grad.shape)}, got {got}")
    checks.check_real("argmax", argmax)
    checks.check_same_device("argmax", argmax, "grad", grad)
    options = {"argmax": argmax.contiguous()}
    return shared.backward(native.core.roi_pool, options, AXIS_ALIGNED, grad, rois, *rest)


def in_output_order(argmax: Tensor) -> Tensor:
    """The argmax has the output's shape but the kernels' own order: see csrc/common/pooling/roi_pool.h."""
    count, _, height, width = argmax.shape
    groups = [group.reshape(count, height, width, group.shape[1]) for group in argmax.split(16, dim=1)]
    return torch.cat(groups, dim=3).permute(0, 3, 1, 2)


def _gather_at_argmax(*tensors: Tensor) -> list[Tensor]:
    """The backward pass scatters each bin to its argmax, so its own backward pass gathers from there."""
    *levels, rois, argmax = tensors
    maps = torch.cat(
        [level.reshape(*level.shape[:2], level.shape[2] * level.shape[3]) for level in levels], dim=2
    )
    indices = in_output_order(argmax)
    images = rois[:, 0].long()[:, None, None, None]
    channels = torch.arange(maps.shape[1], device=maps.device)[:, None, None]
    cells = torch.where(indices == -1, 0, indices.long() % 256**argmax.itemsize)
    offsets = (images * maps.shape[1] + channels) * maps.shape[2] + cells
    return [
        torch.where(indices == -1, 0, maps.reshape(-1).index_select(0, offsets.flatten()).view(offsets.shape))
    ]


_op = shared.register_forward(
    "roi_pool(Tensor input, Tensor rois, SymInt[2] output_size, float spatial_scale) -> Tensor",
    _pool,
    _pool_gradient,
)
pyramid_op = shared.register_forward(
    "pyramid_roi_pool(Tensor[] features, Tensor rois, SymInt[2] output_size, float[] scales, float min_cells)"
    " -> Tensor",
    _pool,
    _pool_gradient,
)
register(
    "roi_pool_with_argmax(Tensor[] features, Tensor rois, SymInt[2] output_size, bool narrow, float[] scales,"
    " float min_cells) -> (Tensor, Tensor)",
    kernel=_with_argmax,
    outputs=_with_argmax_outputs,
    gradient=_with_argmax_gradient,
    differentiable=["features"],
)
_backward_op = register(
    "roi_pool_backward(Tensor grad, Tensor rois, Tensor argmax, SymInt[] sizes, bool channels_last,"
    " float[] scales, float min_cells) -> Tensor[]",
    kernel=_backward,
    outputs=lambda grad, rois, _, *rest: shared.gradients(grad, rois, *rest, kind=AXIS_ALIGNED),
    gradient=lambda compute, grad, rois, argmax, *_: attach(
        compute(), [grad], [rois, argmax], _gather_at_argmax
    ),
    differentiable=["grad"],
)
