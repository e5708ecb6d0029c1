"""The stages of the check, most valuable first. Each timing has the GPU to itself."""

import sys
from functools import partial
from pathlib import Path

import pybind11

from tools.gpu_check.steps import Command, Step
from tools.gpu_check.suite import run_suite

# The steps' own limits add up to more, so that one which ends early leaves its time to the others.
SECONDS = 560
TEST_SECONDS = 120
MEASUREMENTS = ("benchmarks.json", "benchmarks.svg", "model.json", "sweep.json")
TESTS = (
    "tests/ops",
    "tests/patch",
    "tests/detector/test_padded.py",
    "tests/tooling/test_compile.py",
    "tests/tooling/test_modules.py",
    "tests/tooling/test_scripting.py",
)
_LARGE = "past_2_to_the_31"  # such a test takes up to 24 GB, so only two run at once
_BUILD = "build/gpu-check"


def _python(*words: str, **variables: str) -> Command:
    return Command([sys.executable, "-m", *words], variables)


def _configure(architecture: str) -> Command:
    options = {
        "CMAKE_BUILD_TYPE": "Release",
        "ROIOPS_CUDA": "ON",
        "CMAKE_CUDA_ARCHITECTURES": architecture,
        "CMAKE_CUDA_FLAGS": "-lineinfo",
        "CMAKE_LIBRARY_OUTPUT_DIRECTORY": Path.cwd() / "roiops",
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": pybind11.get_cmake_dir(),
    }
    definitions = [f"-D{name}={value}" for name, value in options.items()]
    return Command(["cmake", "--fresh", "-G", "Ninja", "-S", ".", "-B", _BUILD, *definitions])


def _tests(name: str, selection: str, workers: int) -> Step:
    arguments = ["-p", "hypothesispytest", "--backends", "cuda", "-k", selection, *TESTS]
    return Step(name, 180, "tests.log", partial(run_suite, arguments, workers, TEST_SECONDS))


def _sanitizer(tool: str) -> Step:
    words = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=roiops"]
    # Without torch's caching allocator every tensor is an allocation of its own, which memcheck can bound.
    variables = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return Step(tool, 70, "checks.log", Command([*words, sys.executable, "-m", "roiops"], variables))


def stages(architecture: str, cores: int, out: Path) -> list[list[Step]]:
    """For a GPU of `architecture`, such as "90"."""
    benchmarks = partial(_python, "benchmarks", "--device", "cuda", "--out", str(out))
    # Training starts a loader worker for each of torch's threads.
    training = _python("tools.gpu_check.training", OMP_NUM_THREADS="2")
    return [
        [Step("configure", 60, "build.log", _configure(architecture), needed=True)],
        [Step("build", 180, "build.log", Command(["cmake", "--build", _BUILD]), needed=True)],
        [
            _tests("tests", f"not {_LARGE}", min(max(cores - 5, 1), 12)),
            _tests("large tests", _LARGE, 2),
            Step("self-check", 60, "checks.log", _python("roiops", OMP_NUM_THREADS="1")),
            Step("training and graph replay", 150, "checks.log", training),
        ],
        [Step("op timings", 190, "checks.log", benchmarks())],
        [Step("patched detector timings", 100, "checks.log", benchmarks("--model"))],
        [_sanitizer("memcheck"), _sanitizer("racecheck")],
        [Step("sweep timings", 120, "checks.log", benchmarks("--sweep"))],
    ]
