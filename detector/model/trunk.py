"""The backbone: a timm network, cut after the last stage that is used."""

import inspect
from collections.abc import Callable
from typing import Any

import timm
import torch
import torch.nn.functional as F
from timm.models.efficientnet import EfficientNetFeatures
from timm.models.mobilenetv3 import MobileNetV3Features
from torch import Tensor, nn

from detector.errors import DetectorError

ANY_SIZE = {"dynamic_img_size": True, "strict_img_size": False}  # how timm's transformers are told
# The multiple that an input's sides must be, and a margin for networks whose convolutions do not pad.
PADDINGS = ((16, 0), (32, 0), (16, 16))


class Trunk(nn.Module):
    """Maps normalised images `[B, 3, H, W]` to features `[B, channels, H / stride, W / stride]`.

    Args:
        strides: of the stages to use. The network needs one at 16, and may lack the others. Several are
            each brought to `width` channels and summed from the top down, as in a feature pyramid
            (arXiv 1612.03144) of which only the finest level is kept.
        project: bring a single stage to `width` channels too.
    """

    stride = 16  # pixels to a cell of its map
    coarsest = 16  # the stride of its last stage, which an image's sides must be multiples of
    stages: tuple[int, ...] = (-1,)  # the outputs of `body` that make the map, from the coarsest
    mean: Tensor  # [3, 1, 1], of the images that its weights expect
    std: Tensor

    def __init__(
        self,
        name: str,
        pretrained: bool,
        strides: tuple[int, ...] = (16,),
        width: int = 128,
        project: bool = False,
    ) -> None:
        super().__init__()
        options = _feature_options(name, strides)
        try:
            body: Any = timm.create_model(name, pretrained, features_only=True, **options)
        except Exception as error:  # the hub client's errors share no base class
            raise DetectorError(f"cannot get the weights of {name}: {error}") from error
        if isinstance(
            body, (EfficientNetFeatures, MobileNetV3Features)
        ):  # these would run their later blocks too
            body.blocks = body.blocks[: body.feature_info.get_dicts()[-1]["stage"]]
        self.body: nn.Module = body
        self.strides: list[int] = body.feature_info.reduction()
        last = {stride: stage for stage, stride in enumerate(self.strides) if stride in strides}
        self.stride, self.coarsest, self.stages = min(last), max(last), tuple(reversed(last.values()))
        widths = [body.feature_info.channels()[stage] for stage in self.stages]
        self.channels: int = widths[0]
        if project or len(widths) > 1:
            self.channels = width
            self.laterals = nn.ModuleList(nn.Conv2d(channels, width, 1) for channels in widths)
        for statistic in ("mean", "std"):
            values = torch.tensor(body.pretrained_cfg[statistic], dtype=torch.float32)
            self.register_buffer(statistic, values[:, None, None], persistent=False)
        self.channel_last = getattr(body, "output_fmt", None) == "NHWC"
        for multiple, margin in PADDINGS:
            self.padding = max(multiple, self.coarsest), margin
            if self._gives_every_cell():
                return
        raise DetectorError(f"the trunk {name} does not give a stride-16 map for images of any size")

    def forward(self, images: Tensor) -> Tensor:
        maps = self.maps(images)
        if hasattr(self, "laterals"):
            maps = [lateral(stage) for lateral, stage in zip(self.laterals, maps, strict=True)]
        return self.merge(images, maps, torch.add)

    def maps(self, images: Tensor) -> list[Tensor]:
        """The stages' own maps, from the coarsest."""
        height, width = images.shape[2:]
        multiple, margin = self.padding
        if self.padding != (self.coarsest, 0):
            images = F.pad(images, (margin, margin + -width % multiple, margin, margin + -height % multiple))
        outputs = self.body(images)
        return [outputs[i].permute(0, 3, 1, 2) if self.channel_last else outputs[i] for i in self.stages]

    def merge(self, images: Tensor, maps: list[Tensor], join: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Join each of `maps` with those above it, enlarged, and cut the result to the images' cells."""
        features = maps[0]
        for finer in maps[1:]:
            features = join(F.interpolate(features, finer.shape[2:], mode="bilinear"), finer)
        if self.padding == (self.coarsest, 0):
            return features
        return features[:, :, : images.shape[2] // self.stride, : images.shape[3] // self.stride]

    def freeze(self, stride: int) -> None:
        """Fix all batch norm, every layer up to the stage with this stride, and those beyond stride 16.

        The last hold most of the weights and of what ImageNet taught.
        """
        training = self.training
        weights = list(self.eval().body.requires_grad_().parameters())

        def used_up_to(limit: int) -> list[bool]:
            """timm's families share no layer names, so ask autograd which weights the early stages use."""
            early = [total for total, s in zip(totals, self.strides, strict=True) if s <= limit]
            found = torch.autograd.grad(early, weights, retain_graph=True, allow_unused=True) if early else ()
            return [gradient is not None for gradient in found] or [False] * len(weights)

        with torch.enable_grad():
            totals = [stage.sum() for stage in self.body(weights[0].new_zeros(1, 3, 96, 96))]
        needed = used_up_to(16) if self.coarsest > 16 else [True] * len(weights)
        for weight, early, middle in zip(weights, used_up_to(stride), needed, strict=True):
            weight.requires_grad_(middle and not early)
        for norm in self._batch_norms():
            norm.requires_grad_(False)
        self.train(training)

    def train(self, mode: bool = True) -> "Trunk":
        """Set the mode. A batch norm whose weights are fixed keeps its statistics too."""
        super().train(mode)
        for norm in self._batch_norms():
            if norm.affine and not norm.weight.requires_grad:
                norm.eval()
        return self

    @torch.no_grad()
    def _gives_every_cell(self) -> bool:
        try:
            height, width = 5 * self.coarsest, 6 * self.coarsest
            features = self.eval()(torch.zeros(1, 3, height, width))
            return features.shape == (1, self.channels, height // self.stride, width // self.stride)
        except (AssertionError, RuntimeError, ValueError):  # how timm's fixed-size networks refuse an input
            return False
        finally:
            self.train()

    def _batch_norms(self) -> list[nn.BatchNorm2d]:
        return [module for module in self.modules() if isinstance(module, nn.BatchNorm2d)]


def classifier_layers(name: str) -> dict[str, Tensor]:
    """A VGG's pretrained fc6 and fc7, under the head's names for them. timm keeps them as convolutions."""
    network: Any = timm.create_model(name, pretrained=True)
    weights: dict[str, Tensor] = {}
    for key, layer in (("fc6", network.pre_logits.fc1), ("fc7", network.pre_logits.fc2)):
        weights |= {f"{key}.weight": layer.weight.flatten(1), f"{key}.bias": layer.bias}
    return weights


def _feature_options(name: str, wanted: tuple[int, ...]) -> dict[str, Any]:
    """What makes timm give every stage up to the last that has a wanted stride, for images of any size."""
    # timm resamples the weights of 14-pixel patches, such as DINOv2's, to give stride 16.
    patches: dict[str, Any] = {"patch_size": 16} if "_patch14_" in name else {}
    try:
        with torch.device("meta"):
            accepted = inspect.signature(type(timm.create_model(name))).parameters
            outline: Any = timm.create_model(name, features_only=True, **patches)
    except RuntimeError as error:
        raise DetectorError(f"timm cannot build the trunk {name}: {error}") from error
    strides = [stage["reduction"] for stage in outline.feature_info.info]
    if 16 not in strides:
        raise DetectorError(f"a trunk needs a stage at stride 16, but {name} has strides {strides}")
    stages = tuple(range(1 + max(i for i, stride in enumerate(strides) if stride in wanted)))
    return (
        {"out_indices": stages} | patches | {key: value for key, value in ANY_SIZE.items() if key in accepted}
    )
