"""`python -m tests.emulator.mutants [FAMILY ...]` shows that the op tests miss no barrier, fence or atomic.

It runs the emulated op tests once, to learn which of those lines each reaches. Then, for each line in turn, a
fork of this process removes the barrier or fence, or makes the atomic plain, and runs the tests that reach
it, quickest first, until one fails. A FAMILY is a folder of csrc/cuda, such as `nms`.
"""

import ctypes
import os
import re
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from _pytest.runner import runtestprotocol

from tests import emulator

ROOT = Path(__file__).resolve().parents[2]
KERNELS = ROOT / "csrc" / "cuda"
CALL = re.compile(r"\b(__syncthreads|__syncwarp|__threadfence|atomic[A-Z]\w*)\(")
REPORT = re.compile(r"race in \w+ memory|read of unwritten shared memory|deadlock")


def sites() -> dict[str, str]:
    """What each line that synchronizes calls, by "family/file:line"."""
    found = {}
    for path in sorted(KERNELS.rglob("*.cu*")):
        for number, line in enumerate(path.read_text().splitlines(), 1):
            if calls := CALL.findall(line.partition("//")[0]):
                site = f"{path.relative_to(KERNELS)}:{number}"
                if len(calls) > 1:
                    raise ValueError(f"{site} must be split, since mutants go by the line: it calls {calls}")
                found[site] = calls[0]
    return found


@contextmanager
def mutated(site: str) -> Iterator[None]:
    file, line = site.split(":")
    emulator.controls().emulator_mutate(f"/{file}".encode(), int(line))
    try:
        yield
    finally:
        emulator.controls().emulator_mutate(b"", 0)


def sites_reached_by(call: Callable[[], object]) -> set[str]:
    record = emulator.controls().emulator_record_sites
    record.restype = ctypes.c_char_p
    record(True)
    try:
        call()
    finally:
        rows = record(False).decode().splitlines()
    return {row.rpartition("csrc/cuda/")[2] for row in rows}


def _failure_of(test: pytest.Item) -> str:
    return "".join(report.longreprtext for report in runtestprotocol(test, log=False) if report.failed)


def _how_caught(site: str, tests: list[pytest.Item]) -> str:
    """Empty if every test passes. A mutant may write anywhere, so it gets a process of its own."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            with mutated(site):
                for test in tests:
                    if failure := _failure_of(test):
                        report = REPORT.search(failure)
                        os.write(writer, f"{report[0] if report else 'a failure'}, by {test.name}".encode())
                        break
        finally:
            os._exit(0)
    os.close(writer)
    with os.fdopen(reader) as pipe:
        verdict = pipe.read()
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return f"a crash ({signal.Signals(-code).name})" if code else verdict


class Mutation:
    """A pytest plugin that replaces the loop over the tests."""

    def __init__(self, chosen: dict[str, str]) -> None:
        self.chosen = chosen

    def pytest_collection(self) -> None:
        import hypothesis  # pytest must be the first to import its plugins

        hypothesis.settings.register_profile(
            "unshrunk", hypothesis.settings(), phases=["explicit", "generate"]
        )
        hypothesis.settings.load_profile("unshrunk")

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        reaching, seconds = defaultdict(list), {}

        def run_unchanged(test: pytest.Item) -> None:
            if failure := _failure_of(test):
                pytest.exit(f"{test.nodeid} fails without a mutant:\n{failure}", 1)

        for test in session.items:
            start = time.process_time()
            for site in sites_reached_by(lambda test=test: run_unchanged(test)):
                reaching[site].append(test)
            seconds[test] = time.process_time() - start

        caught = 0
        for site, call in self.chosen.items():
            verdict = _how_caught(site, sorted(reaching[site], key=seconds.__getitem__))
            caught += bool(verdict)
            print(f"{site:<45}{call:<15}{verdict or f'SURVIVED {len(reaching[site])} tests'}", flush=True)
        print(f"{caught} of {len(self.chosen)} mutants were caught")
        session.testsfailed = len(self.chosen) - caught
        return True


def main(families: list[str]) -> int:
    if not all((KERNELS / family).is_dir() for family in families):
        sys.exit(__doc__)
    if not emulator.controls().emulator_can_detect_races():
        sys.exit("the race detector needs GCC, and a build without the sanitizers")
    torch.set_num_threads(1)  # a fork loses OpenMP's threads
    chosen = {site: call for site, call in sites().items() if not families or site.split("/")[0] in families}
    folders = [str(ROOT / "tests" / "ops" / family) for family in families or [""]]
    options = ["--quiet", "--tb=short", "--backends", "emulated-h100,emulated-random"]
    return pytest.main([*folders, *options], plugins=[Mutation(chosen)])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
