"""The emulator finds the faults that it is there to find."""

import ctypes
import subprocess
import sys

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
]
on_emulator = pytest.mark.parametrize("backend", ["emulated-random"], indirect=True)


def run(fault, order):
    out = (ctypes.c_int * 64)()
    with emulator.emulated(order):
        error = emulator.controls().run_planted_fault(FAULTS.index(fault), out)
    return list(out), error.decode()


@pytest.mark.parametrize("order", emulator.ORDERS)
def test_a_sound_kernel_passes_in_every_order(order):
    assert run("none", order) == ([100] * 64, "")


@pytest.mark.parametrize("fault", ["block barrier", "warp barrier"])
def test_a_missing_barrier_hides_in_forward_order_and_reads_poison_in_reverse(fault):
    assert set(run(fault, "forward")[0]) == {100}
    assert set(run(fault, "reverse")[0]) == {100, -1}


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
    code = f"import ctypes; {library}.run_planted_fault({FAULTS.index(fault)}, (ctypes.c_int * 64)())"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode != 0
    assert report in done.stderr


@on_emulator
@pytest.mark.parametrize(
    ("error", "advice"), [(35, "driver is older than CUDA 13.0"), (209, "TORCH_CUDA_ARCH_LIST")]
)
def test_launch_errors_say_what_to_do(backend, error, advice):
    emulator.controls().emulator_fail_next_launch(error)
    with pytest.raises(RuntimeError, match=advice):
        roiops.box_iou(torch.ones(1, 4), torch.ones(1, 4))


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
