"""`make gpu-check` without a GPU: its kernels in the emulator, and its stages with stand-ins."""

import ast
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests import emulator
from tools.gpu_check import __main__ as command
from tools.gpu_check import kernels, plan, processes, steps, summary
from tools.gpu_check.steps import PASSED, Stage, Step, run_stages

ROOT = Path(__file__).parents[2]
# As in CUDA, a fault shows only at the next wait, and then at every later one in the process.
TORCH = """
class cuda:
    poisoned = False
    is_initialized = lambda: True
    memory_reserved = lambda: 0

    def synchronize():
        if cuda.poisoned:
            raise RuntimeError("an illegal memory access was encountered")
"""
PRELUDE = "import ctypes, time, pytest, torch\n"
FAILS = "def test_fails(): assert 1 + 1 == 3\n"
PASSES = "def test_passes(): torch.cuda.synchronize()\n"
POISONS = "def test_poisons(): torch.cuda.poisoned = True\n"
HANGS = "def test_hangs(): time.sleep(600)\n"
ANNOUNCES_THE_HANG = """
import os, pytest

@pytest.hookimpl(trylast=True)
def pytest_runtest_logstart(nodeid):
    if "hangs" in nodeid and "PYTEST_XDIST_WORKER" not in os.environ:
        open("hanging", "w").close()
"""
# The controller hears of the first test when its worker has died in the second, but does not know it yet.
AWAITS_THE_FAULT = """
import time

def pytest_runtest_logreport(report):
    if "passes" in report.nodeid and hasattr(report, "node"):
        while report.node.gateway.hasreceiver():
            time.sleep(0.01)
        report.node._down = False
"""
SANITIZER_OUTPUT = """========= COMPUTE-SANITIZER
nms
========= Invalid __global__ read of size 4 bytes
=========     at roiops::cuda::nms_forward_suppress()+0x70 in {root}/csrc/cuda/nms/suppress.cu:18
=========
========= ERROR SUMMARY: 1 error
"""


def soon():
    return time.monotonic() + 120


@pytest.mark.parametrize("device", emulator.DEVICES)
def test_the_sanitizers_script_launches_every_kernel(device):
    sources = "".join(path.read_text() for path in (ROOT / "csrc/cuda").rglob("*.cu*"))
    bounds = r"__launch_bounds__\((?:[^()]|\([^()]*\))*\)"
    defined = re.findall(rf"__global__\s+void\s+(?:{bounds}\s+)?(\w+)\(", sources)
    assert len(defined) == sources.count("__global__")
    with emulator.emulated("random", device):
        launched = {name for _, launch in kernels.launches("cpu") for name in emulator.paths_in(launch)}
    assert launched - {"memset"} == set(defined) - {"never_launched"}


@pytest.fixture
def planted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    Path("torch.py").write_text(TORCH)

    def run(tests, workers=1, seconds=100):
        Path("test_planted.py").write_text(PRELUDE + tests)
        step = plan.pytest_step("tests", ["."], workers, seconds)
        (result,) = run_stages([Stage("tests", 1, [step])], soon())
        return result, step.quote(result.output).splitlines()[1:-1]

    return run


def test_workers_share_the_tests_and_run_each_once(planted):
    tests = "@pytest.mark.parametrize('n', range(20))\ndef test_once(n): open(f'ran{n}', 'x').close()\n"
    result, tally = planted(tests + "def test_skips(): pytest.skip()\n", workers=2)
    assert (result.verdict, tally) == (PASSED, ["20 passed, 1 skipped"])


def test_a_fault_a_crash_or_a_hang_costs_one_test(planted):
    crashes = "def test_crashes(): ctypes.string_at(0)\n"
    result, tally = planted(FAILS + POISONS + PASSES + crashes + HANGS + "def test_last(): pass\n", seconds=2)
    assert result.verdict == "FAILED with exit status 1"
    assert tally == [
        "3 crashed, 2 passed, 1 failed",
        "crashed: test_planted.py::test_poisons",
        "crashed: test_planted.py::test_crashes",
        "crashed: test_planted.py::test_hangs",
        "failed: test_planted.py::test_fails - assert (1 + 1) == 3",
        "DEVICE FAULT in test_planted.py::test_poisons: an illegal memory access was encountered",
    ]
    assert "in test_crashes" in result.output


