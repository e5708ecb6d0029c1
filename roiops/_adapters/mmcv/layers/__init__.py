"""Replaces whole layers above `mmcv._ext` with fused ops. Classes and registries stay as they are."""

from roiops._adapters.mmcv.layers import assigner, extractors, suppression
from roiops._adapters.replacement import Function

_EXTRACTORS = "models.roi_heads.roi_extractors"
_LEFT_TO_EXTRACTORS = ("self.map_roi_levels", "self.roi_rescale")

TABLE = [
    Function(
        f"{suppression.MODULE}:batched_nms",
        suppression.batched_nms,
        absorbs={  # it finds these by `eval`
            "nms": "mmengine.utils.misc:nms",
            "nms.__wrapped__": f"{suppression.MODULE}:nms",
            "soft_nms": "mmengine.utils.misc:soft_nms",
            "soft_nms.__wrapped__": f"{suppression.MODULE}:soft_nms",
            "nms_rotated": f"{suppression.MODULE}:nms_rotated",
        },
    ),
    Function(
        f"{assigner.MODULE}:MaxIoUAssigner.assign",
        assigner.assign,
        absorbs={"self.iou_calculator.__call__": f"{assigner.CALCULATORS}:BboxOverlaps2D.__call__"},
        leaves=("perm_repeat_bboxes",),
        eager=True,
    ),
    Function(
        f"mmdet.{_EXTRACTORS}.single_level_roi_extractor:SingleRoIExtractor.forward",
        extractors.upright,
        absorbs={"self.roi_layers.*.forward": "mmcv.ops.roi_align:RoIAlign.forward"},
        leaves=_LEFT_TO_EXTRACTORS,
    ),
    Function(
        f"mmrotate.{_EXTRACTORS}.rotate_single_level_roi_extractor:RotatedSingleRoIExtractor.forward",
        extractors.rotated,
        absorbs={"self.roi_layers.*.forward": "mmcv.ops.roi_align_rotated:RoIAlignRotated.forward"},
        leaves=_LEFT_TO_EXTRACTORS,
    ),
]
