"""The report on a patch, and the records from which it is made.

A record is a 64-bit count, and then a function's name and an outcome as lines of text, padded with zeros.
"""

import atexit
import os
import sys
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

RECORD, COUNT = 512, 8  # in bytes
# Any other outcome is the reason why a call went to the original.
SERVED = "served"
COMPILED = "served in a graph of torch.compile, whose runs are not counted"
NOT_REPLACED = "not replaced: "  # the reason follows
Counts = Mapping[tuple[str, str], int]  # by function and outcome


class Calls:
    """What became of the calls of one function.

    Attributes:
        served: how many ran on roiops.
        passed: how many went to the original, by reason.
        notes: that the function was compiled or not replaced, in which case its calls are not counted.
    """

    def __init__(self) -> None:
        self.served = 0
        self.passed: dict[str, int] = {}
        self.notes: list[str] = []

    def __repr__(self) -> str:
        return f"Calls(served={self.served}, passed={self.passed}, notes={self.notes})"


class Report(dict[str, Calls]):
    """`Calls` by the name of each function that was called or could not be replaced. It prints as a table."""

    @classmethod
    def of(cls, counts: Counts) -> "Report":
        report = cls()
        for (name, outcome), count in sorted(counts.items()):
            calls = report.setdefault(name.replace(":", "."), Calls())
            if outcome == SERVED:
                calls.served = count
            elif outcome == COMPILED or outcome.startswith(NOT_REPLACED):
                calls.notes.append(outcome)
            else:
                calls.passed[outcome] = count
        return report

    def __repr__(self) -> str:
        rows, served, passed = [], 0, 0
        for name, calls in self.items():
            served, passed = served + calls.served, passed + (theirs := sum(calls.passed.values()))
            rows.append(f"{calls.served:8}{theirs:10}  {name}")
            reasons = (f"{count} because {reason}" for reason, count in calls.passed.items())
            rows += [" " * 22 + line for line in (*reasons, *calls.notes)]
        if served or passed or any(COMPILED in calls.notes for calls in self.values()):
            summary = f"roiops served {served} of {served + passed} calls of the functions that it replaces."
        else:
            summary = "No function that roiops replaces was called, so it changed nothing."
        return "\n".join([summary, *["  served  original  function"] * bool(rows), *rows])


def print_at_exit(folder: str) -> None:
    """Registered this early, it runs after the script's own handlers and after multiprocessing's."""
    atexit.register(_print, folder, os.getpid())


def _print(folder: str, process: int) -> None:
    """It imports nothing: that may call `eval`, after which Python forgets to exit by Ctrl-C's signal."""
    if os.getpid() != process:  # a fork inherits the handler
        return
    counts: Counter[tuple[str, str]] = Counter()
    for entry in os.scandir(folder):
        with open(entry, "rb") as file:
            while record := file.read(RECORD):
                name, _, outcome = record[COUNT:].rstrip(b"\0").decode(errors="ignore").partition("\n")
                counts[name, outcome] += int.from_bytes(record[:COUNT], sys.byteorder)
        os.unlink(entry)
    print(Report.of(+counts), file=sys.__stderr__)  # the script may have redirected `sys.stderr`
    with suppress(OSError):  # a child that is still running may have added a file
        os.rmdir(folder)