def test_a_fault_while_more_tests_are_on_their_way_costs_one_test(planted):
    Path("conftest.py").write_text(AWAITS_THE_FAULT)
    more = "@pytest.mark.parametrize('n', range(40))\ndef test_more(n): torch.cuda.synchronize()\n"
    assert planted(PASSES + POISONS + more)[1][0] == "41 passed, 1 crashed"


def test_a_run_cut_short_keeps_its_failures_and_names_the_running_test(planted, monkeypatch):
    wait = subprocess.Popen.wait

    def until_it_hangs(process, timeout):
        while process.poll() is None and not Path("hanging").exists():
            time.sleep(0.01)
        monkeypatch.setattr(subprocess.Popen, "wait", wait)
        return wait(process, 0)

    monkeypatch.setattr(subprocess.Popen, "wait", until_it_hangs)
    Path("conftest.py").write_text(ANNOUNCES_THE_HANG)
    Path("test_broken.py").write_text("import nonesuch")
    result, tally = planted(FAILS + HANGS + PASSES)
    assert result.verdict == "OUT OF TIME"
    assert tally[:3] == [
        "1 failed, 1 unfinished, 1 not run, 1 not collected",
        "unfinished: test_planted.py::test_hangs",
        "not collected: test_broken.py - ModuleNotFoundError: No module named 'nonesuch'",
    ]
    assert "assert 1 + 1 == 3" in result.output


def test_later_stages_stop_only_for_a_needed_one_or_the_deadline():
    stages = [
        Stage("first", 1e-9, [Step("slow", ["sleep", "600"]), Step("absent", ["nonesuch"], modules=["nil"])]),
        Stage("second", 1, [Step("fine", ["echo", "hello"])]),
        Stage("build", None, [Step("build", ["false"])]),
        Stage("last", 1, [Step("last", ["true"])]),
    ]
    assert [(result.verdict, result.output) for result in run_stages(stages, soon())] == [
        ("OUT OF TIME", ""),
        ("NOT RUN, as it needs nil, nonesuch", ""),
        (PASSED, "hello\n"),
        ("FAILED with exit status 1", ""),
        ("NOT RUN, as build did not pass", ""),
    ]
    (late,) = run_stages(stages[-1:], time.monotonic())
    assert late.verdict == "NOT RUN, as no time was left"


def test_an_interrupt_ends_the_running_commands(tmp_path, monkeypatch):
    wait, statuses = subprocess.Popen.wait, []

    def interrupted(process, timeout):
        processes.abandon(signal.SIGINT, None)
        return wait(process, timeout)

    monkeypatch.setattr(subprocess.Popen, "wait", interrupted)
    monkeypatch.setattr(os, "_exit", statuses.append)
    assert processes.run_until(soon(), ["sleep", "600"], tmp_path / "log") == -signal.SIGKILL
    assert statuses == [130]


@pytest.fixture
def gpu(monkeypatch):
    """A GPU machine with a simulated clock. Its build takes 60 s, and every other command all its time."""
    machine = SimpleNamespace(now=0.0, commands=[])

    def run_until(deadline, words, log, variables):
        machine.commands.append((machine.now, deadline, " ".join(words)))
        if words[0] == "compute-sanitizer":
            log.write_text(SANITIZER_OUTPUT.format(root=Path.cwd()))
        return int(words[0] == "compute-sanitizer")

    def monotonic():
        ends = (60 if words.startswith("cmake") else end for _, end, words in machine.commands)
        machine.now = max(ends, default=0.0)
        return machine.now

    properties = SimpleNamespace(
        name="H100", major=9, minor=0, multi_processor_count=132, total_memory=80 << 30
    )
    monkeypatch.setenv("PATH", os.environ["PATH"])
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: properties)
    monkeypatch.setattr(steps, "run_until", run_until)
    monkeypatch.setattr(steps, "shutil", SimpleNamespace(which=lambda name: name))
    for module in (steps, command):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=monotonic))
    return machine


