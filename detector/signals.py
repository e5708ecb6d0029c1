"""The signals that ask a command to stop: Ctrl-C, `kill` or a job scheduler, and a closed terminal."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

STOP_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]


@contextmanager
def on_stop_signals(handler: Callable[[int, Any], object]) -> Iterator[None]:
    """Give them to `handler` within the block. Only the main thread may do so, and `nohup` is respected."""
    with ExitStack() as restore:
        for each in STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if each.name != "SIGHUP" or signal.getsignal(each) != signal.SIG_IGN:
                restore.callback(signal.signal, each, signal.signal(each, handler))
        yield
