"""Fast and Faster R-CNN on roiops.

Each name here is imported when it is first used, so that `rcnn --help` does not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from detector.migrations.pickles import register_moved_names

if TYPE_CHECKING:
    from detector.model.config import ModelConfig
    from detector.model.file import load_model, save_model
    from detector.model.rcnn import FasterRCNN, FastRCNN, PaddedDetector
    from detector.predict.inference import detect

__all__ = ["FastRCNN", "FasterRCNN", "ModelConfig", "PaddedDetector", "detect", "load_model", "save_model"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        for module in ("model.config", "model.rcnn", "model.file", "predict.inference"):
            if found := getattr(import_module(f"{__name__}.{module}"), name, None):
                return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


register_moved_names()
