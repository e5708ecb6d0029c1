"""The GPU and the software, as a report needs them."""

import os
import platform
import re
import subprocess
from importlib import metadata


def _answer(pattern: str, *command: str) -> str:
    try:
        output = subprocess.run(command, capture_output=True, text=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        output = ""
    return next(iter(re.findall(pattern, output)), "unknown")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "absent"


def describe() -> tuple[str, str] | None:
    """The GPU's architecture, such as "90", and a paragraph about the machine. None without a GPU."""
    import torch  # a first import can take many seconds, which must count against the deadline

    if not torch.cuda.is_available():
        return None
    gpu = torch.cuda.get_device_properties(0)
    architecture = f"{gpu.major}{gpu.minor}"
    versions = {
        "Commit": _answer(r"\S+", "git", "describe", "--always", "--dirty", "--exclude=*"),
        "driver": _answer(
            r"\d+\.[\d.]+", "nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"
        ),
        "nvcc": _answer(r"V(\d[\d.]+)", os.environ.get("CUDACXX", "nvcc"), "--version"),
        "Python": platform.python_version(),
        "torch": torch.__version__,
        **{package: _version(package) for package in ("torchvision", "transformers")},
    }
    return architecture, (
        f"{gpu.name}: sm_{architecture}, {gpu.multi_processor_count} SMs, "
        f"{gpu.total_memory / 2**30:.0f} GiB. "
        f"{len(os.sched_getaffinity(0))} {platform.machine()} cores. "
        f"{', '.join(f'{name} {version}' for name, version in versions.items())}."
    )
