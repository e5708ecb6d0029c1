"""Registers a pooling op that is linear in the features, so that each pass is the other's derivative."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from roiops._ops.pooling import shared
from roiops._ops.pooling.shared import Options
from roiops._runtime import native
from roiops._runtime.registry import Function, register
from roiops._runtime.signature import parameters
from roiops._runtime.transforms import attach


def register_linear(
    *schemas: str, check: Callable[[Options], None] = lambda _: None, kind: shared.Kind = shared.AXIS_ALIGNED
) -> list[Function]:
    """Defines the ops for the core's function that the first schema names, and returns the forward ones.

    Args:
        schemas: of the op on one map, of that on a pyramid if there is one, and of the backward op.
            They all end in the same options.
        check: checks the options, and brings them to the form that the core takes.
    """
    name = schemas[0].partition("(")[0]
    extra = [(position, each) for position, (_, each) in enumerate(parameters(schemas[-1]))][6:]

    def forward(maps: Any, rois: Tensor, size: Any, scales: Any, min_cells: float, named: Options) -> Tensor:
        check(named)
        out = shared.output(maps, rois, size, scales, kind)
        return shared.forward(getattr(native.core, name), maps, rois, scales, min_cells, out, named)

    def backward(*arguments: Any) -> list[Tensor]:
        check(named := {each: arguments[position] for position, each in extra})
        return shared.backward(getattr(native.core, name), named, kind, *arguments[:6])

    def gradient(compute: Function, maps: list[Tensor], rois: Tensor, _: Any, *rest: Any) -> Tensor:
        out, (scales, min_cells, named) = compute(), rest
        settings = (*shared.layout_of(maps), scales, min_cells, *[named[each] for _, each in extra])
        return attach([out], maps, [rois], lambda grad, rois: backward_op(grad, rois, *settings))[0]

    def backward_gradient(compute: Function, grad: Tensor, rois: Tensor, *rest: Any) -> list[Tensor]:
        size, (_, _, scales, min_cells, *options) = list(grad.shape[2:]), rest

        def pool(*tensors: Tensor) -> list[Tensor]:
            if len(ops) == 1:
                return [ops[0](*tensors, size, *scales, *options)]
            return [ops[1](tensors[:-1], tensors[-1], size, scales, min_cells, *options)]

        return attach(compute(), [grad], [rois], pool)

    ops = [shared.register_forward(schema, forward, gradient, kind) for schema in schemas[:-1]]
    backward_op = register(
        schemas[-1],
        kernel=backward,
        outputs=partial(shared.gradients, kind=kind),
        gradient=backward_gradient,
        differentiable=["grad"],
    )
    return ops
