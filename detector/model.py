"""Faster R-CNN (arXiv 1506.01497): trunk, proposals, RoI pooling, head."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from detector.checks import check_images, check_targets
from detector.config import STRIDE, ModelConfig
from detector.head import Head, pooled_regions
from detector.rpn import RegionProposalNetwork
from detector.selection import select_detections, select_proposals
from detector.targets import Target, anchor_examples, roi_examples
from detector.transforms import batch_images, resize_boxes, resize_image, size_of
from detector.trunk import Trunk
from roiops import RoIPool

Size = tuple[int, int]
Losses = dict[str, Tensor]
Detections = dict[str, Tensor]


class FasterRCNN(nn.Module):
    """The detector, called as torchvision's are.

    Args:
        config: the classes and the architecture.
        pretrained: start from the trunk's ImageNet weights, with its batch norm and early layers fixed.
    """

    def __init__(self, config: ModelConfig, pretrained: bool = False) -> None:
        super().__init__()
        self.config = config
        self.trunk = Trunk(config.trunk, pretrained)
        channels = self.trunk.channels
        self.rpn = RegionProposalNetwork(
            channels, config.rpn_width, config.anchor_sizes, config.aspect_ratios
        )
        self.pool = RoIPool(config.pool_size, 1 / STRIDE)
        self.head = Head(channels * config.pool_size**2, config.head_width, len(config.classes))
        if pretrained:
            self.trunk.freeze(stride=4)
        self.to(memory_format=torch.channels_last).train()

    def forward(
        self, images: Sequence[Tensor], targets: Sequence[Target] | None = None, *, resize: bool = True
    ) -> Any:
        """Return the four losses in training mode, else a dict of `boxes`, `labels` and `scores` per image.

        Args:
            images: RGB `[3, H, W]` from 0 to 1, of any sizes. Boxes, in and out, are in their pixels.
            targets: for training, `boxes` `[M, 4]` and `labels` `[M]` (from 1) per image. An optional
                `ignored` `[M]` marks boxes that count as neither object nor background.
            resize: false for images that are already at the model's scale, such as training crops.
        """
        check_images(images)
        given = [size_of(image) for image in images]
        if resize:
            images = [resize_image(image, self.config.min_size, self.config.max_size) for image in images]
        sizes = [size_of(image) for image in images]
        features = self.trunk(batch_images(images, self.trunk.mean, self.trunk.std))
        if self.training:
            check_targets(targets or (), len(images), len(self.config.classes))
            targets = _resized(targets or (), given, sizes)
            proposals, losses = self.propose(features, sizes, targets)
            return losses | self.head_losses(features, proposals, targets)
        proposals, _ = self.propose(features, sizes)
        return _resized(self.detect(features, proposals, sizes), sizes, given)

    def propose(
        self, features: Tensor, sizes: Sequence[Size], targets: Sequence[Target] = ()
    ) -> tuple[list[Tensor], Losses]:
        """Each image's proposals and, given targets, the RPN's losses. Proposals carry no gradient."""
        config = self.config
        anchors, logits, deltas = self.rpn(features)
        pre_nms, post_nms = config.train_proposals if self.training else config.test_proposals
        proposals = [
            select_proposals(anchors, *output, pre_nms, post_nms, config.proposal_nms)
            for output in zip(logits.detach(), deltas.detach(), sizes, strict=True)
        ]
        if not targets:
            return proposals, {}
        examples = [anchor_examples(anchors, t, *config.rpn_iou, config.rpn_samples) for t in targets]
        return proposals, self.rpn.loss(anchors, logits, deltas, examples)

    def head_losses(self, features: Tensor, proposals: Sequence[Tensor], targets: Sequence[Target]) -> Losses:
        """The head's losses on a sample of the proposals and the true boxes."""
        rois, examples = [], []
        for boxes, target in zip(proposals, targets, strict=True):
            candidates = torch.cat([boxes, target["boxes"]])
            examples.append(roi_examples(candidates, target, self.config.head_iou, self.config.head_samples))
            rois.append(candidates[examples[-1].chosen])
        return self.head.loss(*self._classify(features, rois), examples)

    def detect(self, features: Tensor, proposals: list[Tensor], sizes: Sequence[Size]) -> list[Detections]:
        """Classify and refine each image's proposals, then keep the best of each class."""
        config = self.config
        boxes, scores = self.head.decode(*self._classify(features, proposals))
        counts = [len(rois) for rois in proposals]
        return [
            select_detections(*output, config.score_threshold, config.detection_nms, config.max_detections)
            for output in zip(boxes.split(counts), scores.split(counts), sizes, strict=True)
        ]

    def _classify(self, features: Tensor, rois: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """The regions that were pooled, with the head's logits and deltas for them."""
        logits, deltas = self.head(self.pool(features, rois))
        return pooled_regions(torch.cat(rois), STRIDE), logits, deltas


def _resized(items: Sequence[Target], old: Sequence[Size], new: Sequence[Size]) -> list[Target]:
    """Targets or detections with their boxes carried from one set of image sizes to another."""
    return [
        item | {"boxes": resize_boxes(item["boxes"], before, after)}
        for item, before, after in zip(items, old, new, strict=True)
    ]
