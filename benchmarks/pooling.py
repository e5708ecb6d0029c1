"""The pooling cases.

Max pooling must agree bit for bit. The incoming gradient holds small whole numbers, which sum exactly in
any order. RoIAlign, at sampling ratio 2, must agree within rounding. The pyramid is `MultiScaleRoIAlign`.
torchvision has no deterministic backward kernel, so ours is set against its atomic one.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import torch
import torchvision
from torch import Tensor

import roiops
from benchmarks import engines
from benchmarks.inputs import MAP, PYRAMID, PYRAMID_STRIDES, STRIDE, Proposals, detector_boxes, seeded
from benchmarks.timing import Side
from benchmarks.work import FILL, ONE_THREAD, OURS, TORCHVISION, Work, identical, pair

_BINS, _SAMPLING_RATIO = 7, 2
_interpolated = partial(torch.testing.assert_close, rtol=1e-4, atol=2e-3)


@contextmanager
def _deterministic() -> Iterator[None]:
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


@contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def sides_for(
    passes: str,
    ours: Callable[[], Tensor],
    theirs: Callable[[], Tensor],
    maps: list[Tensor],
    count: int,
    bins: int = _BINS,
) -> tuple[dict[str, Side], list[Tensor]]:
    """The sides that run `passes` of a pooling of `count` RoIs, and what they read besides the RoIs."""
    if passes == "forward":
        return pair(ours, theirs), maps
    for level in maps:
        level.requires_grad_()
    device, shape = maps[0].device, (count, maps[0].shape[1], bins, bins)
    generator = torch.Generator(device).manual_seed(0)
    grad = torch.randint(1, 9, shape, generator=generator, device=device, dtype=maps[0].dtype)

    def both(forward: Callable[[], Tensor]) -> tuple[Tensor, ...]:
        out = forward()
        return out.detach(), *torch.autograd.grad(out, maps, grad)

    def backward(out: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(out, maps, grad, retain_graph=True)

    if passes == "forward+backward":
        return pair(partial(both, ours), partial(both, theirs)), [*maps, grad]
    sides = {
        OURS: Side(partial(backward, ours()), _deterministic if "deterministic" in passes else nullcontext),
        TORCHVISION: Side(partial(backward, theirs())),
    }
    return sides, [grad]


def one_map(
    op: str, passes: str, count: int, layout: torch.memory_format, data: Proposals, device: str
) -> Work:
    features = torch.randn(MAP, generator=seeded()).to(device, memory_format=layout)
    rois, aligns = data.rois(count).to(device), op == "roi_align"
    ours, theirs = (
        partial(getattr(library, op), features, rois, _BINS, 1 / STRIDE, *[_SAMPLING_RATIO] * aligns)
        for library in (roiops, torchvision.ops)
    )
    sides, reads = sides_for(passes, ours, theirs, [features], len(rois))
    return Work(sides, [*reads, rois], _interpolated if aligns else identical)


def pyramid(passes: str, count: int, layout: torch.memory_format, _: Proposals, device: str) -> Work:
    images, channels, height, width = PYRAMID
    generator = torch.Generator(device).manual_seed(0)
    maps = {
        str(stride): torch.randn(
            images, channels, height // stride, width // stride, generator=generator, device=device
        ).contiguous(memory_format=layout)
        for stride in PYRAMID_STRIDES
    }
    boxes = [detector_boxes(count // images, (height, width), seed).to(device) for seed in range(images)]
    ours, theirs = (
        partial(
            library.MultiScaleRoIAlign(list(maps), _BINS, _SAMPLING_RATIO),
            maps,
            boxes,
            [(height, width)] * images,
        )
        for library in (roiops, torchvision.ops)
    )
    sides, reads = sides_for(passes, ours, theirs, list(maps.values()), count)
    return Work(sides, [*reads, *boxes], _interpolated)


def beside_engines(op: str, count: int, data: Proposals, device: str) -> Work:
    """The forward pass, against every CPU peer."""
    work = one_map(op, "forward", count, torch.contiguous_format, data, device)
    features, rois = work.reads
    more = getattr(engines, op)(features, rois, _BINS, 1 / STRIDE, *[_SAMPLING_RATIO] * (op == "roi_align"))
    return replace(work, sides={**work.sides, **more})


def beside_filling(op: str, count: int, data: Proposals, device: str) -> Work:
    """The forward pass, against the engines and against filling a tensor of the output's size."""
    work = beside_engines(op, count, data, device)
    out = work.sides[OURS].result()
    sides = {name: side for name, side in work.sides.items() if name != TORCHVISION}
    return replace(work, sides={**sides, FILL: Side(partial(out.fill_, 1))})


def two_threads(op: str, passes: str, count: int, data: Proposals, device: str) -> Work:
    work = one_map(op, passes, count, torch.contiguous_format, data, device)
    call = work.sides[OURS].call
    return replace(
        work, sides={OURS: Side(call, partial(_threads, 2)), ONE_THREAD: Side(call, partial(_threads, 1))}
    )
