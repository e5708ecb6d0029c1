"""The second stage, from proposals to losses or detections: RoI pooling and the head of Fast R-CNN."""

import copy
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from detector.model.config import ModelConfig
from detector.model.losses import head_loss, iou_loss
from detector.model.probe import blend, roi_means, shared_out
from detector.model.selection import PaddedDetections, best_detections, clip_boxes, has_area
from detector.model.targets import Target, concatenated, roi_examples
from roiops import decode_boxes, encode_boxes, roi_align, roi_pool

DELTA_WEIGHTS = (10.0, 10.0, 5.0, 5.0)


class Head(nn.Module):
    """Pools each RoI from a map of `channels` at `stride`. Two linear layers then classify and refine it.

    With `config.mirror_classifier`, mirrored training images have a class layer of their own. They teach the
    layers below it, but not what a class looks like, which a mirror can change: it makes a `b` a `d`.
    """

    def __init__(self, channels: int, stride: int, config: ModelConfig) -> None:
        super().__init__()
        self.channels, self.stride = channels, stride
        width, classes = config.head_width, len(config.classes)
        self.fc6 = linear_layer(channels * config.pool_size**2, width, *config.head_ranks[:1])
        self.fc7 = linear_layer(width, width, *config.head_ranks[1:])
        self.dropout = nn.Dropout(config.head_dropout)
        self.classes = nn.Linear(width, classes + 1)
        self.deltas = nn.Linear(width, 4 if config.class_agnostic_boxes else 4 * classes)
        for layer, std in ((self.classes, 0.01), (self.deltas, 0.001)):
            nn.init.normal_(layer.weight, std=std)
            nn.init.zeros_(layer.bias)
        self.mirrored = copy.deepcopy(self.classes) if config.mirror_classifier else None

    def forward(self, pooled: Tensor, mirrored: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Logits `[R, K + 1]` and deltas `[R, K, 4]` for pooled features `[R, C, P, P]`.

        `mirrored` `[R]` marks the RoIs of mirrored images.
        """
        hidden = self.dropout(self.fc6(pooled.flatten(1)).relu())
        hidden = self.dropout(self.fc7(hidden).relu())
        logits = self.classes(hidden)
        if mirrored is not None and self.mirrored is not None:
            logits = torch.where(mirrored[:, None], self.mirrored(hidden), logits)
        deltas = self.deltas(hidden).float().unflatten(1, (-1, 4))
        return logits.float(), deltas.expand(-1, logits.shape[1] - 1, 4)

    def pool(self, features: Tensor, rois: Tensor, config: ModelConfig) -> Tensor:
        """The features `[R, C, P, P]` of `rois` `[R, 5]`. A margin shows an edge just outside its RoI."""
        features = features[:, : self.channels]
        if config.pooler == "max":
            return roi_pool(features, rois, config.pool_size, 1 / self.stride)
        return roi_align(
            features, grown(rois, config.pool_margin), config.pool_size, 1 / self.stride, 2, True
        )

    def losses(
        self, features: Tensor, proposals: Sequence[Tensor], targets: Sequence[Target], config: ModelConfig
    ) -> dict[str, Tensor]:
        """The two losses on a sample of each image's proposals `[N, 4]` and true boxes."""
        examples = [
            roi_examples(boxes, target, config) for boxes, target in zip(proposals, targets, strict=True)
        ]
        image, boxes, labels, truth = concatenated(examples)
        mirrored = torch.stack(
            [target.get("mirrored", image.new_zeros((), dtype=torch.bool)) for target in targets]
        )
        rois = torch.cat([image[:, None].float(), boxes], dim=1)
        logits, deltas = self(self.pool(features, rois, config), mirrored[image])
        objects = labels > 0
        regions = self._regions(boxes[objects], config)
        losses = head_loss(logits, deltas, labels, encode_boxes(truth, regions, DELTA_WEIGHTS))
        if config.iou_loss:
            refined = decode_boxes(deltas[objects, labels[objects] - 1], regions, DELTA_WEIGHTS)
            losses["loss_box_reg"] = iou_loss(refined, truth)
        return losses

    def detect(
        self, features: Tensor, sizes: Tensor, proposals: Tensor, counts: Tensor, config: ModelConfig
    ) -> PaddedDetections:
        """Classify and refine each image's first `counts` `[B]` of `proposals` `[B, R, 4]`; keep the best."""
        images, rows = proposals.shape[:2]
        device = proposals.device
        boxes = clip_boxes(proposals.float(), sizes)
        unused = ((torch.arange(rows, device=device) >= counts[:, None]) | ~has_area(boxes)).reshape(-1, 1)
        boxes = boxes.flatten(0, 1).masked_fill(unused, 0)
        image = (torch.arange(images * rows, device=device) // rows)[:, None].float()
        passes = []
        for remaining in reversed(range(config.head_passes)):
            rois, regions = torch.cat([image, boxes], dim=1), self._regions(boxes, config)
            logits, deltas = self(self.pool(features, rois, config))
            passes.append(logits.softmax(dim=1))
            if remaining:  # the next pass pools each RoI's box for its likeliest class
                likeliest = logits[:, 1:].argmax(dim=1)[:, None, None].expand(-1, 1, 4)
                boxes = decode_boxes(deltas.gather(1, likeliest)[:, 0], regions, DELTA_WEIGHTS)
                boxes = clip_boxes(boxes.reshape(images, -1, 4), sizes).flatten(0, 1)
        scores = (torch.stack(passes).mean(dim=0) if config.mean_scores else passes[-1])[:, 1:]
        if config.probe_zoom:  # the head says whether there is an object, and both say of which class
            probed = roi_means(features[:, self.channels :], rois, self.stride)
            scores = shared_out(scores.sum(dim=1, keepdim=True), blend(logits, probed, config.head_weight))
        scores = scores.masked_fill(unused, -math.inf).reshape(images, rows, -1)
        boxes = decode_boxes(deltas, regions, DELTA_WEIGHTS).reshape(images, rows, -1, 4)
        return best_detections(boxes, scores, sizes, config)

    def _regions(self, boxes: Tensor, config: ModelConfig) -> Tensor:
        """The boxes that the deltas start from."""
        from_cells = config.pooler == "max" and config.deltas_from_cells
        return pooled_regions(boxes, self.stride) if from_cells else boxes


def grown(rois: Tensor, margin: float) -> Tensor:
    """`rois` `[R, 5]` with a margin on each side, as a share of their size."""
    sides = (rois[:, 3:] - rois[:, 1:3]) * margin
    return torch.cat([rois[:, :1], rois[:, 1:3] - sides, rois[:, 3:] + sides], dim=1)


def linear_layer(inputs: int, outputs: int, rank: int | None = None) -> nn.Module:
    """A fully connected layer or, given a rank, its two factors."""
    if rank is None:
        return nn.Linear(inputs, outputs)
    return nn.Sequential(nn.Linear(inputs, rank, bias=False), nn.Linear(rank, outputs))


def pooled_regions(rois: Tensor, stride: int) -> Tensor:
    """The part of the image whose cells RoI max pooling reads, for each of `rois` `[R, 4]`.

    Pooling rounds a RoI to whole cells, so the head cannot tell where within them the RoI lay. Deltas
    from the RoI itself would carry up to half a stride of noise; deltas from the cells carry none.
    """
    cells = (rois / stride + 0.5).floor()
    return torch.cat([cells[:, :2] - 0.5, cells[:, 2:] + 0.5], dim=1) * stride
