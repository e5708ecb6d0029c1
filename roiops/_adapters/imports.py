"""Acts on modules as they are imported. To import them ourselves would take seconds, and might fail."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from roiops._startup.roiops_hook import after_loading

STAND_IN = "roiops stands in"  # the origin of an empty module that takes the place of a missing one
Action = Callable[[ModuleType], None]
_waiting: list[tuple[str, Action, bool]] = []


def when_imported(name: str, action: Action, changes: ExitStack, stand_in: bool = False) -> None:
    """Until `changes` is closed, calls `action` with this module: now if it is loaded, and whenever it is.

    A module that is half imported, as torchvision is while it imports torch, is left to finish first.

    Args:
        stand_in: if the module is missing or fails to load, make an empty one.
    """
    if not _waiting:
        sys.meta_path.insert(0, _Finder)
    _waiting.append(entry := (name, action, stand_in))
    changes.callback(_stop_waiting, entry)
    if (module := sys.modules.get(name)) is not None:
        after_loading(module, lambda: action(sys.modules[name]) if entry in _waiting else None)


def _stop_waiting(entry: tuple[str, Action, bool]) -> None:
    _waiting.remove(entry)
    if not _waiting and _Finder in sys.meta_path:
        sys.meta_path.remove(_Finder)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> Any:
        if not (stand_ins := [stand_in for wanted, _, stand_in in _waiting if wanted == name]):
            return None
        later = sys.meta_path[sys.meta_path.index(_Finder) + 1 :]
        found = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec: Any = next(filter(None, found), None)
        if spec is None and any(stand_ins):
            spec = ModuleSpec(name, None, origin=STAND_IN)
        elif spec is None or spec.loader is None:
            return spec
        spec.loader = _Loader(spec.loader, any(stand_ins))
        return spec


class _Loader:
    def __init__(self, real: Any, stand_in: bool) -> None:
        self._real, self._stand_in = real, stand_in

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_real"), name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        try:
            return self._real and self._real.create_module(spec)
        except ImportError:  # compiled for another torch
            if not self._stand_in:
                raise
            self._real, spec.origin, spec.has_location = None, STAND_IN, False
            return None

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        if self._real:
            module.__loader__ = module.__spec__.loader = self._real
            self._real.exec_module(module)
        for action in [action for wanted, action, _ in _waiting if wanted == name]:
            action(module)
