"""A command that must end by a deadline."""

import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

GRACE_SECONDS = 2
_groups: set[int] = set()  # of the commands that are running


def run_until(
    deadline: float, command: Sequence[str], log: Path, variables: Mapping[str, str] | None = None
) -> int | None:
    """The exit status, or None if `time.monotonic()` reached `deadline`. Output goes to `log`."""
    environment = {**os.environ, "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", **(variables or {})}
    with log.open("wb") as file:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            env=environment,
            start_new_session=True,
        )
    _groups.add(process.pid)
    try:
        return process.wait(deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        return None
    finally:
        # Its children go too, or one left on the GPU would spoil the timings that follow.
        _kill(process.pid)


def _kill(group: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
    _groups.discard(group)


def abandon(number: int, _: object) -> None:
    """A signal handler that ends this process and its commands, which a terminal's Ctrl-C does not reach."""
    for group in list(_groups):
        _kill(group)
    os._exit(128 + number)
