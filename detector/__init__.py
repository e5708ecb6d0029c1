"""Fast and Faster R-CNN on roiops.

Each name here is imported when it is first used, so that `rcnn --help` does not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from detector.config import ModelConfig
    from detector.inference import detect
    from detector.model import FasterRCNN, FastRCNN, PaddedDetector
    from detector.model_file import load_model, save_model

__all__ = ["FastRCNN", "FasterRCNN", "ModelConfig", "PaddedDetector", "detect", "load_model", "save_model"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        for module in ("config", "model", "model_file", "inference"):
            if found := getattr(import_module(f"{__name__}.{module}"), name, None):
                return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
