"""The overlap of rotated boxes."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, float32, strided

from roiops import reference
from roiops._ops.boxes import pairs
from roiops._runtime import checks, native
from roiops._runtime.native import dense, work_dtype
from roiops._runtime.registry import Function, register
from roiops._runtime.transforms import attach

# What `over` becomes when the two sets of boxes change places.
_SWAPPED = {"union": "union", "first": "second", "second": "first"}


def box_iou_rotated(boxes1: Tensor, boxes2: Tensor, paired: bool = False, over: str = "union") -> Tensor:
    """The `[..., N, M]` intersection over union of `[..., N, 5]` and `[..., M, 5]` rotated boxes.

    A box is `(cx, cy, w, h, angle)`, in degrees counter-clockwise on the screen. One that is empty, inverted
    or not finite has IoU 0 with everything. The leading dimensions broadcast.

    Args:
        paired: give `[..., N]`, the IoU of each box with the one in the same row of the other set.
        over: `"first"` divides the shared area by that of the box from `boxes1`, instead of by the union.
    """
    if torch.jit.is_scripting():
        return torch.ops.roiops.box_iou_rotated(boxes1, boxes2, paired, over)
    return _op(boxes1, boxes2, paired, over)


def _shape(boxes1: Tensor, boxes2: Tensor, paired: bool) -> list[int]:
    shape = pairs.matrix_shape(boxes1, boxes2, 5)
    if paired and checks.sizes_differ(shape.pop(), shape[-1]):
        got = f"{list(boxes1.shape)} and {list(boxes2.shape)}"
        raise ValueError(f"boxes1 and boxes2 must hold as many boxes to be paired, got {got}")
    return shape


def _output(boxes1: Tensor, boxes2: Tensor, paired: bool, over: str) -> Tensor:
    if over != "union" and over != "first":
        raise ValueError(f"over must be 'union' or 'first', got {over!r}")
    return boxes1.new_empty(*_shape(boxes1, boxes2, paired), dtype=work_dtype(boxes1, boxes2))


def _as_list(boxes: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Paired boxes as the core takes them, with no leading dimensions."""
    return dense(boxes if len(shape) == 1 else boxes.expand(*shape, 5).flatten(0, -2), dtype)


def _fast_path_rows(boxes: Tensor) -> int:
    """How many boxes there are if the CPU kernel can take them as they are, and else 0."""
    shape = boxes.shape
    plain = boxes.dtype is float32 and boxes.is_cpu and boxes.layout is strided
    fits = len(shape) == 2 and shape[1] == 5 and shape[0] <= checks.MAX_BOXES
    return shape[0] if plain and fits and boxes.is_contiguous() else 0


def _box_iou_rotated(boxes1: Tensor, boxes2: Tensor, paired: bool, over: str) -> Tensor:
    kernel = native.core.box_iou_rotated
    if (
        over == "union"
        and not paired
        and (rows := _fast_path_rows(boxes1))
        and (columns := _fast_path_rows(boxes2))
    ):
        out = boxes1.new_empty(rows, columns)  # the general way would take a third of a small call's time
        kernel(first=boxes1, second=boxes2, paired=False, over=over, out=out)
        return out
    out = _output(boxes1, boxes2, paired, over)
    dtype = out.dtype
    if not out.numel():
        return out
    if paired:
        first, second = _as_list(boxes1, out.shape, dtype), _as_list(boxes2, out.shape, dtype)
        kernel(first=first, second=second, paired=True, over=over, out=out.flatten())
    else:
        pairs.run(partial(kernel, paired=False, over=over), boxes1, boxes2, out=out)
    return out


def _backward_output(grad: Tensor, boxes1: Tensor, boxes2: Tensor, paired: bool, over: str) -> Tensor:
    shape = _shape(boxes1, boxes2, paired)
    checks.check_shape("grad", grad, shape)
    checks.check_same_device("grad", grad, "boxes1", boxes1)
    return boxes1.new_empty(*(shape if paired else shape[:-1]), 5, dtype=work_dtype(boxes1, boxes2))


def _backward(grad: Tensor, boxes1: Tensor, boxes2: Tensor, paired: bool, over: str) -> Tensor:
    """The gradient of `boxes1`. Autograd sums it over what was broadcast."""
    out = _backward_output(grad, boxes1, boxes2, paired, over)
    if not grad.numel():
        return out.zero_()
    grad, kernel = grad.to(out.dtype), partial(native.core.box_iou_rotated_backward, paired=paired, over=over)
    if paired:
        first, second = _as_list(boxes1, grad.shape, out.dtype), _as_list(boxes2, grad.shape, out.dtype)
        kernel(first=first, second=second, grad=grad.flatten(), out=out.flatten(0, -2))
    else:
        pairs.run(kernel, boxes1, boxes2, grad=grad, out=out)
    return out


def _gradient(compute: Function, boxes1: Tensor, boxes2: Tensor, paired: bool, over: str) -> Tensor:
    wanted = boxes1.requires_grad, boxes2.requires_grad

    def pull_back(grad: Tensor, first: Tensor, second: Tensor) -> Sequence[Tensor | None]:
        by_column = grad if paired else grad.transpose(-1, -2)
        return (
            _backward_op(grad, first, second, paired, over) if wanted[0] else None,
            _backward_op(by_column, second, first, paired, _SWAPPED[over]) if wanted[1] else None,
        )

    return attach([compute()], (boxes1, boxes2), (boxes1, boxes2), pull_back)[0]


def _second_gradient(
    compute: Function, grad: Tensor, boxes1: Tensor, boxes2: Tensor, paired: bool, over: str
) -> Tensor:
    """The kernel has no derivative of its own, so this takes the reference's."""

    def ratios(second: Tensor, first: Tensor) -> Tensor:
        if over != "second":
            return reference.box_iou_rotated(first, second, paired, over)
        swapped = reference.box_iou_rotated(second, first, paired, "first")
        return swapped if paired else swapped.transpose(-1, -2)

    def backward(grad: Tensor, first: Tensor, second: Tensor) -> Tensor:
        first = first.expand(*grad.shape[: -1 if paired else -2], -1, -1)
        return torch.func.vjp(partial(ratios, second), first)[1](grad)[0]

    def pull_back(outer: Tensor, *saved: Tensor) -> Sequence[Tensor]:
        return torch.func.vjp(backward, *(each.to(outer.dtype) for each in saved))[1](outer)

    return attach([compute()], (grad, boxes1, boxes2), (grad, boxes1, boxes2), pull_back)[0]


_op: Function = register(
    "box_iou_rotated(Tensor boxes1, Tensor boxes2, bool paired, str over) -> Tensor",
    kernel=_box_iou_rotated,
    outputs=_output,
    gradient=_gradient,
    differentiable=["boxes1", "boxes2"],
    batching=lambda _, dims, *given: (_op(*pairs.batched(dims[:2], given[:2], 5), *given[2:]), 0),
)
_backward_op = register(
    "box_iou_rotated_backward(Tensor grad, Tensor boxes1, Tensor boxes2, bool paired, str over) -> Tensor",
    kernel=_backward,
    outputs=_backward_output,
    gradient=_second_gradient,
    differentiable=["grad", "boxes1", "boxes2"],
)
