"""RoI max pooling, as in Fast R-CNN."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from roiops._ops.arguments import as_rois, int_pair
from roiops._ops.pooling import shared
from roiops._ops.pooling.module import PoolingModule
from roiops._runtime import checks, native, onnx
from roiops._runtime.registry import Function, register
from roiops._runtime.transforms import attach

torch.fx.wrap("as_rois")
torch.fx.wrap("int_pair")


def roi_pool(
    input: Tensor,
    boxes: Tensor | list[Tensor],
    output_size: int | tuple[int, int] | list[int],
    spatial_scale: float = 1.0,
) -> Tensor:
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

    def forward(self, input: Tensor, rois: Tensor | list[Tensor]) -> Tensor:
        return roi_pool(input, rois, self.output_size, self.spatial_scale)


def _pool(
    features: list[Tensor], rois: Tensor, size: Sequence[int], scales: Sequence[float], min_cells: float
) -> Tensor:
    out = shared.checked_output(features, rois, size, scales)
    return shared.forward(native.core.roi_pool, features, rois, scales, min_cells, out, argmax=None)


def _pool_gradient(
    compute: Function, features: list[Tensor], rois: Tensor, size: Sequence[int], *rest: Any
) -> Tensor:
    arguments = (features, rois, size, _fits_narrow(features), *rest)
    out, argmax = compute(name="roi_pool_with_argmax", arguments=arguments)
    return _attach(out, argmax, features, rois, rest)


def _attach(
    out: Tensor, argmax: Tensor, features: list[Tensor], rois: Tensor, rest: tuple[Any, ...]
) -> Tensor:
    settings = shared.layout_of(features) + rest
    return attach([out], features, [rois, argmax], lambda *some: _backward_op(*some, *settings))[0]


def onnx_rounded(boxes: Tensor) -> Tensor:
    """As int64, with halves away from 0."""
    boxes = boxes.clamp(-(2.0**40), 2.0**40)
    whole = boxes.long()
    return whole + (2 * (boxes - whole.to(boxes.dtype))).long()


def _onnx_node(level: Tensor, images: Tensor, boxes: Tensor, size: Sequence[int]) -> Tensor:
    """The node would cut bins in floats, and read a cell too many. So each bin goes to it as a RoI."""
    cells = onnx_rounded(boxes)
    top, bottom = _onnx_bins(cells[:, 1:2], cells[:, 3:4], size[0])
    left, right = _onnx_bins(cells[:, 0:1], cells[:, 2:3], size[1])
    columns = (images[:, None, None], left[:, None], top[..., None], right[:, None], bottom[..., None])
    # onnxruntime has no other type for this node.
    rois = torch.stack([column.float().expand(-1, *size) for column in columns], dim=3).reshape(-1, 5)
    shape = (rois.shape[0], level.shape[1], 1, 1)
    pooled = onnx.node("MaxRoiPool", level.float(), rois, shape=shape, dtype=rois.dtype, pooled_shape=[1, 1])
    return pooled.reshape(-1, *size, level.shape[1]).permute(0, 3, 1, 2).to(boxes.dtype)


def _onnx_bins(first: Tensor, last: Tensor, bins: int) -> tuple[Tensor, Tensor]:
    """Each bin's first and last cell `[K, bins]`, from those of the RoIs `[K, 1]`."""
    edges = torch.arange(bins + 1, device=first.device) * ((last - first).clamp(min=0) + 1)
    starts, ends = (
        first + onnx.node("Div", part, part.new_full((1,), bins), shape=part.shape, dtype=part.dtype)
        for part in (edges[:, :-1], edges[:, 1:] - 1)
    )
    return starts.clamp(-1, 2**24), ends.clamp(-1, 2**24)


def _fits_narrow(features: Sequence[Tensor]) -> bool:
    """Whether 16 bits can number the cells. A dynamic size counts as large, so that it stays dynamic."""
    cells = 0
    for level in features:
        shape = level.shape
        cells += shape[2] * shape[3] if len(shape) == 4 else 0
    return isinstance(cells, int) and cells < 2**16


def _with_argmax_outputs(
    features: list[Tensor], rois: Tensor, size: Sequence[int], narrow: bool, *rest: Any
) -> tuple[Tensor, Tensor]:
    out = shared.output(features, rois, size, *rest)
    return out, torch.empty_like(out, dtype=torch.int16 if narrow else torch.int32)


def _with_argmax(
    features: list[Tensor],
    rois: Tensor,
    size: Sequence[int],
    narrow: bool,
    scales: list[float],
    min_cells: float,
) -> tuple[Tensor, Tensor]:
    out = shared.checked_output(features, rois, size, scales)
    if narrow and not _fits_narrow(features):
        raise ValueError(f"narrow needs fewer than 65,536 cells, got {[list(f.shape[2:]) for f in features]}")
    argmax = out.new_empty(*out.shape, dtype=torch.int16 if narrow else torch.int32)
    return shared.forward(native.core.roi_pool, features, rois, scales, min_cells, out, argmax=argmax), argmax


def _with_argmax_gradient(
    compute: Function, features: list[Tensor], rois: Tensor, _: Sequence[int], __: bool, *rest: Any
) -> tuple[Tensor, Tensor]:
    out, argmax = compute()
    return _attach(out, argmax, features, rois, rest), argmax


def _backward(grad: Tensor, rois: Tensor, argmax: Tensor, *rest: Any) -> list[Tensor]:
    if argmax.shape != grad.shape or argmax.dtype not in (torch.int16, torch.int32):
        got = f"{argmax.dtype} {list(argmax.shape)}"
        raise ValueError(f"argmax must be int16 or int32 in the shape of grad, {list(grad.shape)}, got {got}")
    checks.check_real("argmax", argmax)
    checks.check_beside("argmax", argmax, "grad", grad)
    return shared.backward(native.core.roi_pool, grad, rois, *rest, argmax=argmax.contiguous())


def in_output_order(argmax: Tensor) -> Tensor:
    """The argmax has the output's shape but the kernels' own order: see csrc/common/pooling/roi_pool.h."""
    count, _, height, width = argmax.shape
    groups = [group.reshape(count, height, width, group.shape[1]) for group in argmax.split(16, dim=1)]
    return torch.cat(groups, dim=3).permute(0, 3, 1, 2)


def _read_winners(*tensors: Tensor) -> list[Tensor]:
    """The backward pass sends each bin to its winner, so its own backward pass reads each winner."""
    *levels, rois, argmax = tensors
    maps = torch.cat(
        [level.reshape(*level.shape[:2], level.shape[2] * level.shape[3]) for level in levels], dim=2
    )
    winners = in_output_order(argmax)
    images = rois[:, 0].long()[:, None, None, None]
    channels = torch.arange(maps.shape[1], device=maps.device)[:, None, None]
    cells = torch.where(winners == -1, 0, winners.long() % 256**argmax.itemsize)
    places = (images * maps.shape[1] + channels) * maps.shape[2] + cells
    return [
        torch.where(winners == -1, 0, maps.reshape(-1).index_select(0, places.flatten()).view(places.shape))
    ]


_op, pyramid_op = shared.register_forward("roi_pool", "", _pool, _pool_gradient, _onnx_node)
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
    outputs=lambda grad, rois, _, *rest: shared.gradients(grad, rois, *rest),
    gradient=lambda compute, grad, rois, argmax, *_: attach(compute(), [grad], [rois, argmax], _read_winners),
    differentiable=["grad"],
)
