"""Builds the real CUDA sources for the CPU, and sends the ops on CPU tensors through them."""

import ctypes
import functools
import importlib.util
import itertools
import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from unittest import SkipTest, mock

from roiops._runtime import native
from tests.emulator.compiler import build

ORDERS = ("forward", "reverse", "random")
# SMs and bytes of L2. On the tiny device, small inputs take the paths that are meant for a full one.
DEVICES = {"tiny": (2, 64 << 10), "h100": (132, 50 << 20)}
SANITIZED = os.environ.get("ROIOPS_SANITIZE") == "1"
# Each use gets another random order, so that two runs of an op differ here as they may on a GPU.
_seeds = itertools.count(int(os.environ.get("ROIOPS_ORDER_SEED", "0")) << 20)


@functools.cache
def core() -> ModuleType:
    if not (Path(__file__).parents[2] / "csrc").is_dir():  # as when a wheel is checked
        raise SkipTest("the emulator is built from the sources, which are not here")
    spec = importlib.util.spec_from_file_location("emulated_core", build(SANITIZED))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@functools.cache
def controls() -> ctypes.CDLL:
    library = ctypes.CDLL(core().__file__)
    library.emulator_last_stream.restype = ctypes.c_void_p
    library.run_planted_fault.restype = ctypes.c_char_p
    library.emulator_can_detect_races.restype = ctypes.c_bool
    library.emulator_is_undisturbed.restype = ctypes.c_bool
    return library


@contextmanager
def emulated(order: str = "forward", device: str = "tiny", races: bool = True) -> Iterator[None]:
    """Within this, CPU tensors take the CUDA path, with threads and blocks run in `order`.

    With `races`, a race or a read of unwritten shared memory fails the launch, if the build has the detector.
    """
    controls().emulator_set_order(ORDERS.index(order), next(_seeds))
    controls().emulator_set_device(*DEVICES[device])
    controls().emulator_detect_races(races)

    with mock.patch.multiple(native, core=core(), uses_cuda=lambda tensor: True, device_guard=on_stream):
        yield


@contextmanager
def on_stream(_, stream=1):
    """Stands in for the device guard. With a stream, the core sends CPU tensors to the CUDA kernels."""
    current = ctypes.c_void_p.in_dll(controls(), "emulated_stream")
    before, current.value = current.value, stream
    try:
        yield
    finally:
        current.value = before


@functools.cache
def _function_names() -> dict[int, str]:
    """The module's functions by address. Kernels are not exported, so this reads the symbol table."""
    listing = subprocess.check_output(["nm", "--demangle", core().__file__], text=True)
    symbols = re.findall(
        r"^(\w+) [tTwW] [\w: ]*?(\w+)(?:[<(]|$)", listing.replace("(anonymous namespace)", ""), re.M
    )
    offset = next(int(address, 16) for address, name in symbols if name == "emulator_observe")
    base = ctypes.cast(controls().emulator_observe, ctypes.c_void_p).value - offset
    return {base + int(address, 16): name for address, name in symbols}


def paths_in(call) -> list[str]:
    """What `call` does in the emulator's module, in order.

    The entries are the names of the CUDA kernels that it launches, "memset" for each fill, and the names
    that the CPU ops give to `note_path`.
    """
    events = []
    observer = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p)(lambda *event: events.append(event))
    controls().emulator_observe(observer)
    try:
        call()
    finally:
        controls().emulator_observe(None)
    return [name.decode() if name else _function_names()[kernel] for kernel, name in events]


def launches_in(call) -> int:
    """The kernels of ours that `call` launches, within `emulated`."""
    return len(paths_in(call))


def taking(paths, call, *arguments, **options):
    """Returns the call's result, and asserts that it took all of `paths`.

    Only the emulator's module reports its paths, so this checks them on the emulated and cpu-wide back ends.
    """
    if native.core.__name__ != "emulated_core":
        return call(*arguments, **options)
    results = []
    taken = paths_in(lambda: results.append(call(*arguments, **options)))
    assert set(paths) <= set(taken), f"expected {sorted(paths)}, but it took {sorted(set(taken))}"
    return results[0]
