"""Registers ops as `torch.ops.roiops.*`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_LIBRARY = torch.library.Library("roiops", "DEF")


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
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"roiops::{name}", fake, lib=_LIBRARY)
    if with_grad is None:
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
        return
    op = getattr(torch.ops.roiops, name).default

    def route(first: Tensor | list[Tensor], *rest: Any) -> Any:
        needs_grad = False
        for tensor in [first] if isinstance(first, Tensor) else first:
            needs_grad |= tensor.requires_grad
            if forward_ad.unpack_dual(tensor).tangent is not None:
                raise NotImplementedError(f"roiops.{name} has no forward-mode derivative")
        if needs_grad and torch.is_grad_enabled():
            return with_grad(first, *rest)
        with torch._C._AutoDispatchBelowAutograd():
            return op(first, *rest)

    _LIBRARY.impl(name, route, "Autograd")
