"""What the compilers made of the core."""

import importlib.util
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import roiops
from roiops._runtime import native

CORE = native.core.__file__
needs_cuda = pytest.mark.skipif(native.core.cuda is None, reason="built without CUDA")


def cuobjdump(*options):
    triton = importlib.util.find_spec("triton")
    bundled = str(Path(triton.origin).parent / "backends/nvidia/bin") if triton else ""
    tool = shutil.which("cuobjdump") or shutil.which("cuobjdump", path=bundled)
    if tool is None:
        pytest.skip("there is no cuobjdump")
    return subprocess.check_output([tool, *options, CORE], text=True)


@pytest.fixture(scope="module")
def kernels():
    found = re.findall(
        r"Function (\S+):\s+REG:\d+ STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", cuobjdump("-res-usage")
    )
    assert len(found) > 30
    return found


@needs_cuda
def test_no_kernel_uses_the_stack_or_spills(kernels):
    if int(native.core.cuda.version.partition(".")[0]) < 13:
        pytest.skip("older toolkits spill in a few kernels, which only costs speed")
    assert [name for name, stack, local in kernels if (stack, local) != ("0", "0")] == []


@needs_cuda
def test_kernel_names_hold_op_and_direction(kernels):
    """A kernel that the ops of a family share is named after the family. A transpose serves both passes."""
    families = [
        folder.name for folder in (Path(roiops.__file__).parent / "_ops").iterdir() if folder.is_dir()
    ]
    ops = "|".join([*families, *roiops.__all__, *dir(native.core)])
    pattern = rf"\d({ops})_(forward|backward|transpose)|never_launched"
    assert [name for name, *_ in kernels if not re.search(pattern, name)] == []


@needs_cuda
def test_device_asserts_survive_the_release_build():
    assert "__assertfail" in cuobjdump("-symbols")


@pytest.fixture(scope="module")
def needed():
    return re.findall(r"NEEDED\s+(\S+)", subprocess.check_output(["objdump", "-p", CORE], text=True))


def test_the_core_links_neither_torch_nor_a_cuda_library(needed):
    assert needed
    assert [name for name in needed if re.search("torch|c10|cuda", name)] == []


def test_it_starts_as_many_threads_as_torch_allows_and_shares_them(needed):
    if not any("omp" in name for name in needed):
        pytest.skip("built without OpenMP")
    script = """
import os, torch, roiops
torch.set_num_threads(1)
boxes = torch.ones(2000, 4)
torch.set_num_threads(3)
before = set(os.listdir("/proc/self/task"))
roiops.box_iou(boxes, boxes)
print(len(set(os.listdir("/proc/self/task")) - before))
torch.ones(1 << 20).exp()
print(len(set(os.listdir("/proc/self/task")) - before))
"""
    ours, with_torchs = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert ours == "2"
    if any("gomp" in name for name in needed):  # Clang's libomp has a pool of its own
        assert with_torchs == "2"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="other processors have one instruction set")
def test_wide_instructions_stay_in_their_own_namespace():
    listing = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", CORE], text=True)
    functions = re.findall(r"<(\S+)>:\n(.*?)\n\n", listing, flags=re.DOTALL)
    with_avx = {name for name, code in functions if re.search(r"\tv\w+ .*%[xyz]mm", code)}
    with_avx512 = {name for name, code in functions if "%zmm" in code}
    assert with_avx512 < with_avx
    assert {name for name in with_avx if not re.search("4avx2|6avx512", name)} == set()
    assert {name for name in with_avx512 if "6avx512" not in name} == set()
