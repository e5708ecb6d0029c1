"""New code for the parts of torchvision's detectors around the network. Importing this imports torchvision.

Each replacement has the parameters of torchvision's function, and returns None, before it has changed
anything, for a call that it leaves to the original. It reaches other parts as the original does, through
`self` or their module, so a user's own versions and hooks still run. Where it does a part's work itself, it
first asks `stock` whether that part is torchvision's. Nothing is stored on a model or cached on a device.
"""

import functools
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from types import CodeType
from typing import Any

from roiops._adapters import detours
from roiops._adapters.torchvision import serving
from roiops._adapters.torchvision.detection import (
    anchors,
    coding,
    detections,
    losses,
    masks,
    matching,
    proposals,
    sampling,
    stock,
    transform,
)

# By their names in `stock`.
REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "GeneralizedRCNNTransform.forward": transform.prepare,
    "GeneralizedRCNNTransform.postprocess": transform.restore,
    "AnchorGenerator.forward": anchors.grid,
    "DefaultBoxGenerator.forward": anchors.default_boxes,
    "BoxCoder.encode_single": coding.encode,
    "BoxCoder.decode_single": coding.decode,
    "BoxLinearCoder.decode": coding.decode_distances,
    "concat_box_prediction_layers": proposals.join_levels,
    "RegionProposalNetwork.forward": proposals.rpn,
    "RegionProposalNetwork.assign_targets_to_anchors": matching.rpn,
    "RegionProposalNetwork.compute_loss": losses.rpn,
    "RoIHeads.assign_targets_to_proposals": matching.rcnn,
    "RoIHeads.subsample": sampling.rcnn,
    "RoIHeads.postprocess_detections": detections.rcnn,
    "paste_masks_in_image": masks.paste,
    "RetinaNet.compute_loss": matching.retinanet,
    "RetinaNetClassificationHead.compute_loss": losses.retinanet,
    "RetinaNet.postprocess_detections": detections.retinanet,
    "FCOS.compute_loss": matching.fcos,
    "FCOSHead.compute_loss": losses.fcos,
    "FCOS.postprocess_detections": detections.fcos,
    "SSD.forward": matching.ssd,
    "SSD.compute_loss": losses.ssd,
    "SSD.postprocess_detections": detections.ssd,
    "_loss_inter_union": losses.shared_and_union,
}
originals: dict[str, Callable[..., Any]] = {}
eager = serving.eager


@functools.cache
def _detour(name: str, theirs: CodeType) -> CodeType:
    """Each function calls its own original, since torch.compile would recompile a shared caller for each."""
    names = ", ".join(theirs.co_varnames[: theirs.co_argcount])
    body = (
        f"from {__name__} import REPLACEMENTS, eager, originals; "
        f"ours = REPLACEMENTS[{name!r}]({names}) if eager() else None; "
        f"return originals[{name!r}]({names}) if ours is None else ours"
    )
    return detours.in_place_of(theirs, names, body)


def switch_on(changes: ExitStack) -> None:
    if unknown := stock.unknown():
        warnings.warn(
            f"roiops does not know this torchvision's code for {', '.join(unknown)}. It will run as it is",
            stacklevel=2,
        )
    for name in REPLACEMENTS:
        if stock.matches(function := stock.find(name), name):
            originals[name] = detours.copy_of(function)
            detours.swap(function, _detour(name, function.__code__), changes)
