"""What `detect` does to an image before the network, in a form that becomes ONNX nodes."""

from typing import Any

import torch
from torch import Tensor, nn

from detector.data.images.intensity import grey_values, own_levels
from detector.model.config import ModelConfig


class Preprocessing(nn.Module):
    """Intensity and scale. Its nodes exist only in an export, so it cannot be run in torch.

    Args:
        factor: from the image's pixels to the model's. None takes it from `min_size` and `max_size`.
    """

    lengths: Tensor

    def __init__(self, config: ModelConfig, factor: float | None) -> None:
        super().__init__()
        self.inputs, self.factor = config.inputs, factor
        self.dtype = torch.float32 if config.inputs.only_deep else torch.uint8
        # The exporter would round a Python number to float32, and with it some sizes the other way.
        lengths = [factor] if factor else [config.min_size, config.max_size]
        self.register_buffer("lengths", torch.tensor(lengths, dtype=torch.float64))

    def forward(self, image: Tensor, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`[H, W, 1 or 3]` as a batch `[1, 3, h, w]` from 0 to 1, with `(H, W)` and `(h, w)`.

        The exporter names the batch's sides after those of `like`, which no node reads.
        """
        node = torch.onnx.ops.symbolic
        old = node("Shape", [image], {"end": 2}, dtype=torch.int64, shape=[2])
        factor = self.lengths if self.factor else (self.lengths / torch.stack([old.min(), old.max()])).min()
        new = (old.double() * factor).round().long().clamp(min=1)
        values = image.float()
        if self.inputs.only_deep:
            levels = self.inputs.levels or own_levels(values, self.inputs.greys, torch)
            values = grey_values(values, levels).float().nan_to_num().round()
        values = values.permute(2, 0, 1)[None]
        # Unless what lies outside is excluded, onnxruntime weighs the edge more than torch and Pillow do.
        options: dict[str, Any] = {"mode": "linear", "antialias": 1, "exclude_outside": 1, "axes": [2, 3]}
        shape = (*values.shape[:2], *like.shape[2:])
        values = node("Resize", [values, None, None, new], options, dtype=values.dtype, shape=shape) / 255
        rgb = node("Expand", [values, torch.tensor([1, 3, 1, 1])], dtype=values.dtype, shape=like.shape)
        return rgb, old, new
