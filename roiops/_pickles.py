"""Keeps users' pickles opening, wherever the code that they name has moved."""

import copyreg
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

# The modules that pickles from earlier releases name, each with its place in `roiops._ops` now.
_MOVED = {
    "_anchors": "boxes.anchors",
    "_arguments": "arguments",
    "_box_iou": "boxes.box_iou",
    "_box_iou_rotated": "boxes.box_iou_rotated",
    "_boxes": "boxes.coding",
    "_match_boxes": "boxes.match_boxes",
    "_nms": "nms.nms",
    "_nms_rotated": "nms.nms_rotated",
    "_paste_masks": "pooling.paste_masks",
    "_propose": "nms.propose",
    "_ps_roi": "pooling.ps_roi",
    "_pyramid": "pooling.pyramid",
    "_roi_align": "pooling.roi_align",
    "_roi_align_rotated": "pooling.roi_align_rotated",
    "_roi_pool": "pooling.roi_pool",
    "_rotated_formats": "boxes.rotated_formats",
    "_select_detections": "nms.select_detections",
    "_soft_nms": "nms.soft_nms",
}


def new_module(name: str) -> nn.Module:
    """An empty `roiops.RoIAlign` or the like, for pickle to fill. Pickles name this function."""
    kind = getattr(sys.modules["roiops"], name.removeprefix("roiops."), None)
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise ValueError(f"this version of roiops has no module called {name}")
    return kind.__new__(kind)


def _reduce(module: nn.Module) -> tuple[Any, ...]:
    return new_module, (f"roiops.{type(module).__name__}",), module.__getstate__()


def install(public: Iterable[Any]) -> None:
    """Answers to the old module names, and makes new pickles use the public names of `public`."""
    for old, new in _MOVED.items():
        sys.modules[f"roiops.{old}"] = sys.modules[f"roiops._ops.{new}"]
    for value in public:
        if isinstance(value, type):
            copyreg.pickle(value, _reduce)  # `inspect` finds a class's file by `__module__`, so that stays
        else:
            value.__module__ = "roiops"
    # With `weights_only`, torch still fills a module only if the user has allowed its class.
    torch.serialization.add_safe_globals([new_module])
