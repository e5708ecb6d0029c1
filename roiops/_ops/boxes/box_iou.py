"""The overlap of boxes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from roiops import reference
from roiops._ops.boxes import pairs
from roiops._ops.boxes.formats import as_corners, rotated_iou
from roiops._runtime import checks, native
from roiops._runtime.native import work_dtype
from roiops._runtime.registry import Function, register
from roiops._runtime.transforms import attach

torch.fx.wrap("as_corners")
torch.fx.wrap("rotated_iou")
torch.fx.wrap("iou_once_format_is_known")


def box_iou(boxes1: Tensor, boxes2: Tensor, fmt: str = "xyxy") -> Tensor:
    """The `[..., N, M]` intersection over union of `[..., N, 4]` and `[..., M, 4]` boxes.

    The leading dimensions broadcast. A box that is empty, inverted or not finite has IoU 0 with everything.

    Args:
        fmt: `"xyxy"` for corners, `"xywh"` for the top-left corner and the size, or `"cxcywh"` for the centre
            and the size. Rotated boxes, as `box_iou_rotated` treats them, are `"cxcywhr"`, `"xywhr"` for the
            first corner in place of the centre, or `"xyxyxyxy"` for all four corners.
    """
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript must see this test alone)
        if isinstance(fmt, torch.fx.Proxy):
            return iou_once_format_is_known(boxes1, boxes2, fmt)
    if fmt in ["cxcywhr", "xywhr", "xyxyxyxy"]:
        return rotated_iou(boxes1, boxes2, fmt)
    if fmt != "xyxy":
        boxes1, boxes2 = as_corners(boxes1, fmt, "boxes1"), as_corners(boxes2, fmt, "boxes2")
    if torch.jit.is_scripting():
        return torch.ops.roiops.box_iou(boxes1, boxes2)
    return _op(boxes1, boxes2)


def iou_once_format_is_known(boxes1: Tensor, boxes2: Tensor, fmt: str) -> Tensor:
    """What torch.fx records when the format is an input of the graph."""
    return box_iou(boxes1, boxes2, fmt)


def _output(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    return boxes1.new_empty(*pairs.matrix_shape(boxes1, boxes2, 4), dtype=work_dtype(boxes1, boxes2))


def _box_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    out = _output(boxes1, boxes2)
    if out.numel():
        pairs.run(native.core.box_iou, boxes1, boxes2, out=out)
    return out


def _backward_output(grad: Tensor, boxes1: Tensor, boxes2: Tensor) -> Tensor:
    shape = pairs.matrix_shape(boxes1, boxes2, 4)
    checks.check_shape("grad", grad, shape)
    checks.check_same_device("grad", grad, "boxes1", boxes1)
    return boxes1.new_empty(*shape[:-1], 4, dtype=work_dtype(boxes1, boxes2))


def _backward(grad: Tensor, boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """The gradient of `boxes1`. Autograd sums it over what was broadcast."""
    out = _backward_output(grad, boxes1, boxes2)
    if not grad.numel():
        return out.zero_()
    pairs.run(native.core.box_iou_backward, boxes1, boxes2, grad=grad.to(out.dtype), out=out)
    return out


def _gradient(compute: Function, *boxes: Tensor) -> Tensor:
    wanted = [each.requires_grad for each in boxes]

    def pull_back(grad: Tensor, first: Tensor, second: Tensor) -> Sequence[Tensor | None]:
        if torch.is_grad_enabled():  # a second derivative may follow, which the kernel does not have
            grads = torch.func.vjp(reference.box_iou, first.to(grad.dtype), second.to(grad.dtype))[1](grad)
            return [each if needed else None for each, needed in zip(grads, wanted, strict=True)]
        return (
            _backward_op(grad, first, second) if wanted[0] else None,
            _backward_op(grad.transpose(-1, -2), second, first) if wanted[1] else None,
        )

    return attach([compute()], boxes, boxes, pull_back)[0]


_op: Function = register(
    "box_iou(Tensor boxes1, Tensor boxes2) -> Tensor",
    kernel=_box_iou,
    outputs=_output,
    gradient=_gradient,
    differentiable=["boxes1", "boxes2"],
    batching=lambda _, dims, *both: (_op(*pairs.batched(dims, both, 4)), 0),
)
_backward_op = register(
    "box_iou_backward(Tensor grad, Tensor boxes1, Tensor boxes2) -> Tensor",
    kernel=_backward,
    outputs=_backward_output,
)
