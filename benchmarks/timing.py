"""Clocks, alternating rounds, and the machine's memory bandwidth.

Each side is first called eight times, where that is affordable, since malloc can take so long to start
reusing a large block. The sides then take turns over six rounds, in reverse order every other round, so
that drift hits them alike. A side is called at least once a round, and its time is the median of its rounds'
medians.

On the CPU a call is timed by the wall clock, with warm caches and the default allocator. Page faults on a
fresh output count, and so does freeing it. On CUDA, L2 is flushed and the device is idle before each call,
which lies between two events. Launches, host syncs and the Python before the last launch therefore count.

Bandwidth is the better of filling and copying buffers of 256 MiB or more, with the run's threads. It is that
of main memory, so on the CPU a case that fits in cache can come in under its floor.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch

ROUNDS = 6
WARM_UP_CALLS = 8
Clock = Callable[[Callable[[], Any]], float]  # the seconds that one call takes


@dataclass(frozen=True)
class Side:
    """One library's way to do a case."""

    call: Callable[[], Any]
    setting: Callable[[], AbstractContextManager[Any]] = nullcontext  # entered outside the clock

    def result(self) -> Any:
        with self.setting():
            return self.call()


@contextmanager
def deterministic() -> Iterator[None]:
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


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


class Stopwatch:
    """Adds up stretches of a longer call. On CUDA it records events, so that the call waits for nothing."""

    def __init__(self, device: str) -> None:
        self._cuda = device != "cpu"
        self._marks: list[Any] = []

    def press(self, *_: Any) -> None:
        """Starts a stretch or ends it."""
        if self._cuda:
            self._marks.append(torch.cuda.Event(enable_timing=True))
            self._marks[-1].record()
        else:
            self._marks.append(time.perf_counter())

    def take(self) -> float:
        """The seconds of all stretches since the last `take`. The device must be idle."""
        stretches, self._marks = zip(self._marks[::2], self._marks[1::2], strict=True), []
        return sum(start.elapsed_time(end) / 1000 if self._cuda else end - start for start, end in stretches)


def repeating(clock: Clock, calls: int) -> Clock:
    """The mean of `calls` calls in a row, for work so short that reading the clock would count."""

    def repeat(call: Callable[[], Any]) -> None:
        for _ in range(calls):
            call()

    return clock if calls == 1 else lambda call: clock(lambda: repeat(call)) / calls


def warm_up(side: Side, seconds: float) -> int:
    """Calls a side until it is warm or `seconds` have passed, and returns how often."""
    calls, deadline = 0, time.perf_counter() + seconds
    with side.setting():
        while calls < WARM_UP_CALLS and time.perf_counter() < deadline:
            side.call()
            calls += 1
    return calls


def turns(
    sides: Mapping[str, Side], sample: Callable[[Callable[[], Any]], Any], seconds: float, rounds: int
) -> Iterator[tuple[str, list[Any]]]:
    """The side and the samples of each turn, spending about `seconds` on a side. The sides must be warm."""
    order = list(sides)
    for _ in range(rounds):
        for name in order:
            with sides[name].setting():
                deadline = time.perf_counter() + seconds / rounds
                samples = [sample(sides[name].call)]
                while time.perf_counter() < deadline:
                    samples.append(sample(sides[name].call))
            yield name, samples
        order.reverse()


def alternate(
    sides: Mapping[str, Side], clock: Clock, seconds: float, rounds: int | None = None
) -> dict[str, list[float]]:
    """Each side's median in each round."""
    medians: dict[str, list[float]] = {name: [] for name in sides}
    for name, samples in turns(sides, clock, seconds, rounds or ROUNDS):
        medians[name].append(median(samples))
    return medians


def bandwidth(device: str, clock: Clock) -> float:
    """Bytes a second, counting reads and writes alike."""
    count = 2**26 if device == "cpu" else 2**28
    source, target = torch.ones(count, device=device), torch.ones(count, device=device)
    fill = min(clock(target.zero_) for _ in range(5))
    copy = min(clock(lambda: target.copy_(source)) for _ in range(5))
    return target.nbytes * max(1 / fill, 2 / copy)
