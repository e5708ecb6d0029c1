"""The convolutional trunk: a timm network, cut after its stride-16 stage."""

from typing import Any

import timm
import torch
from torch import Tensor, nn

from detector.config import STRIDE
from detector.errors import DetectorError


class Trunk(nn.Module):
    """Maps normalised images `[B, 3, H, W]` to features `[B, channels, H / 16, W / 16]`."""

    def __init__(self, name: str, pretrained: bool) -> None:
        super().__init__()
        stages = range(_last_stage(name) + 1)
        try:
            body: Any = timm.create_model(name, pretrained, features_only=True, out_indices=tuple(stages))
        except Exception as error:  # the hub client's errors share no base class
            raise DetectorError(f"cannot get the weights of the trunk {name}: {error}") from error
        self.body: nn.Module = body
        self.strides: list[int] = body.feature_info.reduction()
        self.channels: int = body.feature_info.channels()[-1]
        self.mean: tuple[float, ...] = tuple(body.pretrained_cfg["mean"])
        self.std: tuple[float, ...] = tuple(body.pretrained_cfg["std"])
        if not self._is_convolutional():
            raise DetectorError(
                f"the trunk {name} does not give a stride-{STRIDE} map for images of any size"
            )

    def forward(self, images: Tensor) -> Tensor:
        return self.body(images)[-1]

    def freeze(self, stride: int) -> None:
        """Fix all batch norm, and every layer up to the stage with this stride."""
        self.eval()
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        # timm's families share no layer names, so ask autograd which weights the early stages use.
        with torch.enable_grad():
            stages = self.body(weights[0].new_zeros(1, 3, 64, 64))
            early = [stage.sum() for stage, s in zip(stages, self.strides, strict=True) if s <= stride]
            gradients = torch.autograd.grad(early, weights, allow_unused=True) if early else ()
        for weight, gradient in zip(weights, gradients, strict=False):
            weight.requires_grad_(gradient is None)
        for norm in self._batch_norms():
            norm.requires_grad_(False)

    def train(self, mode: bool = True) -> "Trunk":
        """Set the mode. A batch norm whose weights are fixed keeps its statistics too."""
        super().train(mode)
        for norm in self._batch_norms():
            if norm.affine and not norm.weight.requires_grad:
                norm.eval()
        return self

    @torch.no_grad()
    def _is_convolutional(self) -> bool:
        try:
            return self.eval()(torch.zeros(1, 3, 5 * STRIDE, 6 * STRIDE)).shape == (1, self.channels, 5, 6)
        except (AssertionError, RuntimeError):  # how timm's fixed-size networks refuse an input
            return False
        finally:
            self.train()

    def _batch_norms(self) -> list[nn.BatchNorm2d]:
        return [module for module in self.modules() if isinstance(module, nn.BatchNorm2d)]


def classifier_layers(name: str) -> dict[str, Tensor]:
    """A VGG's pretrained fc6 and fc7, under the head's names for them. timm keeps them as convolutions."""
    network: Any = timm.create_model(name, pretrained=True)
    weights = {}
    for key, layer in (("fc6", network.pre_logits.fc1), ("fc7", network.pre_logits.fc2)):
        weights |= {f"{key}.weight": layer.weight.flatten(1), f"{key}.bias": layer.bias}
    return weights


def _last_stage(name: str) -> int:
    """The index of the network's stride-16 stage."""
    try:
        with torch.device("meta"):
            outline: Any = timm.create_model(name, features_only=True)
    except RuntimeError as error:
        raise DetectorError(f"timm cannot build the trunk {name}: {error}") from error
    strides = outline.feature_info.reduction()
    if strides.count(STRIDE) != 1:
        raise DetectorError(f"a trunk needs one stage at stride {STRIDE}, but {name} has strides {strides}")
    return strides.index(STRIDE)
