"""Gradients and batching, in the form that autograd and torch.func need from inside the dispatcher."""

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from roiops._runtime import torch_private


def each_tensor(function: Callable[[Tensor], Any], value: Any) -> Any:
    """`value`, which may be nested lists, tuples and dicts, with `function` applied to its tensors."""
    if isinstance(value, dict):
        return {key: each_tensor(function, item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(each_tensor(function, item) for item in value)
    return function(value) if isinstance(value, Tensor) else value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    each_tensor(found.append, value)
    return found


class _Attach(torch_private.SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, rule: tuple[Any, ...], *_: Tensor) -> tuple[Tensor, ...]:
        outputs, saved, ctx.pull_back = rule
        ctx.save_for_backward(*saved)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.pull_back(*grads, *ctx.saved_tensors)


def attach(
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    saved: Sequence[Tensor],
    pull_back: Callable[..., Sequence[Tensor | None]],
) -> list[Tensor]:
    """`outputs`, made to depend on `inputs`.

    Args:
        pull_back: takes a gradient for each output and then the `saved` tensors, and gives a gradient for
            each input. It must hold no other tensor, or autograd could neither free it nor see it change.
    """
    if not torch_private.transforms_active():
        return list(_Attach.apply((outputs, saved, pull_back), *inputs))
    with torch_private.single_level():
        return list(_Attach.apply((outputs, saved, pull_back), *inputs))


def vmap_by_loop(op: Callable[..., Any], info: Any, dims: Sequence[Any], *arguments: Any) -> tuple[Any, int]:
    """The rule for `vmap` that suits any op."""

    def entry(index: int, value: Any, dim: Any) -> Any:
        if isinstance(dim, (list, tuple)):
            return [entry(index, *pair) for pair in zip(value, dim, strict=True)]
        if dim is None:
            return value
        return value.select(dim, index) if info.batch_size else value.sum(dim).to(value.dtype)

    # An empty batch takes one call on zeros, to learn the shapes.
    results = [op(*entry(index, arguments, dims)) for index in range(max(info.batch_size, 1))]
    stacks = (torch.stack(parts)[: info.batch_size] for parts in zip(*map(tensors_in, results), strict=True))
    return each_tensor(lambda _: next(stacks), results[0]), 0


def in_legacy_vmap(rule: Callable[..., tuple[Any, int]], *arguments: Any) -> Any:
    """Applies a rule for `vmap` under the older one, whose own loop takes no lists of tensors."""
    level = max(map(torch_private.legacy_batch_level, tensors_in(arguments)))
    opened = partial(torch_private.legacy_unbatched, level=level)

    def dims(value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [dims(item) for item in value]
        return 0 if isinstance(value, Tensor) and len(opened(value)) else None

    info = SimpleNamespace(batch_size=max(len(opened(tensor)) for tensor in tensors_in(arguments)))
    unwrapped = each_tensor(lambda tensor: opened(tensor) if len(opened(tensor)) else tensor, arguments)
    outputs, _ = rule(info, dims(arguments), *unwrapped)
    return each_tensor(partial(torch_private.legacy_batched, level=level), outputs)
