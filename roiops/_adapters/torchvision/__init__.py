"""Sends torchvision's NMS and RoI pooling to our ops, in two layers.

Its Python `functions` get new code in place, so every reference to them follows. Whatever they pass on, and
every scripted, traced or exported graph, reaches its dispatcher `kernels`, which are overridden too. Both
layers hand what we do not serve to the original. `detection` has new code for parts of its detectors.
"""

import re
from contextlib import ExitStack

from roiops._adapters.patch import Patch
from roiops._adapters.torchvision import functions, kernels

_OLDEST = (0, 26)


class TorchvisionPatch(Patch):
    """What `patch_torchvision` returns."""

    def _switch_on(self, changes: ExitStack) -> None:
        import torchvision

        too_old = tuple(map(int, re.findall(r"\d+", torchvision.__version__)[:2])) < _OLDEST
        if mismatch := "it is too old" if too_old else functions.mismatch() or kernels.mismatch():
            raise RuntimeError(
                f"roiops cannot patch torchvision {torchvision.__version__}: {mismatch}. It is tested with "
                "0.26 and 0.29. Nothing was changed, and roiops' own functions still work"
            )
        kernels.switch_on(changes)
        functions.switch_on(changes)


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
