"""Fast R-CNN (arXiv 1504.08083) and Faster R-CNN (arXiv 1506.01497): backbone, RPN, RoI pooling, head."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detector.migrations.models import complete_module
from detector.model.checks import (
    check_batch,
    check_images,
    check_padded_proposals,
    check_proposals,
    check_targets,
)
from detector.model.config import ModelConfig
from detector.model.head import Head
from detector.model.probe import COARSEST, Probe
from detector.model.rpn import RegionProposalNetwork
from detector.model.selection import MIN_SIDE, PaddedDetections, clip_boxes, has_area
from detector.model.targets import Target
from detector.model.transforms import (
    batch_boxes,
    batch_images,
    normalise,
    resize_boxes,
    resize_image,
    size_of,
    unbatch_boxes,
)
from detector.model.trunk import Trunk, classifier_layers
from roiops import propose

Size = tuple[int, int]
Losses = dict[str, Tensor]
Detections = dict[str, Tensor]


class RCNN(nn.Module):
    """What both detectors are made of. They differ only in where their proposals come from.

    Args:
        config: the classes and the architecture.
        pretrained: start from the trunk's ImageNet weights, with its batch norm and early layers fixed.
            A head of the shape of VGG's classifier starts from that.

    Attributes:
        trained_on: the fingerprints of the images that `train` has shown it. Its file keeps them.
        chosen_on: likewise, of the images whose score chose its weights among those of a run.
        pretrained: whether it started from ImageNet weights. Its file keeps that too; None if it does not.
    """

    chosen_on: frozenset[str] = frozenset()
    pretrained: bool | None = None

    def __init__(self, config: ModelConfig, pretrained: bool = False) -> None:
        super().__init__()
        if config.has_rpn != isinstance(self, FasterRCNN):
            raise ValueError(f"{type(self).__name__} needs a config with has_rpn={not config.has_rpn}")
        self.config, self.pretrained = config, pretrained
        self.trained_on: frozenset[str] = frozenset()
        self.trunk = Trunk(config.trunk, pretrained, config.trunk_strides, config.merged_width)
        self.head = Head(self.trunk.channels, self.trunk.stride, config)
        self.probe = Probe(config.probe, pretrained, len(config.classes)) if config.probe else None
        self.freeze_as_trained()
        if (
            pretrained
            and config.trunk.startswith("vgg")
            and (config.pool_size, config.head_width) == (7, 4096)
        ):
            self.head.load_state_dict(self.head.state_dict() | classifier_layers(config.trunk))
        self.to(memory_format=torch.channels_last).train()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        complete_module(self)

    def freeze_as_trained(self) -> None:
        """Fix what training keeps fixed: a pretrained backbone's batch norm and early layers."""
        if self.pretrained:
            self.trunk.freeze(self.config.fixed_stride)

    def batch(self, images: Sequence[Tensor], resize: bool = True) -> tuple[Tensor, Tensor]:
        """Images at the model's scale as a padded batch `[B, 3, H, W]`, and their sizes `[B, 2]` in it."""
        check_images(images)
        if resize:
            images = [resize_image(image, self.config.min_size, self.config.max_size) for image in images]
        return batch_images(images)

    def features(self, batch: Tensor, sizes: Tensor, trunk: Trunk | None = None) -> Tensor:
        """The map of a padded batch, from the model's backbone unless another is given.

        In eval mode, a fitted probe adds a channel for each class.
        """
        check_batch(batch, sizes)
        trunk = trunk or self.trunk
        if self.probe is None or not self.config.probe_zoom or self.training:
            return trunk(normalise(batch, sizes, trunk.mean, trunk.std, trunk.coarsest))
        features = trunk(normalise(batch, sizes, trunk.mean, trunk.std, COARSEST))
        logits = self.probe(self.probe.view(batch, sizes, self.config.probe_zoom))
        return torch.cat([features, F.interpolate(logits, features.shape[2:], mode="bilinear")], dim=1)

    def detect(
        self, features: Tensor, sizes: Tensor, proposals: Tensor, counts: Tensor, **limits: Any
    ) -> PaddedDetections:
        """Classify and refine each image's first `counts` `[B]` of `proposals` `[B, R, 4]`; keep the best.

        `limits` override the config's `max_detections` and `score_threshold`.
        """
        config = replace(self.config, **limits) if limits else self.config
        return self.head.detect(features, sizes, proposals, counts, config)

    def _require_eval(self) -> None:
        if self.training:
            raise RuntimeError("padded inference needs a model in eval mode; call .eval() first")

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
        batch, sizes = self.batch(images, resize)
        given, seen = [size_of(image) for image in images], sizes.tolist()
        check_proposals(proposals, len(images))
        rois = [
            resize_boxes(boxes.to(batch.device), old, new)
            for boxes, old, new in zip(proposals, given, seen, strict=True)
        ]
        if not self.training:
            return _resized(self.forward_padded(batch, sizes, *batch_boxes(rois)).unpadded(), seen, given)
        rois = [boxes[has_area(boxes)] for boxes in map(clip_boxes, rois, sizes)]
        return self.head.losses(
            self.features(batch, sizes), rois, self._targets(targets, given, seen), self.config
        )

    def forward_padded(
        self, batch: Tensor, sizes: Tensor, proposals: Tensor, counts: Tensor
    ) -> PaddedDetections:
        """As `FasterRCNN.forward_padded`, on each image's first `counts` `[B]` of `proposals` `[B, R, 4]`."""
        self._require_eval()
        features = self.features(batch, sizes)
        check_padded_proposals(proposals, counts, batch)
        return self.detect(features, sizes, proposals, counts)


