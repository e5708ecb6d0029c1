"""Counts what became of each replaced function's calls.

Under `run --report` the counts lie in mapped files. So they are complete however a process ends, as when a
pool terminates its workers, and the process that prints them has nothing to wait for.
"""

import mmap
import os
import tempfile
from collections import Counter
from contextlib import suppress

import torch

from roiops._runtime import torch_private
from roiops._startup.roiops_hook import REPORT
from roiops._startup.roiops_report import COMPILED, COUNT, RECORD, SERVED

_FOLDER = os.environ.get(REPORT)
_MOST = 2000  # records, after which reasons that quote their input stop taking memory
_counters: dict[tuple[str, str], memoryview] = {}
_free: list[memoryview] = []
_before_fork: Counter[tuple[str, str]] = Counter()


def count(name: str, outcome: str) -> None:
    if torch.compiler.is_compiling():
        _add_while_compiling(name, COMPILED if outcome == SERVED else outcome)
    else:
        add(name, outcome)


@torch_private.hidden_from_dynamo
def add(name: str, outcome: str) -> None:
    counter = _counters.get((name, outcome)) or _new_counter(name, outcome)
    counter[0] += 1  # Python does not switch threads within this


@torch_private.constant_to_dynamo
def _add_while_compiling(name: str, outcome: str) -> bool:
    """torch.compile calls this as it traces, and puts nothing of it in the graph or its guards."""
    add(name, outcome)
    return True


def counts() -> Counter[tuple[str, str]]:
    """This process's, by function and outcome."""
    return _before_fork + Counter({key: counter[0] for key, counter in _counters.copy().items()})


def _new_counter(name: str, outcome: str) -> memoryview:
    if len(_counters) >= _MOST and outcome != SERVED:
        outcome = "of other reasons"
    if (name, outcome) not in _counters:
        record, text = _new_record(), f"{name}\n{outcome}".encode()[: RECORD - COUNT]
        record[COUNT : COUNT + len(text)] = text
        _counters.setdefault((name, outcome), record[:COUNT].cast("Q"))  # another thread may have been first
    return _counters[name, outcome]


def _new_record() -> memoryview:
    with suppress(IndexError):
        return _free.pop()
    memory = memoryview(bytearray(64 * RECORD))
    if _FOLDER:  # it is gone if this process has outlived the script
        with suppress(OSError), tempfile.NamedTemporaryFile(dir=_FOLDER, delete=False) as file:
            file.write(memory)
            file.flush()
            memory = memoryview(mmap.mmap(file.fileno(), 0))
    _free.extend([memory[start : start + RECORD] for start in range(RECORD, len(memory), RECORD)])
    return memory[:RECORD]


def _leave_the_parents_records() -> None:
    global _before_fork
    _before_fork = counts()
    _counters.clear()
    _free.clear()


os.register_at_fork(after_in_child=_leave_the_parents_records)
