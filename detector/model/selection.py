"""From the head's many scored boxes to a few detections, in fixed shapes."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from detector.model.config import ModelConfig
from roiops import box_iou, select_detections

MIN_SIDE = 1.0
VOTED = 100  # the best detections of an image that are voted on, so that a crowd takes bounded memory


class PaddedDetections(NamedTuple):
    """Each image's detections, best first. The rows from its count on are 0."""

    boxes: Tensor  # [B, D, 4]
    labels: Tensor  # [B, D], from 1
    scores: Tensor  # [B, D]
    counts: Tensor  # [B]

    def unpadded(self) -> list[dict[str, Tensor]]:
        """A dict of `boxes`, `labels` and `scores` per image. This waits for the device."""
        return [
            {"boxes": self.boxes[i, :n], "labels": self.labels[i, :n], "scores": self.scores[i, :n]}
            for i, n in enumerate(self.counts.tolist())
        ]


def clip_boxes(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Clip `[..., N, 4]` boxes to images of `sizes` `[..., 2]`, as height and width."""
    corner = sizes.flip(-1).to(boxes.dtype)
    return boxes.clamp(min=0).minimum(torch.cat([corner, corner], dim=-1).unsqueeze(-2))


def has_area(boxes: Tensor) -> Tensor:
    """Which of `[..., 4]` boxes are at least a pixel wide and high."""
    return (boxes[..., 2] - boxes[..., 0] >= MIN_SIDE) & (boxes[..., 3] - boxes[..., 1] >= MIN_SIDE)


def best_detections(boxes: Tensor, scores: Tensor, sizes: Tensor, config: ModelConfig) -> PaddedDetections:
    """Per-class NMS over `boxes` `[B, R, K, 4]` with probabilities `[B, R, K]`, in images of `sizes`."""
    boxes = clip_boxes(boxes, sizes[:, None])
    too_small, least = ~has_area(boxes), config.score_threshold
    kept, kept_scores, columns, counts = select_detections(
        boxes, scores.masked_fill(too_small, -math.inf), config.detection_nms, least, config.max_detections
    )
    padding = torch.arange(config.max_detections, device=counts.device) >= counts[:, None]
    if config.voting_iou is not None:
        weights = _vote_weights(scores, least).masked_fill(too_small, 0)
        means = _voted(kept[:, :VOTED], columns[:, :VOTED], boxes, weights, config.voting_iou)
        means = clip_boxes(means, sizes).masked_fill(padding[:, :VOTED, None], 0)
        kept = means if config.max_detections <= VOTED else torch.cat([means, kept[:, VOTED:]], dim=1)
    return PaddedDetections(kept, (columns + 1).masked_fill(padding, 0), kept_scores, counts)


def _vote_weights(scores: Tensor, least: float) -> Tensor:
    """A RoI votes by its scores, for as many of its likeliest classes as could all score above `least`."""
    if least * (scores.shape[2] - 1) > 1:
        last = scores.topk(math.ceil(1 / least), sorted=False).values.amin(dim=2, keepdim=True)
        scores = scores.masked_fill(scores < last, 0)
    return scores.clamp(min=0)


def _voted(kept: Tensor, columns: Tensor, boxes: Tensor, weights: Tensor, least_iou: float) -> Tensor:
    """For each kept box, the weighted mean of those of its class that are near it (arXiv 1505.01749)."""
    of_class = columns[:, :, None].expand(-1, -1, boxes.shape[1])
    neighbours = boxes.transpose(1, 2).gather(1, of_class[..., None].expand(-1, -1, -1, 4))
    near = box_iou(kept[:, :, None], neighbours)[:, :, 0] >= least_iou
    votes = near * weights.transpose(1, 2).gather(1, of_class)
    # Not a matrix product, which autocast and TF32 would round coarsely.
    sums = torch.stack([(votes * side).sum(dim=2) for side in neighbours.unbind(dim=3)], dim=2)
    return sums / votes.sum(dim=2, keepdim=True).clamp(min=1e-30)
