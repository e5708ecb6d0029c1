"""The most memory that one call holds at once, its results included, beyond what was held before it.

On CUDA this is the peak of torch's allocator, from which both sides take all their scratch. On the CPU it is
the growth of the process's peak resident set, so it sees C++ scratch that torch does not. Linux counts
resident pages in batches, so that figure is good to a few tenths of a megabyte. It needs Linux and glibc.

Measuring empties malloc's free lists, so it is done after all the timings.
"""

import ctypes
import gc
import os
import platform
import re
from pathlib import Path

import torch

from benchmarks.timing import Side

_CLEAR_REFS = Path("/proc/self/clear_refs")
_PR_SET_THP_DISABLE, _PR_GET_THP_DISABLE = 41, 42
GLIBC = platform.libc_ver()[0] == "glibc"
# In a process that starts with this environment, malloc keeps and reuses all that is freed. Its small-block
# caches are off, or they would hold the offcuts of an aligned block, and the next would not fit in its place.
_TUNABLES = ("mmap_max=0", f"trim_threshold={2**40}", "tcache_count=0", "mxfast=0")
REUSE_FREED = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{tunable}" for tunable in _TUNABLES)}


def measurable(device: str) -> bool:
    return device != "cpu" or (GLIBC and os.access(_CLEAR_REFS, os.W_OK))


def peak_bytes(side: Side, device: str) -> int | None:
    """None where the system cannot tell."""
    if not measurable(device):
        return None
    with side.setting():
        side.call()  # so that nothing is loaded or cached for the first time below
        gc.collect()
        return _resident_peak(side) if device == "cpu" else _cuda_peak(side)


def _cuda_peak(side: Side) -> int:
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # a cached block that is a little too large would count in full
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    side.call()
    return torch.cuda.max_memory_allocated() - before


def _status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


def _resident_peak(side: Side) -> int:
    libc = ctypes.CDLL(None)

    def prctl(option: int, value: int = 0) -> int:
        return libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))

    was_disabled = prctl(_PR_GET_THP_DISABLE)
    prctl(_PR_SET_THP_DISABLE, 1)  # or touching one byte could count as 2 MiB
    try:
        libc.malloc_trim(ctypes.c_size_t(0))  # or the call could reuse freed pages unseen
        _CLEAR_REFS.write_text("5")  # resets the peak to the present size
        before = _status_bytes("VmRSS")
        result = side.call()
        peak = _status_bytes("VmHWM")
        del result
    finally:
        prctl(_PR_SET_THP_DISABLE, int(was_disabled > 0))
    return max(peak - before, 0)
