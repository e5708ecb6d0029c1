"""A pytest plugin for tests that share a GPU under pytest-xdist.

A device fault ruins its process's CUDA context. The worker then exits, so that xdist fails that one test and
starts another worker. Failures are printed at once, and a tally at the end, also of a run that is cut short.
"""

import os
import signal
import sys
from collections import Counter
from contextlib import suppress
from typing import Any

import pytest

TALLY = "===== tally ====="
_NAMED = 25  # in the tally
_KEPT_BYTES = 2**30


def _device_fault() -> str | None:
    """Wait for the test's kernels, so that a fault is laid at the test that caused it."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return None
    try:
        torch.cuda.synchronize()
        if torch.cuda.memory_reserved() > _KEPT_BYTES:
            torch.cuda.empty_cache()  # the workers share one GPU
    except RuntimeError as error:
        return str(error)
    return None


class Worker:
    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        """One case of every test, then a second, and so on: a run cut short has still met them all."""
        seen: Counter[str] = Counter()

        def turn(item: pytest.Item) -> int:
            function = item.nodeid.partition("[")[0]
            seen[function] += 1
            return seen[function]

        items.sort(key=turn)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        if fault := _device_fault():
            # Only the frames are shown: the values of tensors cannot be read any more.
            frames = call.excinfo.getrepr(style="native") if call.excinfo else ""
            print(f"\nDEVICE FAULT in {item.nodeid}: {fault}\n{frames}", file=sys.stderr, flush=True)
            os._exit(1)  # freeing tensors in a dead context would abort


class Controller:
    def __init__(self) -> None:
        self.tests: list[str] = []
        self.outcomes: dict[str, str] = {}
        self.reasons: dict[str, str] = {}

    def _fail(self, outcome: str, report: pytest.TestReport | pytest.CollectReport) -> None:
        text = report.longreprtext
        self.outcomes[report.nodeid] = outcome
        errors = [line[1:].strip() for line in text.splitlines() if line.startswith("E ")]
        self.reasons[report.nodeid] = f" - {' '.join(errors)[:200]}" if errors else ""
        print(f"\n{outcome.upper()} {report.nodeid}\n{text}\n{report.capstderr}", flush=True)

    def pytest_configure_node(self, node: Any) -> None:
        """xdist would end the run on sending tests to a worker that has just died.

        They are already noted as that worker's, so they go to another when the news of its death arrives.
        """
        send = node.send_runtest_some

        def send_if_alive(tests: list[int]) -> None:
            with suppress(OSError):
                send(tests)

        node.send_runtest_some = send_if_alive

    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self.tests = ids

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._fail("not collected", report)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.outcomes[nodeid] = "unfinished"

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            # For a worker that died, xdist makes up a report that belongs to no phase of the test.
            self._fail("failed" if report.when in ("setup", "call", "teardown") else "crashed", report)
        elif report.skipped or report.when == "call":
            self.outcomes[report.nodeid] = report.outcome

    @pytest.hookimpl(tryfirst=True)  # before xdist waits for its workers, one of which may hang
    def pytest_sessionfinish(self) -> None:
        outcomes = dict.fromkeys(self.tests, "not run") | self.outcomes
        counts = ", ".join(f"{n} {outcome}" for outcome, n in Counter(outcomes.values()).most_common())
        wrong = [
            f"{outcome}: {test}{self.reasons.get(test, '')}"
            for test, outcome in outcomes.items()
            if outcome not in ("passed", "skipped", "not run")
        ]
        wrong.sort(key=lambda line: line.startswith("failed"))  # the rarer kinds first
        more = [f"and {len(wrong) - _NAMED} more"] if len(wrong) > _NAMED else []
        print("", TALLY, counts or "no tests", *wrong[:_NAMED], *more, TALLY, sep="\n", flush=True)


def pytest_configure(config: pytest.Config) -> None:
    if hasattr(config, "workerinput"):
        config.pluginmanager.register(Worker())
    else:
        signal.signal(
            signal.SIGTERM, signal.default_int_handler
        )  # which pytest answers by ending the session
        config.pluginmanager.register(Controller())
