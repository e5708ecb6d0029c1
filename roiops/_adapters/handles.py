"""How long a patch lasts."""

import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from importlib import import_module

from roiops._adapters import counting
from roiops._adapters.imports import when_imported
from roiops._adapters.replacement import Replacement
from roiops._startup.roiops_report import Report

_LOCK = threading.RLock()


class Adapter:
    """One table of replacements. It is on while a call owns it or any `with` block on it is open."""

    def __init__(self, library: str, table: str) -> None:
        self.library, self._table = library, f"{__package__}.{table}"
        self.owner: object = None
        self.blocks: list[tuple[Patch, int]] = []  # each with its thread
        self.rows: Sequence[Replacement] = ()  # the table, once the library has been imported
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
        self.rows = self.table()
        for row in self.rows:
            when_imported(row.module, partial(row.apply, changes=changes), changes, row.stands_in)


class Patch:
    """What `patch`, `patch_torchvision` and `patch_mmcv` return."""

    def __init__(self, adapters: Sequence[Adapter]) -> None:
        self._adapters = adapters
        self._first = counting.counts()
        self._last: Counter[tuple[str, str]] | None = None
        with _LOCK:
            self._switch_on()
            for adapter in adapters:
                in_a_block = any(thread == threading.get_ident() for _, thread in adapter.blocks)
                if adapter.owner is None and not in_a_block:  # or else it is that block's to end
                    adapter.owner = self

    def __enter__(self) -> "Patch":
        with _LOCK:
            self._switch_on()
            if self._last is not None:  # leave out what other patches have served since
                self._first, self._last = self._first + (counting.counts() - self._last), None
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
            self._stop_counting()

    def undo(self) -> None:
        """Restore the libraries, apart from those that an earlier call or another open block has patched."""
        with _LOCK:
            for adapter in reversed(self._adapters):
                adapter.blocks = [block for block in adapter.blocks if block[0] is not self]
                adapter.release(self)
            self._stop_counting()

    def report(self) -> Report:
        """For each function, how many calls we served while this patch lasted, and why not the others.

        It covers all threads of this process. Print it, or look a function up by its full name.
        """
        rows = [row for adapter in self._adapters for row in adapter.rows]
        names, counts = {row.name for row in rows}, (counting.counts() if self._last is None else self._last)
        ours = {key: count for key, count in (counts - self._first).items() if key[0] in names}
        return Report.of(ours | {(row.name, row.obstacle): 1 for row in rows if row.obstacle})

    def _stop_counting(self) -> None:
        is_open = any(patch is self for adapter in self._adapters for patch, _ in adapter.blocks)
        if self._last is None and not is_open:
            self._last = counting.counts()

    def _switch_on(self) -> None:
        try:
            for adapter in self._adapters:
                adapter.switch_on()
        except BaseException:
            self.undo()
            raise
