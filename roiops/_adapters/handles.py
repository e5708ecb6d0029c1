"""How long a patch lasts."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from importlib import import_module

from roiops._adapters.imports import when_imported
from roiops._adapters.replacement import Replacement

_LOCK = threading.RLock()


class Adapter:
    """One table of replacements. It is on while a call owns it or any `with` block on it is open."""

    def __init__(self, library: str, table: str) -> None:
        self.library, self._table = library, f"{__package__}.{table}"
        self.owner: object = None
        self.blocks: list[tuple[Patch, int]] = []  # each with its thread
        self._changes: ExitStack | None = None

    def table(self) -> Sequence[Replacement]:
        """Reading it may import the library."""
        return import_module(self._table).TABLE

    def switch_on(self) -> None:
        if self._changes is None:
            self._changes = changes = ExitStack()
            when_imported(self.library, lambda _: self._wait_for_rows(changes), changes)

    def keep_on(self) -> None:
        """Nothing undoes this."""
        if self.owner is not self:
            self.owner = self
            self.switch_on()

    def release(self, patch: "Patch") -> None:
        if self.owner is patch:
            self.owner = None
        if self.owner is None and not self.blocks and self._changes is not None:
            self._changes.close()
            self._changes = None

    def _wait_for_rows(self, changes: ExitStack) -> None:
        for row in self.table():
            when_imported(row.module, partial(row.apply, changes=changes), changes, row.stands_in)


class Patch:
    """What `patch`, `patch_torchvision` and `patch_mmcv` return."""

    def __init__(self, adapters: Sequence[Adapter]) -> None:
        self._adapters = adapters
        with _LOCK:
            self._switch_on()
            for adapter in adapters:
                in_a_block = any(thread == threading.get_ident() for _, thread in adapter.blocks)
                if adapter.owner is None and not in_a_block:  # or else it is that block's to end
                    adapter.owner = self

    def __enter__(self) -> "Patch":
        with _LOCK:
            self._switch_on()
            for adapter in self._adapters:
                adapter.blocks.append((self, threading.get_ident()))
                adapter.release(self)
        return self

    def __exit__(self, *_: object) -> None:
        with _LOCK:
            this = (self, threading.get_ident())
            for adapter in reversed(self._adapters):
                if mine := [block for block in adapter.blocks if block[0] is self]:
                    adapter.blocks.remove(this if this in mine else mine[0])
                adapter.release(self)

    def undo(self) -> None:
        """Restore the libraries, apart from those that an earlier call or another open block has patched."""
        with _LOCK:
            for adapter in reversed(self._adapters):
                adapter.blocks = [block for block in adapter.blocks if block[0] is not self]
                adapter.release(self)

    def _switch_on(self) -> None:
        try:
            for adapter in self._adapters:
                adapter.switch_on()
        except BaseException:
            self.undo()
            raise