def test_every_stage_gets_its_time_within_ten_minutes(gpu, tmp_path):
    assert command.main([str(tmp_path)]) == 1
    assert "-DCMAKE_CUDA_ARCHITECTURES=90 -DCMAKE_CUDA_FLAGS=-lineinfo" in gpu.commands[0][2]
    ends = sorted({end for _, end, words in gpu.commands if not words.startswith("cmake")})
    assert ends == pytest.approx([220, 310, 430, 490, 570])
    sanitizers = {words.split()[2]: end for _, end, words in gpu.commands if "gpu_check.kernels" in words}
    assert sanitizers == dict.fromkeys(["memcheck", "racecheck", "initcheck", "synccheck"], ends[1])
    assert len([*tmp_path.iterdir(), *sum(plan.MEASUREMENTS.values(), ())]) <= 8
    assert all((ROOT / path).exists() for path in (*plan.TESTS, *plan.DETECTOR_TESTS))
    text = (tmp_path / summary.SUMMARY).read_text()
    assert "H100: sm_90, 132 SMs, 80 GiB" in text and "- tests: passed" in text
    assert re.search(r"- memcheck: FAILED with exit status 1.* \(stage `sanitizer`\)", text)
    assert (
        "+0x70 in csrc/cuda/nms/suppress.cu:18\nERROR SUMMARY: 1 error" in text
        and str(Path.cwd()) not in text
    )


def test_one_stage_alone_follows_the_build_and_has_all_the_time(gpu, tmp_path):
    for name in ("model.json", "sweep.json"):
        (tmp_path / name).touch()
    assert command.main([str(tmp_path), "--stage", "sweep"]) == 0
    ((_, end, words),) = [entry for entry in gpu.commands if not entry[2].startswith("cmake")]
    assert "--sweep" in words and end == plan.SECONDS and len(gpu.commands) > 1
    assert [path.name for path in tmp_path.glob("*.json")] == ["model.json"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('File "/home/Jo Doe/code/roiops/_ops/nms.py", line 3', 'File "roiops/_ops/nms.py", line 3'),
        ('File "/home/Jo Doe/env/torch/_ops.py", line 3', 'File "<path>/_ops.py", line 3'),
        ("../../secret/lib/x.py:12: in f", "<path>/x.py:12: in f"),
        ("c++ -I/opt/secret/include -o /tmp/pytest-of-jo", "c++ -I<path> -o <path>"),
        ("Not in '/home/Jo Doe' or /mnt/jo/", "Not in '<path>' or <path>"),
        ("tests/ops/a.py::b[1/2], 3 GB/s, ours / theirs", "tests/ops/a.py::b[1/2], 3 GB/s, ours / theirs"),
    ],
)
def test_the_summary_names_no_private_folder(text, expected, monkeypatch):
    monkeypatch.setattr(Path, "cwd", lambda: Path("/home/Jo Doe/code"))
    monkeypatch.setenv("HOME", "/home/Jo Doe")
    assert summary.without_private_paths(text) == expected


def test_the_summary_has_a_benchmarks_tables_or_else_its_cases_so_far(tmp_path, capsys, monkeypatch):
    from benchmarks.__main__ import main

    monkeypatch.setattr(sys, "stderr", sys.stdout)
    monkeypatch.setattr("benchmarks.timing.bandwidth", lambda *_: 1e9)
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)
    main(
        [
            "--device",
            "cpu",
            "--sweep",
            "--seconds",
            "0",
            "--only",
            "nms, overlap: none",
            "--out",
            str(tmp_path),
        ]
    )
    output = capsys.readouterr().out
    assert re.fullmatch(r"\*\*.*\| overlap .*", summary.timings(output), re.S)
    assert "Wrote" not in summary.timings(output)
    assert re.search(r"\nnms, overlap: none: roiops \d", summary.timings(output.partition("**")[0]))


def test_without_a_gpu_it_says_so(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", os.environ["PATH"])
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        command.main([str(tmp_path)])
    assert "needs a GPU" in capsys.readouterr().err


def test_only_common_libraries_are_imported_on_start():
    """The check has a PyTorch image and `make gpu-libraries`."""
    ours = {"roiops", "detector", "benchmarks", "tools"}
    common = {"torch", "torchvision", "numpy", "timm", "safetensors", "PIL", "tqdm", "matplotlib"}
    common |= {"yaml", "filelock", "pytest", "pybind11", "msgspec", "tabulate"}
    optional = ("detrs",)  # only the DETRs' own benchmark loads it
    imported = set()
    for path in (path for name in ours for path in (ROOT / name).rglob("*.py")):
        for node in ast.parse(path.read_bytes()).body if path.stem not in optional else ():
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                imported |= {getattr(node, "module", alias.name).partition(".")[0] for alias in node.names}
    assert imported - sys.stdlib_module_names - ours - common == set()
