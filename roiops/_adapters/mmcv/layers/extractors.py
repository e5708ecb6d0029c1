"""`SingleRoIExtractor` and `RotatedSingleRoIExtractor` as one pyramid op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from roiops._adapters.mmcv.conventions import in_degrees, plain
from roiops._adapters.mmcv.layers.stock import has_stock_method, is_stock
from roiops._ops.pooling.pyramid import pyramid_roi_align, pyramid_roi_align_rotated
from roiops._runtime import native

UPRIGHT = "mmdet.models.roi_heads.roi_extractors.single_level_roi_extractor"
ROTATED = "mmrotate.models.roi_heads.roi_extractors.rotate_single_level_roi_extractor"
_SETTINGS = ("output_size", "sampling_ratio", "aligned", "pool_mode", "use_torchvision", "clockwise")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def upright(self: Any, feats: Sequence[Tensor], rois: Tensor, roi_scale_factor: Any = None) -> Tensor | None:
    if roi_scale_factor is not None or not _fits(
        self, feats, rois, UPRIGHT, "mmcv.ops.roi_align", "RoIAlign"
    ):
        return None
    layer = self.roi_layers[0]
    if layer.pool_mode != "avg" or layer.use_torchvision:
        return None
    options = _options(self, len(feats))
    return pyramid_roi_align(list(feats), rois, aligned=bool(layer.aligned), **options)


def rotated(self: Any, feats: Sequence[Tensor], rois: Tensor, roi_scale_factor: Any = None) -> Tensor | None:
    kind = "mmcv.ops.roi_align_rotated", "RoIAlignRotated"
    if roi_scale_factor is not None or not _fits(self, feats, rois, ROTATED, *kind):
        return None
    layer = self.roi_layers[0]
    if not layer.aligned:
        return None
    boxes = in_degrees(rois.to(feats[0].dtype), layer.clockwise)
    return pyramid_roi_align_rotated(list(feats), boxes, **_options(self, len(feats)))


def _options(extractor: Any, levels: int) -> dict[str, Any]:
    first = extractor.roi_layers[0]
    return {
        "output_size": first.output_size,
        "scales": [first.spatial_scale / 2**level for level in range(levels)],
        "sampling_ratio": first.sampling_ratio,
        "canonical_scale": extractor.finest_scale * first.spatial_scale,
        "canonical_level": 0,
    }


def _fits(extractor: Any, feats: Any, rois: Tensor, module: str, layer_module: str, layer_name: str) -> bool:
    """Whether the levels differ only in strides that double, and we would choose the same one for each RoI.

    With half-precision features we would not: MMDetection then works the areas out in half precision too.
    """
    layers = list(extractor.roi_layers)
    if not (
        isinstance(feats, (list, tuple))
        and 1 <= len(feats) <= min(len(layers), native.core.max_levels)
        and plain(rois, *feats)
        and rois.dim() == 2
        and feats[0].dtype in (torch.float32, torch.float64)
        and has_stock_method(extractor, module, "map_roi_levels")
        and extractor.finest_scale > 0
        and next(extractor.parameters(), None) is None  # which the original ties into the graph
    ):
        return False
    first, shape = layers[0], (len(feats[0]), extractor.out_channels)
    return all(
        is_stock(layer, layer_module, layer_name)
        and has_stock_method(layer, layer_module, "forward")
        and not any(getattr(layer, hooks, None) for hooks in _HOOKS)
        and all(vars(layer).get(name) == vars(first).get(name) for name in _SETTINGS)
        and layer.spatial_scale * 2**level == first.spatial_scale
        and (feature.dtype, feature.shape[:2]) == (feats[0].dtype, shape)
        for level, (layer, feature) in enumerate(zip(layers, feats, strict=False))
    )
