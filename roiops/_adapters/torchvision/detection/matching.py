"""Which true box each anchor or proposal learns from. Only a check of the boxes waits for the device."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.models import detection as models

from roiops._adapters.serving import are_boxes, together, upload
from roiops._adapters.torchvision.detection import tensors
from roiops._ops.boxes.box_iou import box_iou
from roiops._ops.boxes.match_boxes import match_boxes

Targets = list[dict[str, Tensor]]
_PAIRS = 2**21  # of a cell and a true box that FCOS compares at once, at about 50 bytes each
_OTHER_SSD = "the matcher is not a plain SSDMatcher, or the images or targets are not lists of tensors"


def _is_usual(matcher: Any) -> bool:
    return (
        (matcher.BELOW_LOW_THRESHOLD, matcher.BETWEEN_THRESHOLDS) == (-1, -2)
        and tensors.are_numbers(matcher.low_threshold, matcher.high_threshold)
        and matcher.low_threshold <= matcher.high_threshold
    )


def _can_match(boxes: list[Tensor], truth: list[Tensor]) -> bool:
    """If both sides are in half precision, torchvision's IoU is coarser than ours."""
    return (
        len(boxes) == len(truth)
        and are_boxes(*boxes, *truth)
        and all(map(len, boxes))
        and all(a.dtype in tensors.FULL or b.dtype in tensors.FULL for a, b in zip(boxes, truth, strict=True))
    )


def _why_not(matcher: Any) -> str:
    if not _is_usual(matcher):
        return "the matcher has other marks, or thresholds that are not numbers in order"
    return "the boxes on both sides are in half precision, or an image has no [N, 4] floats to match"


def _matches(matcher: Any, boxes: Tensor, truth: Tensor) -> Tensor:
    keep_best = bool(matcher.allow_low_quality_matches)
    matches = match_boxes(boxes, truth, matcher.low_threshold, matcher.high_threshold, keep_best)
    if not keep_best or not len(truth):
        return matches
    # In torchvision all boxes tie as the best of a true box that overlaps none, so all are matched.
    reached = box_iou(truth.detach(), boxes.detach()).amax(dim=1).all()
    return torch.where(reached, matches, match_boxes(boxes, truth, 0.0, 0.0))


def rpn(self: Any, anchors: list[Tensor], targets: Targets) -> tuple[list[Tensor], list[Tensor]] | str:
    truths = [target["boxes"] for target in targets]
    if not (_is_usual(self.proposal_matcher) and _can_match(anchors, truths)):
        return _why_not(self.proposal_matcher)
    labels, matched = [], []
    for boxes, truth in zip(anchors, truths, strict=True):
        matches = _matches(self.proposal_matcher, boxes, truth)
        labels.append(matches.clamp(max=0).float().add_(1))
        found = truth.index_select(0, matches.clamp(min=0)) if len(truth) else None
        matched.append(torch.zeros_like(boxes, dtype=torch.float32) if found is None else found)
    return labels, matched


def rcnn(self: Any, proposals: list[Tensor], truths: list[Tensor], classes: list[Tensor]) -> Any:
    if not (
        _is_usual(self.proposal_matcher) and _can_match(proposals, truths) and len(classes) == len(truths)
    ):
        return _why_not(self.proposal_matcher)
    indices, labels = [], []
    for boxes, truth, known in zip(proposals, truths, classes, strict=True):
        matches = _matches(self.proposal_matcher, boxes, truth)
        indices.append(matches.clamp(min=0))
        unmatched = matches + 1  # 0 for the background, and -1 for what is ignored
        labels.append(
            torch.where(matches < 0, unmatched, known[indices[-1]].long()) if len(truth) else unmatched
        )
    return indices, labels


def retinanet(self: Any, targets: Targets, outputs: Any, anchors: list[Tensor]) -> Any:
    truths = [target["boxes"] for target in targets]
    if not (_is_usual(self.proposal_matcher) and _can_match(anchors, truths)):
        return _why_not(self.proposal_matcher)
    matches = [_matches(self.proposal_matcher, *pair) for pair in zip(anchors, truths, strict=True)]
    return self.head.compute_loss(targets, outputs, anchors, matches)


def _groups(counts: list[int], most: int) -> Iterator[slice]:
    """Runs of images that have at most `most` true boxes once each is padded to the longest, or else one."""
    first = 0
    for last in range(1, len(counts) + 1):
        if last == len(counts) or max(counts[first : last + 1]) * (last + 1 - first) > most:
            yield slice(first, last)
            first = last


