"""The sweep: each op beside one peer over the sizes, dtypes and layouts that users bring.

The peer is torchvision, except for deformable attention.
One axis at a time moves away from a small base case, and the corners move several. All input is generated.
For bfloat16, and for NMS in float16, torchvision casts to float32 and back. Its float16 pooling is timed as
it is, but sums in float16, so the result to agree with is that of its float32.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from benchmarks.cases import collect
from benchmarks.work import TORCHVISION, Case, Work
from roiops._runtime import native

# For each axis and each label on it, the changes to the base case.
Axes = dict[str, dict[str, dict[str, Any]]]
TARGETS = {TORCHVISION: 1}
LAYOUTS = {
    "contiguous": lambda features: features,
    "channels_last": lambda features: features.contiguous(memory_format=torch.channels_last),
    "cropped": lambda features: torch.nn.functional.pad(features, (0, 3, 0, 3))[..., :-3, :-3],
}


def along(field: str, *values: Any, **others: Any) -> dict[str, dict[str, Any]]:
    def label(value: Any) -> str:
        if isinstance(value, tuple):
            return "×".join(map(str, value))
        return f"{value:,}" if isinstance(value, int) else str(value).removeprefix("torch.")

    note = "".join(f" with {label(value)} {name}" for name, value in others.items())
    return {label(value) + note: {field: value, **others} for value in values}


@contextmanager
def using(instruction_set: str | None) -> Iterator[None]:
    before = native.core.cpu.instruction_set()
    native.core.cpu.select_instruction_set(instruction_set or before)
    try:
        yield
    finally:
        native.core.cpu.select_instruction_set(before)


def close(error: float, ours: Any, theirs: Any) -> None:
    """Looks closely only at unequal values, because the gradient of a large map is mostly zeros."""
    for mine, other in zip(ours, theirs, strict=True) if isinstance(ours, tuple) else [(ours, theirs)]:
        assert mine.shape == other.shape, f"the shapes are {mine.shape} and {other.shape}"
        unequal = (mine != other).nonzero(as_tuple=True)
        torch.testing.assert_close(mine[unequal], other[unequal], rtol=error, atol=2 * error)


def instruction_sets(device: str) -> Axes:
    """The axis that `using` serves. Only the CPU has it."""
    if device != "cpu":
        return {}
    return {"instruction set": along("instruction_set", *native.core.cpu.instruction_sets())}


def varied(
    name: str, build: Callable[..., Work], base: Any, axes: Axes, peer: str = TORCHVISION
) -> list[Case]:
    """A case for each step along each axis. `build` first takes `base`, a dataclass, with the changes."""
    return [
        Case(name, label, partial(build, replace(base, **changes)), {peer: 1}, axis=axis)
        for axis, steps in axes.items()
        for label, changes in steps.items()
    ]


def hard_input(name: str, size: str, build: Callable[..., Work], memory_limit: float | None = None) -> Case:
    """An input on which a kernel that is built for the usual ones can lose badly."""
    return Case(name, size, build, TARGETS, headline=True, memory_limit=memory_limit, axis="hard inputs")


def cases(device: str) -> list[Case]:
    """The hard inputs come last."""
    return sorted(collect("sweep_cases", device), key=lambda case: case.headline)
