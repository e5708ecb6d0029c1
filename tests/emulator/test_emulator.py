"""The emulator finds the faults that it is there to find."""

import ctypes
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import roiops
from tests import emulator

# In the order of Fault in planted_faults.cu.
FAULTS = [
    "none",
    "block barrier",
    "warp barrier",
    "divergent",
    "shared size",
    "threads",
    "overrun",
    "misaligned",
    "vote for barrier",
    "unwritten",
    "release fence",
    "acquire fence",
    "barrier before signal",
    "barrier after wait",
    "plain signal",
    "no signal",
    "overlapping bytes",
    "overwritten input",
    "returned struct",
]
PLANTED = Path(__file__).with_name("planted_faults.cu").read_text().splitlines()
needs_detector = pytest.mark.usefixtures("race_detector")
on_emulator = pytest.mark.parametrize("backend", ["emulated-random"], indirect=True)


def run(fault, order, races=True, blocks=False):
    out = (ctypes.c_int * 64)()
    with emulator.emulated(order, races=races):
        error = emulator.controls().run_planted_fault(FAULTS.index(fault), out, blocks)
    return list(out), error.decode()


@pytest.mark.parametrize("order", emulator.ORDERS)
def test_a_sound_kernel_passes_in_every_order(order):
    assert run("none", order) == ([100] * 64, "")


@pytest.mark.parametrize("fault", ["block barrier", "warp barrier"])
def test_a_missing_barrier_hides_in_forward_order_and_reads_poison_in_reverse(fault):
    assert set(run(fault, "forward", races=False)[0]) == {100}
    assert set(run(fault, "reverse", races=False)[0]) == {100, -1}


def reported_lines(error):
    """The text of the innermost line of planted_faults.cu for each access in a report."""
    return [PLANTED[int(line) - 1] for line in re.findall(r" at .*?planted_faults.cu:(\d+)", error)]


@needs_detector
def test_blocks_that_signal_each_other_soundly_pass():
    for _ in range(50):
        assert run("none", "random", blocks=True) == ([100] * 64, "")


@pytest.mark.parametrize(
    ("fault", "accesses"),
    [
        ("block barrier", ["= 100;", "= values.at[0]"]),
        ("warp barrier", ["values.at[slot] =", "out[threadIdx.x] = values"]),
        ("vote for barrier", ["values.at[slot] =", "out[threadIdx.x] = values"]),
    ],
)
@needs_detector
def test_a_race_is_reported_in_the_order_that_hides_it(fault, accesses):
    error = run(fault, "forward")[1]
    assert "race in shared memory" in error
    assert all(text in line for text, line in zip(accesses, reported_lines(error), strict=True))


@pytest.mark.parametrize(
    ("fault", "accesses"),
    [
        *(
            (fault, ["box->bytes[fault", "= box->bytes"])
            for fault in ["release fence", "acquire fence", "barrier before signal", "barrier after wait"]
        ),
        ("plain signal", ["box->sent = 1", "while ("]),
        ("overlapping bytes", ["box->bytes[fault"]),
        ("overwritten input", ["= out[threadIdx.x]", "out[threadIdx.x] = 100"]),
        ("returned struct", ["filled_with(threadIdx.x)"]),
    ],
)
@needs_detector
def test_a_race_in_global_memory_is_reported_with_both_lines(fault, accesses):
    for _ in range(3):
        error = run(fault, "random", blocks=True)[1]
        assert "race in global memory" in error
        first, second = reported_lines(error)
        assert any(accesses[0] in a and accesses[-1] in b for a, b in [(first, second), (second, first)])


@needs_detector
def test_a_read_of_unwritten_shared_memory_is_reported():
    error = run("unwritten", "forward")[1]
    assert "read of unwritten shared memory" in error
    assert ["kUnwrittenShared" in line for line in reported_lines(error)] == [True]


@pytest.mark.parametrize(("fault", "order"), [("no signal", "random"), ("none", "forward")])
@needs_detector
def test_a_wait_for_a_signal_that_never_comes_or_a_block_that_cannot_start_is_a_deadlock(fault, order):
    error = run(fault, order, blocks=True)[1]
    assert "deadlock" in error
    assert ["while (" in line for line in reported_lines(error)] == [True]
    assert run("none", "random", blocks=True) == ([100] * 64, "")


@pytest.mark.parametrize(
    ("fault", "message"),
    [("divergent", "divergent barrier"), ("shared size", "48 KB"), ("threads", "invalid configuration")],
)
def test_what_a_gpu_refuses_is_refused(fault, message):
    assert message in run(fault, "forward")[1]
    assert run("none", "forward") == ([100] * 64, "")


@on_emulator
@pytest.mark.skipif(not emulator.SANITIZED, reason="runs under `make sanitize`")
@pytest.mark.parametrize(
    ("fault", "report"), [("overrun", "heap-buffer-overflow"), ("misaligned", "misaligned")]
)
def test_the_sanitizers_see_inside_kernels(backend, fault, report):
    library = f"ctypes.CDLL({emulator.core().__file__!r})"
    code = f"import ctypes; {library}.run_planted_fault({FAULTS.index(fault)}, (ctypes.c_int * 64)(), 0)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode != 0
    assert report in done.stderr


@on_emulator
def test_a_failed_launch_raises(backend):
    emulator.controls().emulator_fail_next_launch(719)
    with pytest.raises(RuntimeError, match="CUDA error in roiops: an error that a test asked for"):
        roiops.box_iou(torch.ones(1, 4), torch.ones(1, 4))


@pytest.mark.parametrize("error", [0, 209])
def test_the_probe_reports_an_error_and_leaves_no_trace(error):
    emulator.controls().emulator_fail_next_launch(error)
    assert emulator.core().cuda.probe()[::2] == (error, 12040)
    assert emulator.controls().emulator_is_undisturbed()


def test_scripts_run_on_the_emulated_kernels_with_their_arguments(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, torch, roiops\n"
        "print(roiops.roi_pool(torch.full((1, 1, 2, 2), 3.0), torch.zeros(1, 5), 1).item(), flush=True)\n"
        "roiops.roi_pool(torch.ones(1, 1, 2, 2), torch.full((1, 5), float(sys.argv[1])), 1)\n"
    )
    done = subprocess.run(
        [sys.executable, "-m", "tests.emulator", script, "9"], capture_output=True, text=True
    )
    assert done.stdout == "3.0\n"
    assert "device-side assert" in done.stderr
