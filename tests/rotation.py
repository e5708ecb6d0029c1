"""`--rotate` shares each op test's cases out among the back ends, where a full run has every case on each.

Each case still runs on one CPU instruction set and on one of the emulated back ends, and each test on
all of its back ends. The sanitizers still see each value of each parameter, but not every combination. The
tests that are about the CUDA kernels alone stay whole under the sanitizers, and their second run, for races,
sees each value of each parameter.
"""

import zlib
from collections import defaultdict

from tests import backends, emulator

SANITIZED = ("cpu-wide", "emulated-random")


def _rotates(item):
    is_op_test = item.nodeid.startswith("tests/ops/") and not item.path.name.startswith("test_cuda")
    return is_op_test and backends.of_case(item).startswith(("cpu", "emulated"))


def runs_again_for_races(item):
    """The sanitized build has no race detector."""
    return item.path.name.startswith("test_cuda") and backends.of_case(item) == "emulated-random"


def _values(item):
    """What a case adds. Values need not be hashable, but the cases that share one hold the same object."""
    place = item.path, item.originalname, backends.of_case(item)
    if backends.of_case(item) not in SANITIZED:
        return {place}
    return {(*place, name, id(value)) for name, value in item.callspec.params.items()}


def left_out(items):
    """Which of all the collected cases need not run."""
    cases = defaultdict(list)
    for item in filter(_rotates, items):
        backend = backends.of_case(item)
        cases[backend.partition("-")[0], item.nodeid.replace(backend, "")].append(item)
    covered, others = set(), [] if emulator.SANITIZED else list(filter(runs_again_for_races, items))
    for (kind, case), variants in cases.items():
        quick = [item for item in variants if backends.of_case(item) not in SANITIZED]
        # The sanitized process collects no other instruction set, but the plain one does.
        candidates = quick or (variants if kind == "emulated" else [])
        chosen = candidates[zlib.crc32(case.encode()) % len(candidates)] if candidates else None
        covered |= _values(chosen) if chosen else set()
        others += [item for item in variants if item is not chosen]
    dropped = set()
    for item in sorted(others, key=lambda item: zlib.crc32(item.nodeid.encode())):
        if _values(item) <= covered:
            dropped.add(item)
        covered |= _values(item)
    return dropped
