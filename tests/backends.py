"""The places where one suite runs: each CPU instruction set, the emulated CUDA kernels, and real CUDA."""

from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import pytest
import torch

from roiops._runtime import native
from tests import emulator

_NATIVE = [] if emulator.SANITIZED else native.core.cpu.instruction_sets()
# "wide" is AVX-512's vector width on baseline instructions. It stands in where the real ones cannot run, as
# under the sanitizers, which see that build alone.
_CPU = _NATIVE if "avx512" in _NATIVE else [*_NATIVE, "wide"]
_CUDA = ["cuda"] if torch.cuda.is_available() and native.core.cuda and not emulator.SANITIZED else []
# The emulator's thread order and device, and the pooling path. Left to choose, the CUDA kernels would pool
# most of the tests' small inputs by elements.
_EMULATED = {
    "h100": ("random", "h100", "chosen"),
    "reverse": ("reverse", "tiny", "blocks"),
    "random": ("random", "tiny", "blocks"),
}
ALL = [
    *(f"cpu-{name}" for name in _CPU),
    *(f"emulated-{name}" for name in _EMULATED),
    *_CUDA,
    *(f"{name}-blocks" for name in _CUDA),
]
ONE_OF_EACH = [f"cpu-{_NATIVE[-1]}" if _NATIVE else "cpu-wide", "emulated-random", *_CUDA]


def of_case(item):
    """The name of the back end that a collected test runs on, or "" if it takes none."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return parameters.get("backend", parameters.get("device_backend", ""))


@dataclass(frozen=True)
class Backend:
    name: str
    kind: str  # "cpu", "emulated" or "cuda"
    device: torch.device


@contextmanager
def _instruction_set(name):
    core = emulator.core() if name == "wide" else native.core
    before = core.cpu.instruction_set()
    core.cpu.select_instruction_set(name)
    try:
        with mock.patch.object(native, "core", core):
            yield
    finally:
        core.cpu.select_instruction_set(before)


_UNPATCHED = {name: getattr(native, name) for name in ("core", "uses_cuda", "device_guard")}


def natively():
    """Within this, CPU tensors take the CPU kernels, whatever the back end around it."""
    return mock.patch.multiple(native, **_UNPATCHED)


@contextmanager
def _repeatable_convolutions():
    """TF32 would magnify a last-bit difference, and some of cuDNN's backward kernels add atomically."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.backends.cudnn, "allow_tf32", False)
        patch.setattr(torch.backends.cudnn, "deterministic", True)
        yield


@contextmanager
def pooling_path(name):
    """Makes the CUDA kernels pool in "blocks" or by "elements", or as they have "chosen"."""
    cuda = native.core.cuda
    cuda.select_pooling_path(name)
    try:
        yield
    finally:
        cuda.select_pooling_path("chosen")


@contextmanager
def use(name):
    """Draw random inputs on the CPU and move them: from the same seed a GPU draws other values."""
    kind, _, variant = name.partition("-")
    torch.manual_seed(0)
    if kind == "cuda":
        with _repeatable_convolutions(), pooling_path(variant or "chosen"):
            yield Backend(name, kind, torch.device("cuda", torch.cuda.current_device()))
    elif kind == "emulated":
        order, device, path = _EMULATED[variant]
        with emulator.emulated(order, device), pooling_path(path):
            yield Backend(name, kind, torch.device("cpu"))
    else:
        with _instruction_set(variant):
            yield Backend(name, kind, torch.device("cpu"))
