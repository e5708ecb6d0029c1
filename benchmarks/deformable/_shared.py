"""What the deformable cases share.

Slopes jump at a cell's centre, and libraries round positions differently, so no sample lies within a
hundredth of a cell of one. In half precision the positions stay float32, as under autocast, and the peers
compute in float32 and cast back, as autocast makes them on a GPU.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks import timing
from benchmarks.inputs import seeded
from benchmarks.timing import Side
from benchmarks.work import ATOMIC, OURS, Work

FORWARD, BOTH = "forward", "forward+backward"
_ERROR = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float32: 2e-4, torch.float64: 1e-9}


def off_centres(positions: Tensor) -> Tensor:
    return positions.floor() + (positions - positions.floor()).clamp(0.01, 0.99)


def widened(function: Callable[..., Tensor], first: Tensor, *rest: Tensor) -> Tensor:
    if first.itemsize > 2:
        return function(first, *rest)
    return function(first.float(), *(each.float() for each in rest)).to(first.dtype)


def side(
    passes: str, function: Callable[..., Tensor], inputs: Sequence[Tensor], shape: Sequence[int]
) -> Side:
    """Runs `passes` of a function whose output has `shape`. Every input gets a gradient."""
    if passes == FORWARD:
        return Side(partial(function, *inputs))
    leaves = [each.detach().requires_grad_() for each in inputs]
    grad = (torch.randn(*shape, generator=seeded(1)) / 4).to(inputs[0])

    def both() -> tuple[Tensor, ...]:
        out = function(*leaves)
        return out.detach(), *torch.autograd.grad(out, leaves, grad)

    return Side(both)


def close(dtype: torch.dtype, ours: Any, theirs: Any) -> None:
    """A sum's error follows the size of its terms, so each tensor's largest value sets its tolerance."""
    for mine, other in zip(ours, theirs, strict=True) if isinstance(ours, tuple) else [(ours, theirs)]:
        torch.testing.assert_close(mine, other, rtol=0, atol=_ERROR[dtype] * float(mine.abs().max()))


def beside_atomic(build: Callable[..., Work], *arguments: Any) -> Work:
    work = build(*arguments)
    atomic = work.sides[OURS]
    return replace(work, sides={OURS: Side(atomic.call, timing.deterministic), ATOMIC: atomic})