class FasterRCNN(RCNN):
    """The detector with a region proposal network on its backbone, called as torchvision's is."""

    def __init__(self, config: ModelConfig, pretrained: bool = False) -> None:
        super().__init__(config, pretrained)
        self.rpn = RegionProposalNetwork(self.trunk.channels, self.trunk.stride, config)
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
        batch, sizes = self.batch(images, resize)
        given, seen = [size_of(image) for image in images], sizes.tolist()
        if not self.training:
            return _resized(self.forward_padded(batch, sizes).unpadded(), seen, given)
        return self.losses(batch, sizes, self._targets(targets, given, seen))

    def losses(
        self,
        batch: Tensor,
        sizes: Tensor,
        targets: Sequence[Target],
        parts: Collection[str] = ("rpn", "head"),
        proposer: Trunk | None = None,
    ) -> Losses:
        """The losses of those of "rpn" and "head" that are in `parts`, on what `batch` returns.

        Given a `proposer`, the RPN reads that trunk's map and not the one that the head reads.
        """
        features = self.features(batch, sizes)
        shown = features if proposer is None else self.features(batch, sizes, proposer)
        anchors, logits, deltas = self.rpn(shown)
        losses = (
            self.rpn.losses(anchors, logits, deltas, sizes, targets, self.config) if "rpn" in parts else {}
        )
        if "head" in parts:
            proposals = unbatch_boxes(*self.propose(anchors, logits, deltas, sizes))
            losses |= self.head.losses(features, proposals, targets, self.config)
        return losses

    def forward_padded(self, batch: Tensor, sizes: Tensor) -> PaddedDetections:
        """Inference in fixed shapes, with no wait for the device and no copy to it.

        Args:
            batch: `[B, 3, H, W]`, RGB from 0 to 1 at the model's scale, with each image at the top left.
                What lies outside an image is not read. Boxes are in these pixels.
            sizes: `[B, 2]`, each image's height and width, on the same device.
        """
        self._require_eval()
        features = self.features(batch, sizes)
        anchors, logits, deltas = self.rpn(features)
        return self.detect(features, sizes, *self.propose(anchors, logits, deltas, sizes))

    def propose(
        self,
        anchors: Tensor,
        logits: Tensor,
        deltas: Tensor,
        sizes: Tensor,
        limits: tuple[int, int] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Padded proposals `[B, R, 4]` and their counts `[B]` from the RPN's output, with no gradient.

        `limits` override the config's numbers of proposals before and after NMS.
        """
        config = self.config
        pre_nms, post_nms = limits or (config.train_proposals if self.training else config.test_proposals)
        boxes, _, counts = propose(
            anchors, logits.detach(), deltas.detach(), sizes, pre_nms, post_nms, config.proposal_nms, MIN_SIDE
        )
        return boxes, counts


class PaddedDetector(nn.Module):
    """A detector's `forward_padded` as a module, for `torch.export`. It puts the detector in eval mode."""

    def __init__(self, model: FastRCNN | FasterRCNN) -> None:
        super().__init__()
        self.model = model
        self.eval()

    def forward(self, batch: Tensor, sizes: Tensor, *proposals: Tensor) -> tuple[Tensor, ...]:
        """Boxes, labels, scores and counts. A plain tuple, so that a saved program needs only roiops."""
        return tuple(self.model.forward_padded(batch, sizes, *proposals))


def build_model(config: ModelConfig, pretrained: bool = False) -> RCNN:
    """The kind of detector that `config` describes."""
    return (FasterRCNN if config.has_rpn else FastRCNN)(config, pretrained)


def _resized(items: Sequence[Target], old: Sequence[Size], new: Sequence[Size]) -> list[Target]:
    """Targets or detections with their boxes carried from one set of image sizes to another."""
    return [
        item | {"boxes": resize_boxes(item["boxes"], before, after)}
        for item, before, after in zip(items, old, new, strict=True)
    ]
