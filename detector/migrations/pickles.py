"""The names under which pickled modules of release 0.1.0 look for their classes."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any


class _Moved(ModuleType):
    """Stands for a module that is now under `model/`, and imports it only when a pickle asks."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(import_module(self.__name__.replace(".", ".model.")), name)


def register_moved_names() -> None:
    """Make the old names importable. The detectors were in `detector.model`, which is now a package."""
    for old in ("config", "trunk", "rpn", "head"):
        sys.modules[f"detector.{old}"] = _Moved(f"detector.{old}")
    vars(import_module("detector.model"))["__getattr__"] = _moved_detector


def _moved_detector(name: str) -> Any:
    if name in ("FastRCNN", "FasterRCNN", "PaddedDetector"):
        return getattr(import_module("detector.model.rcnn"), name)
    raise AttributeError(f"module 'detector.model' has no attribute {name!r}")
