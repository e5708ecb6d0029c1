"""One run: check and time every chosen case, then measure memory, and describe the machine."""

import platform
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torchvision

from benchmarks import inputs, memory, models, timing
from benchmarks.cases import OURS, Case, Work
from benchmarks.report import Record
from roiops import _native

SECONDS = {"cpu": 1.5, "cuda": 0.4}  # for each side of each case


def _machine(device: str) -> Record:
    if device != "cpu":
        return {"hardware": torch.cuda.get_device_name(), "capability": torch.cuda.get_device_capability()}
    info = Path("/proc/cpuinfo")
    models = re.findall(r"model name\s*: (.+)", info.read_text()) if info.exists() else []
    return {
        "hardware": models[0] if models else platform.machine(),
        "instruction_set": _native.core.cpu.instruction_set(),
        "threads": torch.get_num_threads(),
    }


def _disagreement(work: Work, ours: Any, theirs: Any) -> str | None:
    try:
        work.check(ours, theirs)
    except AssertionError as error:
        return " ".join(str(error).split()) or "the results differ"
    return None


def _check(work: Work) -> tuple[int, dict[str, str | None]]:
    """The compulsory bytes, and how each peer differs from us. This also warms every side up."""
    ours = work.sides[OURS].result()
    moved = [*work.reads, *(ours if isinstance(ours, tuple) else [ours])]
    return sum(tensor.nbytes for tensor in moved), {
        name: _disagreement(work, ours, side.result()) for name, side in work.sides.items() if name != OURS
    }


def _time_case(case: Case, work: Work, clock: timing.Clock, seconds: float, targeted: bool) -> Record:
    compulsory_bytes, disagreements = _check(work)
    return {
        "name": case.name,
        "size": case.size,
        "targets": dict(case.targets) if targeted else {},
        "compulsory_bytes": compulsory_bytes,
        "sides": {
            name: {"round_seconds": rounds, "disagreement": disagreements.get(name)}
            for name, rounds in timing.alternate(work.sides, clock, seconds).items()
        },
    }


def _time_device(device: str, cases: Sequence[Case], data: inputs.Proposals, seconds: float) -> Record:
    clock = timing.clock_for(device)
    bandwidth = timing.bandwidth(device, clock)
    targeted = device != "cpu" or torch.get_num_threads() == 1
    records = []
    for index, case in enumerate(cases, 1):
        print(f"{device} {index}/{len(cases)}: {case.name}", file=sys.stderr)
        records.append(_time_case(case, case.build(data, device), clock, seconds, targeted))
    return {"device": device, **_machine(device), "bytes_per_second": bandwidth, "cases": records}


def measure(chosen: Mapping[str, Sequence[Case]], seconds: float | None) -> Record:
    """Run each device's cases. The result is the run's JSON."""
    data = inputs.load()
    devices = [
        _time_device(device, cases, data, SECONDS[device] if seconds is None else seconds)
        for device, cases in chosen.items()
    ]
    for (device, cases), measured in zip(chosen.items(), devices, strict=True):
        print(f"{device}: peak memory", file=sys.stderr)
        for case, record in zip(cases, measured["cases"], strict=True):
            for name, side in case.build(data, device).sides.items():
                record["sides"][name]["peak_bytes"] = memory.peak_bytes(side, device)
    return {"input": "real" if data.real else "generated", **_software(list(chosen)), "devices": devices}


def measure_model(devices: Sequence[str], seconds: float | None) -> Record:
    """Time a whole detector on each device. The result is the run's JSON."""
    measured = [
        {
            "device": device,
            **_machine(device),
            "cases": models.measure(device, SECONDS[device] if seconds is None else seconds),
        }
        for device in devices
    ]
    return {"model": models.NAME, "image": models.SIZE, **_software(devices), "devices": measured}


def _software(chosen: Sequence[str]) -> Record:
    versions = {
        "torch": str(torch.__version__),
        "torchvision": torchvision.__version__,
        "Python": platform.python_version(),
        "CUDA": torch.version.cuda if "cuda" in chosen else None,
        "nvcc": _native.core.cuda.version if "cuda" in chosen and _native.core.cuda else None,
    }
    return {"system": platform.system(), "versions": versions}
