"""What the pooling cases share.

Max pooling must agree bit for bit. The incoming gradient holds small whole numbers, which sum exactly in
any order. RoIAlign, at sampling ratio 2, must agree within rounding. The deterministic backward is set
against our default one and torchvision's, which are atomic.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch
import torchvision
from torch import Tensor

import roiops
from benchmarks import engines, inputs
from benchmarks.inputs import HEIGHT, STRIDE, WIDTH, Proposals, seeded
from benchmarks.timing import Side, deterministic
from benchmarks.work import (
    ATOMIC,
    FLOOR,
    ONE_THREAD,
    OURS,
    TORCHVISION,
    Case,
    Work,
    identical,
    pair,
    two_threads,
)

BINS, SAMPLING_RATIO = 7, 2
interpolated = partial(torch.testing.assert_close, rtol=1e-4, atol=2e-3)


def sides_for(
    passes: str,
    ours: Callable[[], Tensor],
    theirs: Callable[[], Tensor],
    maps: list[Tensor],
    count: int,
    bins: int = BINS,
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
        OURS: Side(partial(backward, ours()), deterministic if "deterministic" in passes else nullcontext),
        TORCHVISION: Side(partial(backward, theirs())),
    }
    if "deterministic" in passes:
        sides[ATOMIC] = Side(sides[OURS].call)
    return sides, [grad]


def one_map(
    op: str,
    passes: str,
    count: int,
    layout: torch.memory_format,
    data: Proposals,
    device: str,
    channels: int | None = None,
) -> Work:
    features = torch.randn(inputs.MAP[0], channels or inputs.MAP[1], *inputs.MAP[2:], generator=seeded()).to(
        device, memory_format=layout
    )
    rois, aligns = data.rois(count).to(device), op == "roi_align"
    ours, theirs = (
        partial(getattr(library, op), features, rois, BINS, 1 / STRIDE, *[SAMPLING_RATIO] * aligns)
        for library in (roiops, torchvision.ops)
    )
    sides, reads = sides_for(passes, ours, theirs, [features], len(rois))
    return Work(sides, [*reads, rois], interpolated if aligns else identical)


def small_call(op: str, passes: str, count: int, channels: int, data: Proposals, device: str) -> Work:
    """So little work that the time goes to checks, allocations and launches."""
    return replace(one_map(op, passes, count, torch.contiguous_format, data, device, channels), calls=20)


def beside_engines(op: str, count: int, data: Proposals, device: str) -> Work:
    """The forward pass, against every CPU peer."""
    work = one_map(op, "forward", count, torch.contiguous_format, data, device)
    features, rois = work.reads
    more = getattr(engines, op)(features, rois, BINS, 1 / STRIDE, *[SAMPLING_RATIO] * (op == "roi_align"))
    return replace(work, sides={**work.sides, **more})


def one_side(passes: str, pool: Callable[[Tensor], Tensor], features: Tensor) -> Side:
    if passes == "forward":
        return Side(partial(pool, features))
    features = features.detach().requires_grad_()
    out = pool(features)
    grad = torch.randn(out.shape, generator=seeded()).to(out.device)
    return Side(partial(torch.autograd.grad, out, features, grad, retain_graph=True))


def features_at(channels: int, stride: int, device: str) -> Tensor:
    return torch.randn(1, channels, -(-HEIGHT // stride), WIDTH // stride, generator=seeded()).to(device)


def in_both_layouts(
    name: str, count: int, build: Callable[..., Work], target: float, floor: float | None = None
) -> list[Case]:
    """The contiguous case, which has the targets, and its channel-last twin. `build` first takes a layout."""
    size, limits, headline = f"{count} RoIs", {FLOOR: floor} if floor else {}, "deterministic" not in name
    return [
        Case(name, size, partial(build, torch.contiguous_format), {TORCHVISION: target}, limits, headline),
        Case(f"{name} channels_last", size, partial(build, torch.channels_last)),
    ]


def on_one_map(op: str, passes: str, count: int, target: float, floor: float | None = None) -> list[Case]:
    return in_both_layouts(f"{op} {passes}", count, partial(one_map, op, passes, count), target, floor)


def on_two_threads(op: str) -> list[Case]:
    return [
        Case(
            f"{op} {passes}, 2 threads",
            f"{count} RoIs",
            partial(two_threads, partial(one_map, op, passes, count, torch.contiguous_format)),
            {ONE_THREAD: 1.5},
        )
        for passes, count in (("forward", 300), ("backward", 128))
    ]


def beside_atomic(cases: list[Case]) -> list[Case]:
    """Gives cases of the deterministic backward pass their target."""
    return [replace(case, targets={ATOMIC: 0.7}) for case in cases]


def on_cuda(op: str, training_target: float) -> list[Case]:
    """The targets are for channel-last input. A contiguous map must reach two thirds of them."""

    def rows(passes: str, target: float, floor: float | None = None) -> list[Case]:
        contiguous, channels_last = on_one_map(op, passes, 2000, round(target * 2 / 3, 2), floor)
        return [contiguous, replace(channels_last, targets={TORCHVISION: target})]

    def small(passes: str) -> Case:
        build = partial(small_call, op, passes, 8, 16)
        return Case(f"{op} {passes}, small", "8 RoIs, 16 channels", build, {TORCHVISION: 1})

    return [
        *rows("forward", 3, floor=2),
        *rows("forward+backward", training_target),
        *beside_atomic(rows("deterministic backward", 1)),
        small("forward"),
        small("forward+backward"),
    ]
