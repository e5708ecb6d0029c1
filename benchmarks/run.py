"""One run: check and time every chosen case, then measure memory, and describe the machine."""

import gc
import os
import platform
import re
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torchvision

from benchmarks import engines, inputs, memory, models, timing
from benchmarks.nms import soft_nms
from benchmarks.report import Record, one_line
from benchmarks.work import OPENCV, OURS, TORCHVISION, TRANSFORMERS, UNCHECKED, Case, Work
from roiops._runtime import native

SECONDS, SWEEP_SECONDS = 0.4, 0.09  # for each side of each case
_WARM_UP = 3  # a side may take so many times that long to warm up
_REUSED = '"Memory reused": every side writes to pages that it has used before, so none pays for page faults.'
_NOT_REUSED = '"Memory reused" needs glibc, so here roiops ran with the default allocator.'


def _machine(device: str) -> Record:
    if device != "cpu":
        return {"hardware": torch.cuda.get_device_name(), "capability": torch.cuda.get_device_capability()}
    info = Path("/proc/cpuinfo")
    models = re.findall(r"model name\s*: (.+)", info.read_text()) if info.exists() else []
    return {
        "hardware": models[0] if models else platform.machine(),
        "instruction_set": native.core.cpu.instruction_set(),
        "threads": torch.get_num_threads(),
    }


def _disagreement(work: Work, ours: Any, theirs: Any) -> str | None:
    try:
        work.check(ours, theirs)
    except AssertionError as error:
        return " ".join(str(error).split()) or "the results differ"
    return None


def _check(work: Work) -> tuple[int, dict[str, str | None], dict[str, float]]:
    """The compulsory bytes, how each peer differs from us, and the time of each side's first call."""
    first = {}

    def result(name: str) -> Any:
        start = time.perf_counter()
        out = work.sides[name].result()
        first[name] = time.perf_counter() - start
        return out

    ours, disagreements = result(OURS), {}
    moved = [*work.reads, *(ours if isinstance(ours, tuple) else [ours])]
    for name in work.sides:
        if name != OURS:
            theirs = result(name)
            if name == TORCHVISION and work.expected:
                theirs = work.expected()
            disagreements[name] = None if name in UNCHECKED else _disagreement(work, ours, theirs)
    return sum(tensor.nbytes for tensor in moved), disagreements, first


def _time_case(case: Case, work: Work, clock: timing.Clock, seconds: float, targeted: bool) -> Record:
    compulsory_bytes, disagreements, first = _check(work)
    warm_ups = {
        name: 1 + timing.warm_up(side, _WARM_UP * seconds - first[name]) for name, side in work.sides.items()
    }
    slowest = max((spent for name, spent in first.items() if name != OURS), default=0)
    # A slow peer gets fewer rounds, or it would take most of the run.
    rounds = (1 if slowest > 0.1 else 3) if case.axis else (3 if slowest > 0.5 else None)
    times = timing.alternate(work.sides, timing.repeating(clock, work.calls), seconds, rounds)
    return {
        "name": case.name,
        "size": case.size,
        "axis": case.axis,
        "headline": case.headline,
        "targets": dict(case.targets) if targeted else {},
        "limits": dict(case.limits) if targeted else {},
        "memory_limit": case.memory_limit,
        "warm_up_calls": warm_ups,
        "compulsory_bytes": compulsory_bytes,
        "sides": {
            name: {"round_seconds": times[name], "disagreement": disagreements.get(name)} for name in times
        },
    }


def _time_with_reused_memory(
    case: Case, path: Path | None, threads: int, seconds: float, targeted: bool
) -> Record:
    torch.set_num_threads(threads)
    work = case.build(inputs.load(path), "cpu")
    return _time_case(case, work, timing.clock_for("cpu"), seconds, targeted)


