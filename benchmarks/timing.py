"""Clocks, alternating rounds, and the machine's memory bandwidth.

The sides take turns over six rounds, in reverse order every other round, so that drift hits them alike. A
side is called at least once a round, and its time is the median of its rounds' medians.

On the CPU a call is timed by the wall clock, with warm caches and the default allocator. Page faults on a
fresh output count, and so does freeing it. On CUDA, L2 is flushed and the device is idle before each call,
which lies between two events. Launches, host syncs and the Python before the last launch therefore count.

Bandwidth is the better of filling and copying buffers of 256 MiB or more, with the run's threads. It is that
of main memory, so on the CPU a case that fits in cache can come in under its floor.
"""

import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch

ROUNDS = 6
Clock = Callable[[Callable[[], Any]], float]  # the seconds that one call takes


@dataclass(frozen=True)
class Side:
    """One library's way to do a case."""

    call: Callable[[], Any]
    setting: Callable[[], AbstractContextManager[Any]] = nullcontext  # entered outside the clock

    def result(self) -> Any:
        with self.setting():
            return self.call()


def _wall_clock(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def clock_for(device: str) -> Clock:
    if device == "cpu":
        return _wall_clock
    filler = torch.zeros(torch.cuda.get_device_properties(device).L2_cache_size, device=device)  # 4 × L2
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def event_clock(call: Callable[[], Any]) -> float:
        filler.sum()  # a write would leave dirty lines, and the call would pay to evict them
        torch.cuda.synchronize()
        start.record()
        call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000

    return event_clock


def repeating(clock: Clock, calls: int) -> Clock:
    """The mean of `calls` calls in a row, for work so short that reading the clock would count."""

    def repeat(call: Callable[[], Any]) -> None:
        for _ in range(calls):
            call()

    return clock if calls == 1 else lambda call: clock(lambda: repeat(call)) / calls


def alternate(
    sides: Mapping[str, Side], clock: Clock, seconds: float, rounds: int | None = None
) -> dict[str, list[float]]:
    """Each side's median in each round, spending about `seconds` on a side. The sides must be warm."""
    medians: dict[str, list[float]] = {name: [] for name in sides}
    order, rounds = list(sides), rounds or ROUNDS
    for _ in range(rounds):
        for name in order:
            with sides[name].setting():
                deadline = time.perf_counter() + seconds / rounds
                samples = [clock(sides[name].call)]
                while time.perf_counter() < deadline:
                    samples.append(clock(sides[name].call))
            medians[name].append(median(samples))
        order.reverse()
    return medians


def bandwidth(device: str, clock: Clock) -> float:
    """Bytes a second, counting reads and writes alike."""
    count = 2**26 if device == "cpu" else 2**28
    source, target = torch.ones(count, device=device), torch.ones(count, device=device)
    fill = min(clock(target.zero_) for _ in range(5))
    copy = min(clock(lambda: target.copy_(source)) for _ in range(5))
    return target.nbytes * max(1 / fill, 2 / copy)
