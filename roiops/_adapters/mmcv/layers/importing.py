"""Acts on modules as they are imported. To import them ourselves would take seconds, and might fail."""

import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[ModuleType], None]


def when_imported(names: Collection[str], action: Action, changes: ExitStack) -> None:
    """Calls `action` with each of these modules: now if it is loaded, and else once it is."""
    finder = _Finder(names, action)
    sys.meta_path.insert(0, finder)
    changes.callback(finder.retire)
    for name in names:
        if module := sys.modules.get(name):
            action(module)


class _Finder(MetaPathFinder):
    def __init__(self, names: Collection[str], action: Action) -> None:
        self.names, self.action = names, action

    def retire(self) -> None:
        self.names = ()
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname not in self.names:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(fullname, path, target)):
                spec.loader = _Loader(spec.loader, self)
                return spec
        return None


class _Loader(Loader):
    def __init__(self, real: Any, finder: _Finder) -> None:
        self._real, self._finder = real, finder

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._real
        self._real.exec_module(module)
        if module.__name__ in self._finder.names:
            self._finder.action(module)
