"""Stands in for mmcv's compiled ops, and fuses the layers of MMDetection and MMRotate above them.

`ext` has the functions of `mmcv._ext`. `link` makes them that module for every process, and `patch_mmcv` for
one. Only `patch_mmcv` replaces the `layers`.
"""

from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec

from roiops._adapters.mmcv import layers, stand_in
from roiops._adapters.mmcv.link import NO_MMCV
from roiops._adapters.patch import Patch


class MmcvPatch(Patch):
    """What `patch_mmcv` returns."""

    def _switch_on(self, changes: ExitStack) -> None:
        spec = find_spec("mmcv")
        if spec is None or spec.origin is None:
            raise ModuleNotFoundError(NO_MMCV, name="mmcv")
        stand_in.switch_on(import_module("mmcv"), changes)
        layers.switch_on(changes)


def patch_mmcv() -> MmcvPatch:
    """Run mmcv's ops on ours, and fuse MMDetection's RoI extractors, `batched_nms` and `MaxIoUAssigner`.

    mmcv needs no compiled ops. It takes effect at once, in the whole process, for earlier and later imports
    and for existing models. It lasts until the end of a `with` block on the result, or until its `undo()`.
    See docs/mmdetection.md.

    Raises:
        ModuleNotFoundError: if mmcv is not installed.
    """
    return MmcvPatch()
