"""Calls `roiops.patch()` once the process has imported torch, and does nothing in one that never does."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # to import `typing` would slow every process
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# The environment variables that `run` sets: its `sys.prefix`, the folder of counts, and who prints them.
PREFIX, REPORT, REPORTER = "ROIOPS_RUN_PREFIX", "ROIOPS_RUN_REPORT", "ROIOPS_RUN_REPORTER"


def install() -> None:
    if os.environ.get(REPORTER) == str(os.getpid()):
        __import__("roiops_report").print_at_exit(os.environ[REPORT])
    sys.meta_path.insert(0, watcher := _Watcher())
    watcher.find_spec("torch.")  # a .pth file may have imported it already


def after_loading(module: Any, action: Callable[[], object]) -> None:
    """Calls `action` now or, if the module is still being imported, as soon as that has succeeded.

    Python has no hook for the end of an import that is under way, but it then clears a flag on the spec.
    """
    spec: Any = getattr(module, "__spec__", None)
    if not getattr(spec, "_initializing", False):
        action()
        return
    kind: Any = type(spec)

    def watch(_: object, name: str, value: object) -> None:
        kind.__setattr__(spec, name, value)
        if name == "_initializing":
            spec.__class__ = kind
            if spec.name in sys.modules:
                action()

    spec.__class__ = type(kind.__name__, (kind,), {"__setattr__": watch})


class _Watcher:
    """A finder that finds nothing. It learns that torch is loading when torch asks for its own parts."""

    _seen: object = None

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name.startswith("torch.") and (torch := sys.modules.get("torch")) not in (None, self._seen):
            self._seen = torch
            after_loading(torch, _patch)


def _patch() -> None:
    # The script's path lacks a checkout that `run` was started in. Another Python needs a roiops of its own.
    ours = sys.prefix == os.environ.get(PREFIX)
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    sys.path += [root] * ours
    try:
        roiops = __import__("roiops")
    except Exception:  # the other Python's may not be built, or its torch may be too old
        if ours:
            raise
        return
    finally:
        if ours:
            del sys.path[-1]
    # It is still loading if it is what imported torch. Another Python's may be from before `patch`.
    after_loading(roiops, lambda: hasattr(roiops, "patch") and roiops.patch())
