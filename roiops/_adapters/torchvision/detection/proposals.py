"""The region proposal network, for a whole batch at once and with one wait for the device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.models.detection import rpn as theirs

from roiops._adapters import known
from roiops._adapters.serving import needs_grad, together, upload
from roiops._adapters.torchvision.conventions import nms_threshold
from roiops._adapters.torchvision.detection import candidates, coding, tensors
from roiops._adapters.torchvision.detection.tensors import Sizes, pick
from roiops._ops.nms.propose import propose
from roiops._runtime import native, torch_private

_ANCHORS = "torchvision.models.detection.anchor_utils:AnchorGenerator.forward"


def join_levels(logits: list[Tensor], deltas: list[Tensor]) -> tuple[Tensor, Tensor] | str:
    if not (
        together(*logits, *deltas)
        and all(level.dim() == 4 for level in (*logits, *deltas))
        and len({level.shape[1] for level in logits}) == 1
        and [(b, 4 * a, h, w) for b, a, h, w in (level.shape for level in logits)]
        == [d.shape for d in deltas]
    ):
        return "the levels' logits and deltas do not match in shape"
    scores, codes = (torch.cat([level.flatten(2).mT for level in each], dim=1) for each in (logits, deltas))
    return scores.reshape(-1, 1), codes.reshape(-1, 4)


def _in_steps(
    self: Any, logits: Tensor, deltas: Tensor, anchors: list[Tensor], sizes: Sizes, levels: list[int]
) -> list[Tensor]:
    """Equal scores keep torchvision's order here, on which the RoIs that a seed samples depend."""
    most = [self.pre_nms_top_n()] * len(levels)
    best, places, counts = candidates.best_of_each(logits.split(levels, dim=1), most)
    first = upload(np.repeat(tensors.starts(levels), counts), logits.device)  # it also tells the levels apart
    places += first
    boxes = candidates.decoded(self.box_coder, pick(deltas, places), pick(torch.stack(anchors), places))
    boxes, scores = candidates.clipped(boxes, sizes), best.sigmoid()
    passed = candidates.are_large(boxes, self.min_size) & (scores >= self.score_thresh)
    scores = scores.masked_fill(~passed, candidates.DROPPED)
    keep, found = candidates.survivors(boxes, scores, first, self.nms_thresh, self.post_nms_top_n())
    return candidates.kept(found.tolist(), pick(boxes, keep))[0]


def _can_fuse(self: Any, deltas: Tensor, levels: list[int]) -> bool:
    """`propose` takes one set of anchors for all images. On a CPU it would save next to nothing."""
    generator = self.anchor_generator
    return (
        native.uses_cuda(deltas)
        and not self.training
        and deltas.dtype in tensors.FULL
        and len(levels) <= native.core.max_levels
        and self.min_size >= 0
        and coding.is_unweighted(self.box_coder)
        and not known.difference_at(generator, "forward", _ANCHORS)
        and not torch_private.has_hooks(generator)
    )


def _fused(
    self: Any, logits: Tensor, deltas: Tensor, anchors: list[Tensor], sizes: Sizes, levels: list[int]
) -> list[Tensor]:
    before, after = (min(int(most), sum(levels)) for most in (self.pre_nms_top_n(), self.post_nms_top_n()))
    shared, edges = anchors[0].to(deltas.dtype), upload(sizes, deltas.device, deltas.dtype)
    boxes, scores, counts = propose(
        shared,
        logits,
        deltas,
        edges,
        before,
        after,
        nms_threshold(shared, self.nms_thresh),
        self.min_size,
        levels,
    )
    # A box below the threshold can have suppressed only worse ones, so the threshold may come last.
    passed = (scores.sigmoid() >= self.score_thresh).cumprod(dim=1).sum(dim=1)
    return candidates.kept(counts.minimum(passed).tolist(), boxes)[0]


def rpn(self: Any, images: Any, features: dict[str, Tensor], targets: Any) -> Any:
    most = (self.pre_nms_top_n(), self.post_nms_top_n())
    if not (
        together(*features.values())
        and (targets is not None or not self.training)
        and candidates.is_usual(self.score_thresh, self.nms_thresh, *most)
        and tensors.are_numbers(self.min_size)
    ):
        return "there are no targets" if self.training and targets is None else candidates.UNUSUAL
    maps, sizes = list(features.values()), images.image_sizes
    logits, deltas = self.head(maps)
    anchors, levels = self.anchor_generator(images, maps), [level.shape[1:].numel() for level in logits]
    logits, deltas = theirs.concat_box_prediction_layers(logits, deltas)
    batch, count = len(anchors), sum(levels)
    if (
        tensors.alike(*anchors)
        and together(logits, deltas, *anchors)
        and tensors.are_sizes(sizes, batch)
        and (anchors[0].shape, logits.numel(), deltas.numel())
        == ((count, 4), batch * count, batch * count * 4)
    ):
        scores, codes = logits.detach().reshape(batch, count), deltas.detach().reshape(batch, count, 4)
        select = _fused if _can_fuse(self, codes, levels) and not needs_grad(*anchors) else _in_steps
        boxes = select(self, scores, codes, anchors, sizes, levels)
    else:
        every = self.box_coder.decode(deltas.detach(), anchors).view(batch, -1, 4)
        boxes = self.filter_proposals(every, logits, sizes, levels)[0]
    if not self.training:
        return boxes, {}
    labels, truth = self.assign_targets_to_anchors(anchors, targets)
    objectness, regression = self.compute_loss(logits, deltas, labels, self.box_coder.encode(truth, anchors))
    return boxes, {"loss_objectness": objectness, "loss_rpn_box_reg": regression}
