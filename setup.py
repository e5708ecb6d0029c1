"""Builds roiops._core with CMake and Ninja. The core includes no torch header, so torch is not needed."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
# Machine code runs on later GPUs of the same major version, so 8.0 covers 8.6 and 8.9.
COMMON_ARCHITECTURES = (70, 75, 80, 90, 100, 120)
OLDEST = COMMON_ARCHITECTURES[0]
NAMED_ARCHITECTURES = {
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 12.0+PTX",
}


def find_nvcc() -> str | None:
    """The compiler for the CUDA kernels, or None to leave them out."""
    choice = os.environ.get("ROIOPS_CUDA", "")
    if choice not in ("", "0", "1"):
        sys.exit(f"ROIOPS_CUDA must be 0 or 1, got {choice!r}")
    if choice == "0":
        return None
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    places = [os.environ.get("CUDACXX"), home and f"{home}/bin/nvcc", "nvcc", "/usr/local/cuda/bin/nvcc"]
    nvcc = next(filter(None, (shutil.which(place) for place in places if place)), None)
    if nvcc is None and choice == "1":
        sys.exit("ROIOPS_CUDA=1, but there is no nvcc: put it on PATH, or set CUDA_HOME to the CUDA toolkit")
    return nvcc


def requested_architectures(text: str) -> list[str]:
    """TORCH_CUDA_ARCH_LIST, such as "8.0;9.0+PTX", in CMake's spelling."""
    for name, versions in NAMED_ARCHITECTURES.items():
        text = text.replace(name, versions)
    architectures = []
    for entry in text.replace(";", " ").replace(",", " ").split():
        match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)*", entry)
        if match is None:
            sys.exit(f"TORCH_CUDA_ARCH_LIST must be all, or entries such as 8.0 or 9.0+PTX, got {entry!r}")
        if int(match[1]) * 10 < OLDEST:
            sys.exit(f"TORCH_CUDA_ARCH_LIST must hold 7.0 or later, got {entry!r}")
        architectures.append(match[1] + match[2] + ("" if match[3] else "-real"))
    return architectures


def present_gpus() -> set[int]:
    """The compute capabilities of this machine's GPUs, such as 86. Empty unless the driver names them all."""
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        answer = subprocess.check_output(query, text=True, timeout=60)
        return {int(capability.replace(".", "")) for capability in answer.split()}
    except (OSError, subprocess.SubprocessError, ValueError):
        return set()


def architectures_for(gpus: set[int], known: set[int]) -> list[str]:
    """Machine code for each GPU, and PTX for the newest, out of the architectures that nvcc knows."""
    needs_ptx = {}
    for gpu in sorted(gpus):
        usable = [number for number in known & {gpu, *COMMON_ARCHITECTURES} if OLDEST <= number <= gpu]
        if usable:
            # For a GPU that is newer than nvcc, the driver compiles the PTX of an earlier one.
            needs_ptx[max(usable)] = gpu not in known or gpu == max(gpus)
        else:
            print(f"warning: this nvcc cannot build roiops for the sm_{gpu} GPU here", file=sys.stderr)
    return [str(number) if ptx else f"{number}-real" for number, ptx in needs_ptx.items()]


def choose_architectures(nvcc: str) -> list[str]:
    """Those that the user names, or else those of this machine's GPUs, or else all the common ones."""
    listing = subprocess.check_output([nvcc, "--list-gpu-code"], text=True)
    known = {int(number) for number in re.findall(r"sm_(\d+)", listing)}
    # PTX for 8.0 serves every later GPU that has no machine code.
    common = [str(n) if n == 80 else f"{n}-real" for n in COMMON_ARCHITECTURES if n in known]
    text = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
    if text.strip().lower() == "all":
        return common
    return requested_architectures(text) or architectures_for(present_gpus(), known) or common


class BuildWithCMake(build_ext):
    def build_extension(self, ext: Extension) -> None:
        folder = Path(os.environ.get("ROIOPS_BUILD_DIR") or self.build_temp).resolve()
        nvcc = find_nvcc()
        options = {
            "CMAKE_BUILD_TYPE": "Release",
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            "ROIOPS_CUDA": "ON" if nvcc else "OFF",
        }
        if nvcc:
            options["CMAKE_CUDA_COMPILER"] = nvcc
            options["CMAKE_CUDA_ARCHITECTURES"] = ";".join(choose_architectures(nvcc))
        # A cache from an earlier build would name tools in a build environment that pip has since deleted.
        (folder / "CMakeCache.txt").unlink(missing_ok=True)
        definitions = [f"-D{name}={value}" for name, value in options.items()]
        definitions += shlex.split(os.environ.get("CMAKE_ARGS", ""))
        subprocess.run(["cmake", "-G", "Ninja", "-S", ROOT, "-B", folder, *definitions], check=True)
        jobs = os.environ.get("MAX_JOBS")
        subprocess.run(["cmake", "--build", folder, *(["--parallel", jobs] if jobs else [])], check=True)
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # writing into it would crash a process that has it loaded
        shutil.copy(folder / target.name, target)


if __name__ == "__main__":
    setup(ext_modules=[Extension("roiops._core", sources=[])], cmdclass={"build_ext": BuildWithCMake})
