"""Fast R-CNN (arXiv 1504.08083) and Faster R-CNN (arXiv 1506.01497): trunk, proposals, RoI pooling, head."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from detector.checks import check_images, check_proposals, check_targets
from detector.config import STRIDE, ModelConfig
from detector.head import Head, pooled_regions
from detector.rpn import RegionProposalNetwork
from detector.selection import clip_boxes, has_area, select_detections, select_proposals
from detector.targets import Target, anchor_examples, roi_examples
from detector.transforms import batch_images, resize_boxes, resize_image, size_of
from detector.trunk import Trunk, classifier_layers
from roiops import RoIAlign, RoIPool

Size = tuple[int, int]
Losses = dict[str, Tensor]
Detections = dict[str, Tensor]


class RCNN(nn.Module):
    """What both detectors are made of. They differ only in where their proposals come from.

    Args:
        config: the classes and the architecture.
        pretrained: start from the trunk's ImageNet weights, with its batch norm and early layers fixed.
            A head of the shape of VGG's classifier starts from that.
    """

    def __init__(self, config: ModelConfig, pretrained: bool = False) -> None:
        super().__init__()
        if config.has_rpn != isinstance(self, FasterRCNN):
            raise ValueError(f"{type(self).__name__} needs a config with has_rpn={not config.has_rpn}")
        self.config = config
        self.trunk = Trunk(config.trunk, pretrained)
        size = config.pool_size
        self.pool: nn.Module = (
            RoIPool(size, 1 / STRIDE)
            if config.pooler == "max"
            else RoIAlign(size, 1 / STRIDE, 2, aligned=True)
        )
        inputs = self.trunk.channels * size**2
        self.head = Head(
            inputs, config.head_width, len(config.classes), config.head_ranks, config.head_dropout
        )
        if pretrained:
            self.trunk.freeze(config.fixed_stride)
            if config.trunk.startswith("vgg") and (size, config.head_width) == (7, 4096):
                self.head.load_state_dict(self.head.state_dict() | classifier_layers(config.trunk))
        self.to(memory_format=torch.channels_last).train()

    def features(self, images: Sequence[Tensor], resize: bool = True) -> tuple[Tensor, list[Size]]:
        """The trunk's map of a batch of images, and the size at which it saw each one."""
        check_images(images)
        if resize:
            images = [resize_image(image, self.config.min_size, self.config.max_size) for image in images]
        features = self.trunk(batch_images(images, self.trunk.mean, self.trunk.std))
        return features, [size_of(image) for image in images]

    def head_losses(self, features: Tensor, proposals: Sequence[Tensor], targets: Sequence[Target]) -> Losses:
        """The head's losses on a sample of the proposals and the true boxes."""
        config = self.config
        rois, examples = [], []
        for boxes, target in zip(proposals, targets, strict=True):
            candidates = torch.cat([boxes, target["boxes"]])
            examples.append(
                roi_examples(candidates, target, config.head_iou, config.head_samples, config.balance_classes)
            )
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
        """The regions that the deltas start from, with the head's logits and deltas."""
        regions = torch.cat(rois)
        if self.config.pooler == "max" and self.config.deltas_from_cells:
            regions = pooled_regions(regions, STRIDE)
        logits, deltas = self.head(self.pool(features, rois))
        return regions, logits, deltas

    def _targets(self, targets: Sequence[Target] | None, old: list[Size], new: list[Size]) -> list[Target]:
        check_targets(targets or (), len(old), len(self.config.classes))
        return _resized(targets or (), old, new)


class FastRCNN(RCNN):
    """The detector on proposals from any source."""

    def forward(
        self,
        images: Sequence[Tensor],
        proposals: Sequence[Tensor],
        targets: Sequence[Target] | None = None,
        *,
        resize: bool = True,
    ) -> Any:
        """As `FasterRCNN.forward`, given `proposals` `[N, 4]` in each image's pixels. It has two losses."""
        features, sizes = self.features(images, resize)
        given = [size_of(image) for image in images]
        check_proposals(proposals, len(images))
        rois = [
            clip_boxes(resize_boxes(boxes.to(features.device), old, new), new)
            for boxes, old, new in zip(proposals, given, sizes, strict=True)
        ]
        rois = [boxes[has_area(boxes)] for boxes in rois]
        if self.training:
            return self.head_losses(features, rois, self._targets(targets, given, sizes))
        return _resized(self.detect(features, rois, sizes), sizes, given)


class FasterRCNN(RCNN):
    """The detector with a region proposal network on its trunk, called as torchvision's is."""

    def __init__(self, config: ModelConfig, pretrained: bool = False) -> None:
        super().__init__(config, pretrained)
        self.rpn = RegionProposalNetwork(
            self.trunk.channels,
            config.rpn_width,
            config.anchor_sizes,
            config.aspect_ratios,
            config.anchor_convention,
        )
        self.to(memory_format=torch.channels_last)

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
        features, sizes = self.features(images, resize)
        given = [size_of(image) for image in images]
        if self.training:
            targets = self._targets(targets, given, sizes)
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
        examples = [
            anchor_examples(anchors, target, size, config.rpn_iou, config.rpn_samples, config.balance_classes)
            for target, size in zip(targets, sizes, strict=True)
        ]
        return proposals, self.rpn.loss(anchors, logits, deltas, examples)


def build_model(config: ModelConfig, pretrained: bool = False) -> RCNN:
    """The kind of detector that `config` describes."""
    return (FasterRCNN if config.has_rpn else FastRCNN)(config, pretrained)


def _resized(items: Sequence[Target], old: Sequence[Size], new: Sequence[Size]) -> list[Target]:
    """Targets or detections with their boxes carried from one set of image sizes to another."""
    return [
        item | {"boxes": resize_boxes(item["boxes"], before, after)}
        for item, before, after in zip(items, old, new, strict=True)
    ]
