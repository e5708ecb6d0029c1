"""Each op in plain PyTorch: slow, short and independent of the kernels, to test them against.

They take the arguments of their namesakes, and check none of them.
"""

from roiops.reference._boxes import box_iou, decode_boxes, encode_boxes, grid_anchors, match_boxes
from roiops.reference._masks import paste_masks
from roiops.reference._nms import batched_nms, nms, padded_nms, propose
from roiops.reference._pooling import pyramid_roi_align, pyramid_roi_pool, roi_align, roi_pool
from roiops.reference._ps_roi import ps_roi_align, ps_roi_pool
from roiops.reference._rotated import batched_nms_rotated, box_iou_rotated, nms_rotated
from roiops.reference._rotated_pooling import pyramid_roi_align_rotated, roi_align_rotated
from roiops.reference._select_detections import select_detections
from roiops.reference._soft_nms import soft_nms

__all__ = [
    "batched_nms",
    "batched_nms_rotated",
    "box_iou",
    "box_iou_rotated",
    "decode_boxes",
    "encode_boxes",
    "grid_anchors",
    "match_boxes",
    "nms",
    "nms_rotated",
    "padded_nms",
    "paste_masks",
    "propose",
    "ps_roi_align",
    "ps_roi_pool",
    "pyramid_roi_align",
    "pyramid_roi_align_rotated",
    "pyramid_roi_pool",
    "roi_align",
    "roi_align_rotated",
    "roi_pool",
    "select_detections",
    "soft_nms",
]
