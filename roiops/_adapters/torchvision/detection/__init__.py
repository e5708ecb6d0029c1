"""Replacements for the parts of torchvision's detectors around the network.

Each reaches the parts that it does not absorb as the original does, through `self` or their module, so a
user's own versions and hooks still run. Nothing is stored on a model or cached on a device. Small values such
as image sizes are copied to a GPU from pinned memory on each call, which needs no synchronisation.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from roiops._adapters.replacement import Function
from roiops._adapters.torchvision.detection import (
    anchors,
    coding,
    detections,
    losses,
    masks,
    matching,
    proposals,
    sampling,
    transform,
)  # fmt: skip

_MODELS = "torchvision.models.detection"
_MATCHER = {"self.proposal_matcher.__call__": f"{_MODELS}._utils:Matcher.__call__"}
_SSD_MATCHER = {"self.proposal_matcher.__call__": f"{_MODELS}._utils:SSDMatcher.__call__"}
_SIMILARITY = {"self.box_similarity": "torchvision.ops.boxes:box_iou"}
_SAMPLER = {"self.fg_bg_sampler.__call__": f"{_MODELS}._utils:BalancedPositiveNegativeSampler.__call__"}


def _coder(kind: str, *methods: str) -> dict[str, str]:
    return {f"self.box_coder.{method}": f"{_MODELS}._utils:{kind}.{method}" for method in methods}


def _row(name: str, ours: Callable[..., Any], absorbs: Any = (), leaves: str = "") -> Function:
    return Function(f"{_MODELS}.{name}", ours, dict(absorbs), tuple(leaves.split()), eager=True)


TABLE = [
    _row("transform:GeneralizedRCNNTransform.forward", transform.prepare),
    _row("transform:GeneralizedRCNNTransform.postprocess", transform.restore, leaves="paste_masks_in_image"),
    _row("anchor_utils:AnchorGenerator.forward", anchors.grid),
    _row("anchor_utils:DefaultBoxGenerator.forward", anchors.default_boxes),
    _row("_utils:BoxCoder.encode_single", coding.encode),
    _row("_utils:BoxCoder.decode_single", coding.decode),
    _row("_utils:BoxLinearCoder.decode", coding.decode_distances),
    _row("rpn:concat_box_prediction_layers", proposals.join_levels),
    _row(
        "rpn:RegionProposalNetwork.forward",
        proposals.rpn,
        _coder("BoxCoder", "decode"),
        leaves="concat_box_prediction_layers self.assign_targets_to_anchors self.compute_loss",
    ),
    _row("rpn:RegionProposalNetwork.assign_targets_to_anchors", matching.rpn, _MATCHER | _SIMILARITY),
    _row("rpn:RegionProposalNetwork.compute_loss", losses.rpn, _SAMPLER),
    _row("roi_heads:RoIHeads.assign_targets_to_proposals", matching.rcnn, _MATCHER),
    _row("roi_heads:RoIHeads.subsample", sampling.rcnn, _SAMPLER),
    _row("roi_heads:RoIHeads.postprocess_detections", detections.rcnn, _coder("BoxCoder", "decode")),
    _row("roi_heads:paste_masks_in_image", masks.paste),
    _row("retinanet:RetinaNet.compute_loss", matching.retinanet, _MATCHER),
    _row("retinanet:RetinaNetClassificationHead.compute_loss", losses.retinanet),
    _row(
        "retinanet:RetinaNet.postprocess_detections",
        partial(detections.dense, fcos=False),
        _coder("BoxCoder", "decode_single"),
    ),
    _row("fcos:FCOS.compute_loss", matching.fcos),
    _row(
        "fcos:FCOSHead.compute_loss",
        losses.fcos,
        _coder("BoxLinearCoder", "encode", "decode"),
        leaves="generalized_box_iou_loss",
    ),
    _row(
        "fcos:FCOS.postprocess_detections",
        partial(detections.dense, fcos=True),
        _coder("BoxLinearCoder", "decode"),
    ),
    _row(
        "ssd:SSD.forward",
        matching.ssd,
        _SSD_MATCHER,
        leaves="self.compute_loss self.postprocess_detections self.eager_outputs",
    ),
    _row("ssd:SSD.compute_loss", losses.ssd, _coder("BoxCoder", "encode_single")),
    _row("ssd:SSD.postprocess_detections", detections.ssd, _coder("BoxCoder", "decode_single")),
    Function("torchvision.ops._utils:_loss_inter_union", losses.shared_and_union, eager=True),
]
