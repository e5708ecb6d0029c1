"""The stages of the check, most valuable first. Each timing has the GPU to itself."""

import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

import pybind11

from tools.gpu_check import summary
from tools.gpu_check.steps import Stage, Step

SECONDS = 570
# How the stages divide the time that the build leaves. They are seconds if it takes a minute.
SHARES = {"tests": 160, "sanitizer": 90, "benchmarks": 120, "model": 60, "sweep": 80}
MEASUREMENTS = {
    "benchmarks": ("benchmarks.json", "benchmarks.svg"),
    "model": ("model.json",),
    "sweep": ("sweep.json",),
}
TEST_SECONDS = 120
TESTS = (
    "tests/ops",
    "tests/patch",
    "tests/tooling/test_compile.py",
    "tests/tooling/test_deformable.py",
    "tests/tooling/test_modules.py",
    "tests/tooling/test_scripting.py",
)
DETECTOR_TESTS = ("tests/detector/test_padded.py",)
_DETECTOR_MODULES = ("msgspec", "defusedxml", "bs4")  # from `make gpu-libraries`
_LARGE = "past_2_to_the_31"  # such a test takes up to 24 GB, so at most two run at once
_BUILD = "build/gpu-check"
_PYTHON = (sys.executable, "-m")


def _configure(architecture: str) -> Step:
    options = {
        "CMAKE_BUILD_TYPE": "Release",
        "ROIOPS_CUDA": "ON",
        "CMAKE_CUDA_ARCHITECTURES": architecture,
        "CMAKE_CUDA_FLAGS": "-lineinfo",
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": pybind11.get_cmake_dir(),
    }
    definitions = [f"-D{name}={value}" for name, value in options.items()]
    return Step("configure", ["cmake", "-G", "Ninja", "-S", ".", "-B", _BUILD, *definitions])


def pytest_step(
    name: str,
    arguments: Sequence[str],
    workers: int,
    seconds: float = TEST_SECONDS,
    modules: Sequence[str] = (),
) -> Step:
    """A test may take `seconds`."""
    plugins = ["xdist", "timeout", "hypothesispytest", "tools.gpu_check.plugin", "no:cacheprovider"]
    options = [
        *(word for plugin in plugins for word in ("-p", plugin)),
        *("-n", str(workers), "--maxschedchunk=4", "--max-worker-restart=1000"),
        # A signal cannot interrupt a wait for the GPU, so a thread ends the worker. xdist discards the stacks
        # which that thread prints, so faulthandler prints them shortly before.
        *(f"--timeout={seconds}", "--timeout-method=thread", "-o", f"faulthandler_timeout={seconds * 0.9}"),
        *("--continue-on-collection-errors", "-qq", "--no-summary", "--tb=short"),
    ]
    variables = {
        "OMP_NUM_THREADS": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "PYTHONHASHSEED": "0",  # every worker must collect in the same order
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    words = [*_PYTHON, "pytest", *options, *arguments]
    return Step(name, words, variables, summary.tally, ("xdist", "pytest_timeout", "hypothesis", *modules))


def _tests(cores: int) -> list[Step]:
    cuda = ["--backends", "cuda"]
    return [
        pytest_step("tests", [*cuda, "-k", f"not {_LARGE}", *TESTS], min(max(cores - 5, 1), 12)),
        pytest_step("large tests", [*cuda, "-k", _LARGE, "tests/ops"], 2),
        pytest_step("detector tests", [*cuda, *DETECTOR_TESTS], 1, modules=_DETECTOR_MODULES),
        Step("self-check", [*_PYTHON, "roiops"], {"OMP_NUM_THREADS": "1"}),
        Step(
            "training and graph replay",
            [*_PYTHON, "tools.gpu_check.training"],
            {"OMP_NUM_THREADS": "2"},  # training starts a loader worker for each of torch's threads
            modules=_DETECTOR_MODULES,
        ),
    ]


def _sanitizer(tool: str) -> Step:
    options = ["--error-exitcode", "1", "--print-limit", "20", "--show-backtrace", "device"]
    options += ["--launch-timeout", "0"]  # importing torch may take longer than it would wait
    if tool == "memcheck":
        options += ["--report-api-errors", "no"]  # torch probes the driver, and roiops raises its own errors
    if tool != "initcheck":  # which has to see torch's kernels write our inputs
        options += ["--kernel-name", "kns=roiops"]
    words = ["compute-sanitizer", "--tool", tool, *options, *_PYTHON, "tools.gpu_check.kernels"]
    # Without torch's caching allocator every tensor is a new allocation, with its own bounds and no contents.
    variables = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"}
    return Step(tool, words, variables, summary.sanitizer_reports)


def stages(architecture: str, cores: int, out: Path) -> list[Stage]:
    """For a GPU of `architecture`, such as "90"."""

    def timings(name: str, *options: str) -> list[Step]:
        words = [*_PYTHON, "benchmarks", "--device", "cuda", "--out", str(out), *options]
        return [Step(name, words, quote=summary.timings)]

    steps = {
        "tests": _tests(cores),
        "sanitizer": [_sanitizer(tool) for tool in ("memcheck", "racecheck", "initcheck", "synccheck")],
        # A call on a GPU is short, so a fraction of the usual time still gives each side many samples.
        "benchmarks": timings("op timings", "--seconds", "0.12"),
        "model": timings("patched detector timings", "--model"),
        "sweep": timings("sweep timings", "--sweep", "--seconds", "0.02"),
    }
    core = f"{_BUILD}/_core{sysconfig.get_config_var('EXT_SUFFIX')}"
    return [
        Stage("configure", None, [_configure(architecture)]),
        Stage("build", None, [Step("build", ["cmake", "--build", _BUILD])]),
        Stage("install", None, [Step("install", ["cmake", "-E", "copy", core, "roiops"])]),
        *(Stage(name, share, steps[name]) for name, share in SHARES.items()),
    ]
