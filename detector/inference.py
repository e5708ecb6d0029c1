"""Running a model on one image."""

from pathlib import Path

import torch
from PIL import Image

from detector.images import read_image, to_rgb, to_tensor
from detector.model import Detections, FasterRCNN


@torch.no_grad()
def detect(model: FasterRCNN, image: str | Path | Image.Image) -> Detections:
    """The `boxes`, `labels` and `scores` that a model in eval mode finds, on the CPU and best first."""
    pixels = to_tensor(to_rgb(image) if isinstance(image, Image.Image) else read_image(image))
    (found,) = model([pixels.to(next(model.parameters()).device)])
    return {key: value.cpu() for key, value in found.items()}