def _time_device(device: str, cases: Sequence[Case], path: Path | None, seconds: float) -> Record:
    clock, data = timing.clock_for(device), inputs.load(path)
    bandwidth = timing.bandwidth(device, clock)
    targeted = device != "cpu" or torch.get_num_threads() == 1
    records = []
    for index, case in enumerate(cases, 1):
        print(f"{device} {index}/{len(cases)}: {case.label}", file=sys.stderr)
        if case.reuses_memory and memory.GLIBC:
            with (
                mock.patch.dict(os.environ, memory.REUSE_FREED),
                ProcessPoolExecutor(1, get_context("spawn")) as child,
            ):
                arguments = (case, path, torch.get_num_threads(), seconds, targeted)
                records.append(child.submit(_time_with_reused_memory, *arguments).result())
        else:
            records.append(_time_case(case, case.build(data, device), clock, seconds, targeted))
        print(f"    {one_line(records[-1])}", file=sys.stderr)  # a run that is cut short writes no JSON
    return {"device": device, **_machine(device), "bytes_per_second": bandwidth, "cases": records}


def _measure_devices(chosen: Mapping[str, Sequence[Case]], path: Path | None, seconds: float) -> list[Record]:
    devices = [_time_device(device, cases, path, seconds) for device, cases in chosen.items()]
    data = inputs.load(path)
    gc.collect()
    gc.freeze()  # or the collection before each side would go through all the libraries' objects again
    for (device, cases), measured in zip(chosen.items(), devices, strict=True):
        print(f"{device}: peak memory", file=sys.stderr)
        for case, record in zip(cases, measured["cases"], strict=True):
            if case.memory_limit or not case.axis:
                for name, side in case.build(data, device).sides.items():
                    record["sides"][name]["peak_bytes"] = memory.peak_bytes(side, device)
    return devices


def measure(chosen: Mapping[str, Sequence[Case]], seconds: float | None, path: Path | None = None) -> Record:
    """Run each device's cases on the proposals in `path`. The result is the run's JSON."""
    devices = _measure_devices(chosen, path, SECONDS if seconds is None else seconds)
    software, notes = _software(list(chosen)), []
    if "cpu" in chosen:
        installed = engines.versions() | {OPENCV: soft_nms.opencv_version()}
        software["versions"] |= installed
        notes = [
            f"{name} is not installed, so its rows are left out." for name in installed if not installed[name]
        ]
    if any(case.reuses_memory for cases in chosen.values() for case in cases):
        notes.append(_REUSED if memory.GLIBC else _NOT_REUSED)
    return {"input": inputs.load(path).source, **software, "notes": notes, "devices": devices}


def measure_sweep(chosen: Mapping[str, Sequence[Case]], seconds: float | None) -> Record:
    """Time each device's cases briefly. The result is the run's JSON."""
    devices = _measure_devices(chosen, None, SWEEP_SECONDS if seconds is None else seconds)
    return {"sweep": True, **_software(list(chosen)), "devices": devices}


def measure_model(devices: Sequence[str], seconds: float | None) -> Record:
    """Time whole detectors on each device. The result is the run's JSON."""
    measured = [
        {
            "device": device,
            **_machine(device),
            "min_size": models.MIN_SIZE[device],
            "cases": models.measure(device, SECONDS if seconds is None else seconds),
        }
        for device in devices
    ]
    return {"model": list(models.MODELS), "images": models.IMAGES, **_software(devices), "devices": measured}


def _software(chosen: Sequence[str]) -> Record:
    versions = {
        "torch": str(torch.__version__),
        "torchvision": torchvision.__version__,
        TRANSFORMERS: metadata.version(TRANSFORMERS) if find_spec(TRANSFORMERS) else None,
        "Python": platform.python_version(),
        "CUDA": torch.version.cuda if "cuda" in chosen else None,
        "nvcc": native.core.cuda.version if "cuda" in chosen and native.core.cuda else None,
    }
    return {"system": platform.system(), "versions": versions}
