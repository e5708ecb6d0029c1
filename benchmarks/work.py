"""What a case is: sides to time, and what it means for them to agree.

Every side is called through its public Python function, so argument checks and allocation count.

A case's compulsory bytes are its inputs read once and its results written once. No argmax or scratch counts.
With `max_output`, only that many boxes count as read. A pyramid counts in full, though RoIs cover only part.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.inputs import Proposals
from benchmarks.timing import Side, threads

OURS, TORCHVISION, OPENVINO, ONNXRUNTIME = "roiops", "torchvision", "OpenVINO", "onnxruntime"
OPENCV, TRANSFORMERS = "OpenCV", "transformers"
ONE_THREAD, FEWER_BOXES = "roiops on 1 thread", "a tenth of the boxes"
WITHOUT = "the same without them"
UPRIGHT = "roi_align at angle 0"
ATOMIC = "roiops by default"  # the backward pass that need not be deterministic
FILL, PLAIN = "filling the output", "plain conv2d"
UNCHECKED = (FILL, PLAIN)  # sides whose results are not meant to be ours
FLOOR = "the memory floor"  # not a side, but a limit can name it

identical = partial(torch.testing.assert_close, rtol=0, atol=0)


@dataclass(frozen=True)
class Work:
    """A case with its input in place."""

    sides: Mapping[str, Side]  # ours, and each thing that it is set against
    reads: Sequence[Tensor]
    check: Callable[[Any, Any], None] = identical  # raises AssertionError unless ours and a peer's agree
    expected: Callable[[], Any] | None = (
        None  # checked in place of torchvision's result, where that is inexact
    )
    calls: int = 1  # in each sample


@dataclass(frozen=True)
class Case:
    name: str
    size: str
    build: Callable[[Proposals, str], Work]  # given the device
    targets: Mapping[str, float] = field(default_factory=dict)  # at least so many times faster than each side
    limits: Mapping[str, float] = field(default_factory=dict)  # at most so many times the time of each
    headline: bool = False  # drawn in the chart, or listed after the sweep's summary
    reuses_memory: bool = False
    memory_limit: float | None = None  # in the sweep: at most so many times torchvision's peak
    axis: str = ""  # what a case of the sweep varies

    @property
    def label(self) -> str:
        return f"{self.name}, {self.axis}: {self.size}" if self.axis else self.name


def pair(ours: Callable[[], Any], theirs: Callable[[], Any]) -> dict[str, Side]:
    return {OURS: Side(ours), TORCHVISION: Side(theirs)}


def two_threads(build: Callable[..., Work], *arguments: Any) -> Work:
    """Our side of what `build` makes, on two threads against one."""
    work = build(*arguments)
    call = work.sides[OURS].call
    return replace(
        work, sides={OURS: Side(call, partial(threads, 2)), ONE_THREAD: Side(call, partial(threads, 1))}
    )


def unpadded(rows: Tensor, counts: Tensor) -> list[Tensor]:
    return [row[:count] for row, count in zip(rows, counts.tolist(), strict=True)]
