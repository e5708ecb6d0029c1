"""The losses that torchvision works out by indexing with masks, each of which waits for the device."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.models import detection as models

from roiops._adapters.serving import are_boxes, together, upload
from roiops._adapters.torchvision.detection import sampling, tensors
from roiops._adapters.torchvision.detection.matching import Targets

_ALPHA = 0.25  # of the focal loss, whose gamma is 2
_MISFIT = "the labels are not int64, or the targets differ in dtype or do not match the outputs"


def rpn(self: Any, logits: Tensor, deltas: Tensor, labels: list[Tensor], wanted: list[Tensor]) -> Any:
    if not sampling.is_usual(self.fg_bg_sampler, labels):
        return sampling.UNUSUAL
    joined = torch.cat(labels)
    places, taken = sampling.sample(self.fg_bg_sampler, joined, [len(each) for each in labels])
    positive = places[: int(taken[0].sum())]
    errors = functional.smooth_l1_loss(
        deltas[positive], torch.cat(wanted)[positive], beta=1 / 9, reduction="sum"
    )
    objectness = functional.binary_cross_entropy_with_logits(logits.flatten()[places], joined[places])
    return objectness, errors / len(places)


def _fit(targets: Targets, logits: Tensor, matches: list[Tensor]) -> bool:
    boxes, labels = ([target.get(key) for target in targets] for key in ("boxes", "labels"))
    tensor_lists: list[Any] = [*boxes, *labels, *matches]
    return (
        together(logits, *tensor_lists)
        and are_boxes(*boxes)
        and len({target["boxes"].dtype for target in targets}) == 1
        and all(
            t["labels"].dtype is torch.int64 and t["labels"].shape == t["boxes"].shape[:1] for t in targets
        )
        and len(targets) == len(matches)
        and tensors.alike(*matches)
        and logits.shape[:-1] == (len(matches), *matches[0].shape)
    )


def _truth(targets: Targets, matches: Tensor, background: int) -> tuple[Tensor, Tensor]:
    """Each anchor's label, and its row among the batch's joined boxes, which is -1 if it has none."""
    labels = [target["labels"] for target in targets]
    first = upload(tensors.starts([len(each) for each in labels]), matches.device)
    rows = (matches + first[:, None]).masked_fill_(matches < 0, -1)
    return torch.cat([*labels, labels[0].new_full((1,), background)])[rows], rows


def _focal(module: Any, logits: Tensor, wanted: Tensor) -> Tensor:
    """The focal loss of each score. `wanted` holds flags."""
    if logits.dtype not in tensors.FULL:
        return module.sigmoid_focal_loss(logits, wanted.to(logits.dtype))
    wrong = torch.where(wanted, -logits, logits)
    losses = functional.softplus(wrong, threshold=40) * wrong.sigmoid().square()
    return (losses * (1 - _ALPHA)).addcmul_(losses, wanted, value=2 * _ALPHA - 1)


def retinanet(self: Any, targets: Targets, outputs: Any, matches: list[Tensor]) -> Tensor | str:
    logits = outputs["cls_logits"]
    if not _fit(targets, logits, matches):
        return _MISFIT
    joined = torch.stack(matches)
    labels, found = _truth(targets, joined, 0)[0], joined >= 0
    anchors, sums = torch.arange(joined.shape[1], device=joined.device), []
    for image, scores in enumerate(logits):  # a whole batch would take gigabytes
        wanted = torch.zeros_like(scores, dtype=torch.bool).index_put_((anchors, labels[image]), found[image])
        sums.append(_focal(models.retinanet, scores, wanted).sum(dim=1))
    losses = torch.stack(sums).masked_fill_(joined == self.BETWEEN_THRESHOLDS, 0).sum(dim=1)
    return (losses / found.sum(dim=1).clamp_(min=1)).mean()


def fcos(self: Any, targets: Targets, outputs: Any, anchors: list[Tensor], matches: list[Tensor]) -> Any:
    logits = outputs["cls_logits"]
    if not _fit(targets, logits, matches):
        return _MISFIT
    labels, rows = _truth(targets, torch.stack(matches), -1)
    found = torch.where(labels >= 0)
    truth, cells = (
        torch.cat([target["boxes"] for target in targets])[rows[found]],
        torch.stack(anchors)[found],
    )
    wanted = torch.zeros_like(logits, dtype=torch.bool)
    wanted[(*found, labels[found])] = wanted.new_ones(())
    boxes = self.box_coder.decode(outputs["bbox_regression"][found], cells)
    centres = (cells[:, :2] + cells[:, 2:]) / 2
    before, after = centres - truth[:, :2], truth[:, 2:] - centres
    across, down = (before.minimum(after) / before.maximum(after)).unbind(dim=1)
    centred = outputs["bbox_ctrness"].squeeze(dim=2)[found]
    sums = {
        "classification": _focal(models.fcos, logits, wanted).sum(),
        "bbox_regression": models.fcos.generalized_box_iou_loss(boxes, truth, reduction="sum"),
        "bbox_ctrness": functional.binary_cross_entropy_with_logits(
            centred, (across * down).sqrt(), reduction="sum"
        ),
    }
    return {name: total / max(len(truth), 1) for name, total in sums.items()}


def ssd(self: Any, targets: Targets, outputs: Any, anchors: list[Tensor], matches: list[Tensor]) -> Any:
    logits, deltas = outputs["cls_logits"], outputs["bbox_regression"]
    if not _fit(targets, logits, matches):
        return _MISFIT
    if not any(len(target["boxes"]) for target in targets):
        return "the batch has no ground-truth box"
    labels, rows = _truth(targets, torch.stack(matches), 0)
    matched, truth = rows >= 0, torch.cat([target["boxes"] for target in targets])[rows.flatten()]
    wanted = self.box_coder.encode_single(truth, torch.cat(anchors)).view(deltas.shape)
    deltas, wanted = (torch.where(matched[..., None], each, 0) for each in (deltas, wanted))
    regression = functional.smooth_l1_loss(deltas, wanted, reduction="sum")

    losses = functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view_as(
        labels
    )
    positive = labels > 0
    order = losses.detach().masked_fill(positive, -torch.inf).argsort(dim=1, descending=True)
    quota = self.neg_to_pos_ratio * positive.sum(dim=1, keepdim=True)
    # Where the negatives run out, the quota takes in positives, which then count twice.
    hard = torch.arange(order.shape[1], device=order.device) < quota
    classification = (
        torch.where(positive, losses, 0).sum() + torch.where(hard, losses.gather(1, order), 0).sum()
    )
    count = matched.sum().clamp_(min=1)
    return {"bbox_regression": regression / count, "classification": classification / count}


def shared_and_union(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor] | str:
    """The areas behind torchvision's IoU losses."""
    if not (tensors.alike(first, second) and are_boxes(first)):
        return "the boxes are not two [N, 4] tensors of one dtype"
    sides = first[:, 2:].minimum(second[:, 2:]) - first[:, :2].maximum(second[:, :2])
    every = torch.stack([sides.relu(), first[:, 2:] - first[:, :2], second[:, 2:] - second[:, :2]])
    shared, one, other = every[..., 0] * every[..., 1]
    return shared, one + other - shared
