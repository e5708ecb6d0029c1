"""Keeps users' pickles opening, wherever the code that they name has moved."""

import copyreg
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

# Pickles from earlier releases name `roiops._NAME`. These are their places in `roiops._ops` now.
_MOVED = {
    "boxes": ["anchors", "box_iou", "box_iou_rotated", "match_boxes"],
    "nms": ["nms", "nms_rotated", "propose", "select_detections", "soft_nms"],
    "pooling": ["paste_masks", "ps_roi", "pyramid", "roi_align", "roi_align_rotated", "roi_pool"],
}
_RENAMED = {"arguments": "arguments", "boxes": "boxes.coding", "rotated_formats": "boxes.formats"}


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
    moved = {name: f"{family}.{name}" for family, names in _MOVED.items() for name in names}
    for old, new in (moved | _RENAMED).items():
        sys.modules[f"roiops._{old}"] = sys.modules[f"roiops._ops.{new}"]
    for value in public:
        if isinstance(value, type):
            copyreg.pickle(value, _reduce)  # `inspect` finds a class's file by `__module__`, so that stays
        else:
            value.__module__ = "roiops"
    # With `weights_only`, torch still fills a module only if the user has allowed its class.
    torch.serialization.add_safe_globals([new_module])
