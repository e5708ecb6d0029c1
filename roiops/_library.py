"""Registers ops as `torch.ops.roiops.*`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.autograd import forward_ad

from roiops._native import check_storage

_PLAIN = frozenset([int, float, bool, list])  # quicker to tell than that something is not a tensor
_DEVICES = (torch._C.DispatchKey.CPU, torch._C.DispatchKey.CUDA)
_LIBRARY = torch.library.Library("roiops", "DEF")


def _hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """After a graph break, torch.compile would otherwise compile a kernel's own Python, pointers and all.

    Unlike `torch.compiler.disable`, this mark costs an eager call nothing and does not import the compiler.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def _functionalize(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """The ONNX exporter functionalizes every graph, however it was captured, so ops become nodes here.

    Eager calls never come this way.
    """
    if torch.onnx.is_in_onnx_export():
        from roiops import _onnx

        if lower := getattr(_onnx, op.overloadpacket.__name__, None):
            with mode:
                return lower(*args, **kwargs)
    return mode.__torch_dispatch__(op, types, args, kwargs)


def register(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    with_grad: Callable[..., Any] | None = None,
    tags: tuple[torch.Tag, ...] = (),
) -> None:
    """Define an op.

    Args:
        kernel: checks the arguments and runs the core. It is all that stands between a caller, compiled
            graphs included, and a raw pointer.
        fake: gives the outputs' shapes and strides without data.
        with_grad: runs instead when the first argument, a tensor or a list of them, needs a gradient.
            Without it the outputs carry none.
    """
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout, *tags))

    def run(*arguments: Any) -> Any:
        for argument in arguments:
            kind = type(argument)
            if kind is list and argument and isinstance(argument[0], Tensor):
                for tensor in argument:
                    check_storage(tensor)
            elif kind not in _PLAIN and isinstance(argument, Tensor):
                check_storage(argument)
        return kernel(*arguments)

    _LIBRARY.impl(name, _hidden_from_dynamo(run), "CompositeExplicitAutograd")
    torch.library.register_fake(f"roiops::{name}", fake, lib=_LIBRARY)
    torch.library.register_torch_dispatch(
        f"roiops::{name}", FunctionalTensorMode, _functionalize, lib=_LIBRARY
    )
    if with_grad is None:
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
        return
    op = getattr(torch.ops.roiops, name).default

    def route(keys: Any, first: Tensor | list[Tensor], *rest: Any) -> Any:
        needs_grad = False
        for tensor in [first] if isinstance(first, Tensor) else first:
            needs_grad |= tensor.requires_grad
            if forward_ad.unpack_dual(tensor).tangent is not None:
                raise NotImplementedError(f"roiops.{name} has no forward-mode derivative")
        if needs_grad and torch.is_grad_enabled():
            return with_grad(first, *rest)
        if (keys & torch._C._after_autograd_keyset).highestPriorityTypeId() in _DEVICES:
            return run(first, *rest)  # no mode or subclass is waiting, so spare a second dispatch
        with torch._C._AutoDispatchBelowAutograd():
            return op(first, *rest)

    _LIBRARY.impl(name, _hidden_from_dynamo(route), "Autograd", with_keyset=True)
