"""`SingleRoIExtractor` and `RotatedSingleRoIExtractor` as one pyramid op.

The extractor still chooses each RoI's level, since it does so in the features' dtype, which may be half.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from roiops._adapters.mmcv.conventions import rotated_rois, working
from roiops._adapters.serving import together
from roiops._ops.pooling import roi_align, roi_align_rotated
from roiops._ops.pooling.shared import LEVELS_GIVEN
from roiops._runtime import native, torch_private

_SETTINGS = ("output_size", "sampling_ratio", "aligned", "pool_mode", "use_torchvision", "clockwise")
_OFF_THE_MAP = -1e6
_MISFIT = "the RoI layers have hooks or parameters, or the levels differ in more than their strides"


def upright(self: Any, feats: Sequence[Tensor], rois: Tensor, roi_scale_factor: Any) -> Tensor | str:
    if not _fits(self, feats, rois, 5):
        return _MISFIT
    if (layer := self.roi_layers[0]).pool_mode != "avg" or layer.use_torchvision:
        return 'the RoI layers have pool_mode="max" or use_torchvision=True'
    rois = _with_levels(self, feats, rois, roi_scale_factor)
    return roi_align.pyramid_op(list(feats), rois, *_settings(self, len(feats)), bool(layer.aligned))


def rotated(self: Any, feats: Sequence[Tensor], rois: Tensor, roi_scale_factor: Any) -> Tensor | str:
    if not _fits(self, feats, rois, 6):
        return _MISFIT
    if not (layer := self.roi_layers[0]).aligned:
        return "the RoI layers have aligned=False"
    rois = rotated_rois(_with_levels(self, feats, rois, roi_scale_factor), layer.clockwise)
    return roi_align_rotated.pyramid_op(list(feats), rois, *_settings(self, len(feats)))


def _settings(extractor: Any, levels: int) -> tuple[Any, ...]:
    layers = list(extractor.roi_layers)[:levels]
    scales = [layer.spatial_scale for layer in layers]
    return list(layers[0].output_size), scales, LEVELS_GIVEN, layers[0].sampling_ratio


def _with_levels(extractor: Any, feats: Sequence[Tensor], rois: Tensor, scale_factor: Any) -> Tensor:
    """RoIs whose first column holds the level too. One that is given no level gets a row of zeros."""
    rois = rois.type_as(feats[0])
    if len(feats) == 1:
        return torch.cat([working(rois[:, :1]) * native.core.max_levels, working(rois[:, 1:])], dim=1)
    levels = extractor.map_roi_levels(rois, len(feats))[:, None]
    rois = working(rois if scale_factor is None else extractor.roi_rescale(rois, scale_factor))
    nearest = levels.clamp(0, len(feats) - 1).long()
    boxes = torch.where(nearest == levels, rois[:, 1:], _OFF_THE_MAP)
    return torch.cat([torch.add(nearest, rois[:, :1], alpha=native.core.max_levels), boxes], dim=1)


def _fits(extractor: Any, feats: Any, rois: Tensor, columns: int) -> bool:
    """Whether the levels differ only in their strides."""
    layers = list(extractor.roi_layers)
    return (
        isinstance(feats, (list, tuple))
        and 1 <= len(feats) <= min(len(layers), native.core.max_levels)
        and together(rois, *feats)
        and rois.shape[1:] == (columns,)
        and next(extractor.parameters(), None) is None  # which the original ties into the graph
        and all(
            not torch_private.has_hooks(layer)
            and all(getattr(layer, name, None) == getattr(layers[0], name, None) for name in _SETTINGS)
            and (level.dtype, level.shape[:2]) == (feats[0].dtype, (len(feats[0]), extractor.out_channels))
            for layer, level in zip(layers, feats, strict=False)
        )
    )
