"""Puts our ops under other libraries.

Each adapter is a module whose `TABLE` lists its replacements. `replacement` has the kinds of row, `known`
checks that the user's code is the code that a row reproduces, `imports` waits for the library, `handles`
decides how long a patch lasts, and `counting` and `reasons` supply its report.
"""

from importlib import import_module

from roiops._adapters.handles import Adapter, Patch
from roiops._adapters.mmcv.link import NO_MMCV, is_installed

# Each is the package to wait for, and the module in this folder that has the table.
TORCHVISION_OPS = Adapter("torchvision", "torchvision.ops")
TORCHVISION_DETECTORS = Adapter("torchvision", "torchvision.detection")
MMCV_OPS = Adapter("mmcv", "mmcv.ops")
MMCV = [Adapter("mmcv", "mmcv.ext"), MMCV_OPS, Adapter("mmcv", "mmcv.layers")]
DETRS = Adapter("torch", "detr.table")  # it serves many packages, and a top-level module that may be missing
EVERY = [TORCHVISION_OPS, TORCHVISION_DETECTORS, *MMCV, DETRS]


def patch() -> Patch:
    """Run every library that roiops has an adapter for on our ops. It imports none of them.

    It takes effect at once, in the whole process, for earlier and later imports and for existing models. It
    lasts until the end of a `with` block on the result, or until its `undo()`. Where a library's code is not
    the code that roiops knows, that code runs. See docs/switching.md and docs/detr.md.
    """
    return Patch(EVERY)


def patch_torchvision(*, detectors: bool = True) -> Patch:
    """`patch` for torchvision alone: its NMS, RoI pooling, rotated IoU and deformable convolution.

    Args:
        detectors: also do the work around the network of its detectors for a whole batch at once: the
            transform, anchors, matching, sampling, box coding, proposals, post-processing and mask pasting.
    """
    import_module("torchvision")
    return Patch([TORCHVISION_OPS, TORCHVISION_DETECTORS] if detectors else [TORCHVISION_OPS])


def patch_mmcv() -> Patch:
    """`patch` for mmcv, MMDetection and MMRotate alone. mmcv needs no compiled ops. See docs/mmdetection.md.

    Raises:
        ModuleNotFoundError: if mmcv is not installed.
    """
    if not is_installed():
        raise ModuleNotFoundError(NO_MMCV, name="mmcv")
    return Patch(MMCV)
