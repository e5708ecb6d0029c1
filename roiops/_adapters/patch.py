"""How long a patch of another library lasts."""

import threading
from contextlib import ExitStack

_LOCK = threading.RLock()


class Patch:
    """It is on while a call owns it or any block is open. Each subclass is one patch, and holds its state."""

    _owner: "Patch | None" = None
    _blocks: "tuple[tuple[Patch, int], ...]" = ()  # each with its thread
    _changes: ExitStack | None = None

    def __init__(self) -> None:
        with _LOCK:
            self._apply()
            # Inside a block the patch is that block's to end.
            if self._owner is None and all(thread != threading.get_ident() for _, thread in self._blocks):
                type(self)._owner = self

    def __enter__(self) -> "Patch":
        with _LOCK:
            self._apply()
            type(self)._blocks += ((self, threading.get_ident()),)
            self._disown()
        return self

    def __exit__(self, *_: object) -> None:
        with _LOCK:
            blocks, this = list(self._blocks), (self, threading.get_ident())
            if mine := [block for block in blocks if block[0] is self]:
                blocks.remove(this if this in mine else mine[0])
            type(self)._blocks = tuple(blocks)
            self._disown()

    def undo(self) -> None:
        """Restore the library, unless an earlier call or another open block holds the patch."""
        with _LOCK:
            type(self)._blocks = tuple(block for block in self._blocks if block[0] is not self)
            self._disown()

    def _disown(self) -> None:
        if self._owner is self:
            type(self)._owner = None
        if self._owner is None and not self._blocks and self._changes is not None:
            self._changes.close()
            type(self)._changes = None

    def _apply(self) -> None:
        """Patches all or nothing."""
        if self._changes is None:
            with ExitStack() as changes:
                self._switch_on(changes)
                type(self)._changes = changes.pop_all()

    def _switch_on(self, changes: ExitStack) -> None:
        """Makes the changes, and leaves in `changes` what takes each back."""
        raise NotImplementedError
