"""The processes of a run: one, or those that `torchrun` starts."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from multiprocessing.synchronize import Semaphore
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from detector.devices import pick_device
from detector.signals import STOP_SIGNALS, on_stop_signals

Item = TypeVar("Item")
Result = TypeVar("Result")


@contextmanager
def joined(device_name: str | None) -> Iterator[torch.device]:
    """Join the other processes, if there are any, and give this one's device."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield pick_device(device_name)
        return
    if device_name == "cuda" or (device_name is None and torch.cuda.is_available()):
        device_name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    device = pick_device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield device
    finally:
        dist.destroy_process_group()


def place() -> tuple[int, int]:
    """This process's rank, and the number of processes."""
    in_group = dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if in_group else (0, 1)


def share_buffers(model: torch.nn.Module) -> None:
    """Give every process the first one's batch norm statistics. Training keeps only parameters alike."""
    for buffer in model.buffers() if place()[1] > 1 else ():
        dist.broadcast(buffer, 0)


def shared_map(function: Callable[[Item], Result], items: Sequence[Item], title: str) -> list[Result]:
    """Every item's result, in every process. Each does its share of the work, so none waits for long."""
    rank, world = place()
    share = tqdm(items[rank::world], title, leave=False, disable=rank > 0 or None)
    shares: list[Any] = [[function(item) for item in share]] * world
    if world > 1:
        dist.all_gather_object(shares, shares[0])
    return [shares[i % world][i // world] for i in range(len(items))]


@contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Collect signals to stop, so that a step can be finished and saved. A second Ctrl-C acts at once."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        # torchrun passes a Ctrl-C on to processes that the terminal has already sent it to.
        if number == signal.SIGINT and received and place()[1] == 1:
            raise KeyboardInterrupt
        received.append(number)

    with on_stop_signals(note):
        yield received


@contextmanager
def loading(items: Dataset[Item], numbers: Iterable[int], workers: int) -> Iterator[Iterable[Item]]:
    """The items with these numbers, made ahead by workers that last until the block ends.

    torchrun and job schedulers signal a whole process group. A worker that died of it would make torch raise
    an error in the middle of the step that is to be saved, so workers ignore those signals.
    """
    if not workers:
        yield (items[number] for number in numbers)
        return
    over = multiprocessing.Semaphore(0)  # unlike an event, this never waits for a worker that was killed
    try:
        yield DataLoader(
            items, None, sampler=numbers, num_workers=workers, worker_init_fn=partial(_last_until, over)
        )
    finally:
        for _ in range(workers):
            over.release()


def _last_until(over: Semaphore, _: int) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)

    # On exit, Python sends SIGTERM to the workers that are left, and would now wait for them for ever.
    def wait() -> None:
        over.acquire()
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()
