"""Sends torchvision's NMS and RoI pooling to our ops, in two layers.

Its Python `functions` get new code in place, so every reference to them follows. Whatever they pass on, and
every scripted, traced or exported graph, reaches its dispatcher `kernels`, which are overridden too. Both
layers hand what we do not serve to the original. `detection` has new code for parts of its detectors.
"""

import re
import threading
from contextlib import ExitStack

from roiops._adapters.torchvision import functions, kernels

_OLDEST = (0, 26)
_LOCK = threading.RLock()


class TorchvisionPatch:
    """What `patch_torchvision` returns. The patch is on while a call owns it or any block is open."""

    _owner: "TorchvisionPatch | None" = None
    _blocks: "tuple[tuple[TorchvisionPatch, int], ...]" = ()  # each with its thread
    _changes: ExitStack | None = None

    def __init__(self) -> None:
        with _LOCK:
            self._apply()
            # Inside a block the patch is that block's to end.
            if self._owner is None and all(thread != threading.get_ident() for _, thread in self._blocks):
                TorchvisionPatch._owner = self

    def __enter__(self) -> "TorchvisionPatch":
        with _LOCK:
            self._apply()
            TorchvisionPatch._blocks += ((self, threading.get_ident()),)
            self._disown()
        return self

    def __exit__(self, *_: object) -> None:
        with _LOCK:
            blocks, this = list(self._blocks), (self, threading.get_ident())
            if mine := [block for block in blocks if block[0] is self]:
                blocks.remove(this if this in mine else mine[0])
            TorchvisionPatch._blocks = tuple(blocks)
            self._disown()

    def undo(self) -> None:
        """Restore torchvision, unless an earlier call or another open block holds the patch."""
        with _LOCK:
            TorchvisionPatch._blocks = tuple(block for block in self._blocks if block[0] is not self)
            self._disown()

    def _disown(self) -> None:
        if self._owner is self:
            TorchvisionPatch._owner = None
        if self._owner is None and not self._blocks and self._changes is not None:
            self._changes.close()
            TorchvisionPatch._changes = None

    def _apply(self) -> None:
        """Patches all or nothing."""
        if self._changes is not None:
            return
        import torchvision

        too_old = tuple(map(int, re.findall(r"\d+", torchvision.__version__)[:2])) < _OLDEST
        if mismatch := "it is too old" if too_old else functions.mismatch() or kernels.mismatch():
            raise RuntimeError(
                f"roiops cannot patch torchvision {torchvision.__version__}: {mismatch}. It is tested with "
                "0.26 and 0.29. Nothing was changed, and roiops' own functions still work"
            )
        with ExitStack() as changes:
            kernels.switch_on(changes)
            functions.switch_on(changes)
            TorchvisionPatch._changes = changes.pop_all()


def patch_torchvision() -> TorchvisionPatch:
    """Run torchvision's NMS, RoI pooling of every kind and rotated IoU on our ops.

    In its detectors, the work around the network is also done for a whole batch at once: the transform,
    anchors, matching, sampling, box coding, proposals, post-processing and mask pasting.

    It takes effect at once, in the whole process, also for earlier imports and existing models. It lasts
    until the end of a `with` block on the result, or until its `undo()`. See docs/switching.md.

    Raises:
        RuntimeError: if this torchvision cannot be patched. Nothing has changed then.
    """
    return TorchvisionPatch()
