"""The first stage: the region proposal network."""

from collections.abc import Sequence

from torch import Tensor, nn

from detector.model.config import ModelConfig
from detector.model.losses import rpn_loss
from detector.model.targets import Target, anchor_examples, concatenated
from roiops import AnchorGenerator, encode_boxes


class RegionProposalNetwork(nn.Module):
    """A 3x3 convolution, then an objectness logit and four deltas for every anchor."""

    spacing = 16  # pixels between anchors, however fine the map is

    def __init__(self, channels: int, stride: int, config: ModelConfig) -> None:
        super().__init__()
        self.anchors = AnchorGenerator(
            config.anchor_sizes,
            config.aspect_ratios,
            strides=self.spacing,
            convention=config.anchor_convention,
        )
        per_cell, width = self.anchors.num_anchors[0], config.rpn_width
        self.conv = nn.Conv2d(channels, width, 3, self.spacing // stride, padding=1)
        self.objectness = nn.Conv2d(width, per_cell, 1)
        self.deltas = nn.Conv2d(width, 4 * per_cell, 1)
        for layer in (self.conv, self.objectness, self.deltas):
            nn.init.normal_(layer.weight, std=0.01)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Anchors `[N, 4]`, logits `[B, N]` and deltas `[B, N, 4]`, by row, column, then base anchor."""
        hidden = self.conv(features[:, : self.conv.in_channels]).relu()
        logits = self.objectness(hidden).permute(0, 2, 3, 1).flatten(1)
        deltas = self.deltas(hidden).permute(0, 2, 3, 1).reshape(len(features), -1, 4)
        return self.anchors(hidden), logits.float(), deltas.float()

    @staticmethod
    def losses(
        anchors: Tensor,
        logits: Tensor,
        deltas: Tensor,
        sizes: Tensor,
        targets: Sequence[Target],
        config: ModelConfig,
    ) -> dict[str, Tensor]:
        """The two losses of `forward`'s output on a sample of each image's anchors."""
        pairs = zip(targets, sizes.tolist(), strict=True)
        image, index, labels, truth = concatenated(
            [anchor_examples(anchors, *pair, config) for pair in pairs]
        )
        wanted = encode_boxes(truth, anchors[index[labels > 0]])
        return rpn_loss(logits[image, index], deltas[image, index], labels, wanted)
