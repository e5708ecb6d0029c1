"""Fast, exact RoI pooling, anchor and NMS ops for PyTorch. See docs/ops.md for their conventions."""

# ruff: noqa: E402

from pkgutil import extend_path

# In a checkout this folder hides the installed package, which is the one that holds the compiled core.
__path__ = extend_path(__path__, __name__)

from roiops import _launcher

_launcher.take_over()  # under `python -m roiops run` it does not return

from roiops import _onnx, _pickles  # noqa: F401 (`_onnx` registers the ONNX forms)
from roiops._adapters import patch, patch_mmcv, patch_torchvision
from roiops._ops.boxes.anchors import AnchorGenerator, base_anchors, grid_anchors
from roiops._ops.boxes.box_iou import box_iou
from roiops._ops.boxes.box_iou_rotated import box_iou_rotated
from roiops._ops.boxes.coding import decode_boxes, encode_boxes
from roiops._ops.boxes.match_boxes import match_boxes
from roiops._ops.deformable.deform_conv2d import DeformConv2d, deform_conv2d
from roiops._ops.deformable.ms_deform_attn import ms_deform_attn
from roiops._ops.nms.nms import batched_nms, nms, padded_nms
from roiops._ops.nms.nms_rotated import batched_nms_rotated, nms_rotated
from roiops._ops.nms.propose import propose
from roiops._ops.nms.select_detections import select_detections
from roiops._ops.nms.soft_nms import soft_nms
from roiops._ops.pooling.paste_masks import paste_masks
from roiops._ops.pooling.ps_roi import PSRoIAlign, PSRoIPool, ps_roi_align, ps_roi_pool
from roiops._ops.pooling.pyramid import (
    MultiScaleRoIAlign,
    pyramid_roi_align,
    pyramid_roi_align_rotated,
    pyramid_roi_pool,
)
from roiops._ops.pooling.roi_align import RoIAlign, roi_align
from roiops._ops.pooling.roi_align_rotated import RoIAlignRotated, roi_align_rotated
from roiops._ops.pooling.roi_pool import RoIPool, roi_pool

__version__ = "0.2.0"  # the build reads this line without importing the package, so it must stay a literal

# Type checkers need the names spelled out.
__all__ = [
    "AnchorGenerator", "DeformConv2d", "MultiScaleRoIAlign", "PSRoIAlign", "PSRoIPool", "RoIAlign",
    "RoIAlignRotated", "RoIPool", "base_anchors", "batched_nms", "batched_nms_rotated", "box_iou",
    "box_iou_rotated", "decode_boxes", "deform_conv2d", "encode_boxes", "grid_anchors", "match_boxes",
    "ms_deform_attn", "nms", "nms_rotated", "padded_nms", "paste_masks", "patch", "patch_mmcv",
    "patch_torchvision", "propose", "ps_roi_align", "ps_roi_pool", "pyramid_roi_align",
    "pyramid_roi_align_rotated", "pyramid_roi_pool", "roi_align", "roi_align_rotated", "roi_pool",
    "select_detections", "soft_nms",
]  # fmt: skip
_pickles.install(globals()[name] for name in __all__)
