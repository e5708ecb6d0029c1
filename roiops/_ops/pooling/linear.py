"""Registers a pooling op that is linear in the features, so that each pass is the other's derivative."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from roiops._ops.pooling import shared
from roiops._runtime import native
from roiops._runtime.registry import Function, register
from roiops._runtime.transforms import attach


def register_linear(
    name: str,
    options: str,
    named: Callable[..., dict[str, Any]],
    node: Function | None,
    kind: shared.Kind = shared.UPRIGHT,
) -> tuple[Function, Function]:
    """`shared.register_forward` for the core's function `name`, and `NAME_backward` with it.

    Args:
        options: the end of the schemas.
        named: checks the options, and gives them as the core takes them.
    """

    def forward(
        features: list[Tensor],
        rois: Tensor,
        size: Sequence[int],
        scales: Sequence[float],
        min_cells: float,
        *rest: Any,
    ) -> Tensor:
        out, kernel = shared.checked_output(features, rois, size, scales, kind), getattr(native.core, name)
        return shared.forward(kernel, features, rois, scales, min_cells, out, **named(*rest))

    def backward(
        grad: Tensor,
        rois: Tensor,
        sizes: Sequence[int],
        channels_last: bool,
        scales: Sequence[float],
        min_cells: float,
        *rest: Any,
    ) -> list[Tensor]:
        kernel, settings = getattr(native.core, name), named(*rest)
        return shared.backward(kernel, grad, rois, sizes, channels_last, scales, min_cells, kind, **settings)

    def gradient(
        compute: Function, features: list[Tensor], rois: Tensor, _: Sequence[int], *rest: Any
    ) -> Tensor:
        out, layout = compute(), shared.layout_of(features)
        return attach([out], features, [rois], lambda grad, rois: backward_op(grad, rois, *layout, *rest))[0]

    def backward_gradient(
        compute: Function, grad: Tensor, rois: Tensor, _: Sequence[int], __: bool, *rest: Any
    ) -> list[Tensor]:
        size = list(grad.shape[2:])
        return attach(compute(), [grad], [rois], lambda *some: [pyramid_op(some[:-1], some[-1], size, *rest)])

    op, pyramid_op = shared.register_forward(name, options, forward, gradient, node, kind)
    backward_op = register(
        f"{name}_backward(Tensor grad, Tensor rois, SymInt[] sizes, bool channels_last, float[] scales,"
        f" float min_cells{options}) -> Tensor[]",
        kernel=backward,
        outputs=partial(shared.gradients, kind=kind),
        gradient=backward_gradient,
        differentiable=["grad"],
    )
    return op, pyramid_op