def fcos(self: Any, targets: Targets, outputs: Any, anchors: list[Tensor], levels: list[int]) -> Any:
    """A cell takes the smallest true box that holds it near its centre and has the size for its level."""
    truths = [target["boxes"] for target in targets]
    if not (
        len(anchors) == len(truths)
        and are_boxes(*anchors, *truths)
        and tensors.alike(*anchors)
        and len({truth.dtype for truth in truths}) == 1
        and any(counts := [len(truth) for truth in truths])
    ):
        return "the batch has no ground-truth box, or its boxes differ in dtype or shape"
    # The axes are coordinate, image, true box and cell, so that every op runs along the cells.
    cells = torch.stack([each.detach().T for each in anchors], dim=1)[:, :, None]
    points, sides = (cells[:2] + cells[2:]) / 2, cells[2] - cells[0]
    radii, least, most = self.center_sampling_radius * sides, sides * 4, sides * 8
    least[..., : levels[0]].zero_()
    most[..., -levels[-1] :].fill_(math.inf)
    rows = upload(tensors.padded_rows(counts), cells.device)
    low, high = functional.pad(torch.cat(truths).detach().T, (0, 1))[:, rows, None].chunk(2)  # with points
    centres, (widths, heights) = (low + high) / 2, high - low
    ranks = 1e8 - widths * heights  # rounded as in torchvision, where areas within 8 of each other may tie
    matches: list[Tensor] = []
    for images in _groups(counts, _PAIRS // max(len(anchors[0]), 1)):
        part = (slice(None), images, slice(max(*counts[images], 1)))
        here = points[:, images]
        distances = torch.cat([here - low[part], high[part] - here])
        reach, near = distances.amax(dim=0), (here - centres[part]).abs_().amax(dim=0) < radii[images]
        fits = near & (distances.amin(dim=0) > 0) & (reach > least[images]) & (reach < most[images])
        best, index = (fits * ranks[part[1:]]).max(dim=1)
        matches += index.masked_fill_(best < 1e-5, -1).unbind()
    return self.head.compute_loss(targets, outputs, anchors, matches)


def _forced_matches(self: Any, anchors: Tensor, truth: Tensor) -> Tensor:
    """SSD gives each true box its best anchor, even one that another overlaps more."""
    if not truth.numel():
        return anchors.new_full((len(anchors),), -1, dtype=torch.int64)
    if not _can_match([anchors], [truth]):
        return self.proposal_matcher(models.ssd.box_ops.box_iou(truth, anchors))
    best = box_iou(truth.detach(), anchors.detach()).argmax(dim=1)
    claims = torch.arange(len(truth), device=truth.device)  # the last claim wins, as on torchvision's CPU
    matches = _matches(self.proposal_matcher, anchors, truth)
    return matches.scatter_reduce_(0, best, claims, "amax", include_self=False)


def _require_proper(targets: Targets) -> None:
    boxes = torch.cat([target["boxes"] for target in targets])
    if (boxes[:, 2:] <= boxes[:, :2]).any():
        for index, target in enumerate(targets):
            for box in target["boxes"].tolist():
                if box[2] <= box[0] or box[3] <= box[1]:
                    raise AssertionError(  # in torchvision's words, which users search for and catch
                        "All bounding boxes should have positive height and width. "
                        f"Found invalid box {box} for target at index {index}."
                    )


def ssd(self: Any, images: Any, targets: Targets | None) -> Any:
    """A training step, since SSD has its matching in `forward`."""
    if not (
        self.training
        and isinstance(targets, (list, tuple))
        and isinstance(images, (list, tuple, Tensor))
        and are_boxes(*(target["boxes"] for target in targets))
        and together(*images)
        and all(image.dim() == 3 for image in images)
        and type(self.proposal_matcher) is models._utils.SSDMatcher  # or its `super()` could be anything
        and _is_usual(self.proposal_matcher)
    ):
        return _OTHER_SSD if self.training else "only its training step is replaced"
    batch, resized = self.transform(images, targets)
    _require_proper(resized)
    features = self.backbone(batch.tensors)
    maps = [features] if isinstance(features, Tensor) else list(features.values())
    outputs, anchors = self.head(maps), self.anchor_generator(batch, maps)
    matches = [
        _forced_matches(self, boxes, each["boxes"]) for boxes, each in zip(anchors, resized, strict=False)
    ]
    return self.eager_outputs(self.compute_loss(resized, outputs, anchors, matches), [])
