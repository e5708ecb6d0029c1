"""Pooling from a feature pyramid, with each box's level chosen inside the op."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from roiops._ops.arguments import IntPair, RoIs, as_rois, int_pair
from roiops._ops.pooling import roi_align, roi_align_rotated, roi_pool
from roiops._ops.pooling.shared import LEVELS_GIVEN, check_sizes
from roiops._runtime import checks

torch.fx.wrap("as_rois")
torch.fx.wrap("int_pair")
torch.fx.wrap("select_levels")
torch.fx.wrap("infer_scales")


def pyramid_roi_align(
    features: list[Tensor],
    boxes: RoIs,
    output_size: IntPair,
    scales: list[float],
    sampling_ratio: int = -1,
    aligned: bool = False,
    canonical_scale: float = 224.0,
    canonical_level: int = 4,
) -> Tensor:
    """`roi_align`, each box from the level that suits its size.

    Args:
        features: up to 8 maps `[N, C, H, W]`, finest first, that differ only in `H` and `W`.
        scales: each level's `spatial_scale`.
        canonical_scale: a square box of this side goes to the level of stride `2 ** canonical_level`, and
            each doubling of the side moves it to twice the stride, as far as there are levels.

    Returns:
        `[K, C, height, width]`, in the order of `boxes`.
    """
    min_cells = _min_cells(features, canonical_scale, canonical_level)
    rois, size = as_rois(boxes, features[0]), int_pair(output_size)
    arguments = (features, rois, size, scales, min_cells, sampling_ratio, aligned)
    if torch.jit.is_scripting():
        return torch.ops.roiops.pyramid_roi_align(*arguments)
    return roi_align.pyramid_op(*arguments)


def pyramid_roi_align_rotated(
    features: list[Tensor],
    boxes: RoIs,
    output_size: IntPair,
    scales: list[float],
    sampling_ratio: int = -1,
    canonical_scale: float = 224.0,
    canonical_level: int = 4,
) -> Tensor:
    """`roi_align_rotated`, each box from the level that suits its `w * h`, as in `pyramid_roi_align`."""
    min_cells = _min_cells(features, canonical_scale, canonical_level)
    rois, size = as_rois(boxes, features[0], 5), int_pair(output_size)
    arguments = (features, rois, size, scales, min_cells, sampling_ratio)
    if torch.jit.is_scripting():
        return torch.ops.roiops.pyramid_roi_align_rotated(*arguments)
    return roi_align_rotated.pyramid_op(*arguments)


def pyramid_roi_pool(
    features: list[Tensor],
    boxes: RoIs,
    output_size: IntPair,
    scales: list[float],
    canonical_scale: float = 224.0,
    canonical_level: int = 4,
) -> Tensor:
    """`roi_pool`, each box from the level that suits its size. The arguments are `pyramid_roi_align`'s."""
    min_cells = _min_cells(features, canonical_scale, canonical_level)
    rois, size = as_rois(boxes, features[0]), int_pair(output_size)
    if torch.jit.is_scripting():
        return torch.ops.roiops.pyramid_roi_pool(features, rois, size, scales, min_cells)
    return roi_pool.pyramid_op(features, rois, size, scales, min_cells)


class MultiScaleRoIAlign(nn.Module):
    """`pyramid_roi_align` with the constructor and call of torchvision's module of this name.

    The strides are worked out on every call, from the sizes of the maps and the images.

    Args:
        featmap_names: the keys of the maps to pool from. They are taken in the order of the feature dict.
    """

    def __init__(
        self,
        featmap_names: Sequence[str],
        output_size: IntPair,
        sampling_ratio: int,
        *,
        canonical_scale: int = 224,
        canonical_level: int = 4,
    ) -> None:
        super().__init__()
        height, width = int_pair(output_size)
        self.featmap_names = list(featmap_names)
        self.output_size = (height, width)
        self.sampling_ratio = sampling_ratio
        self.canonical_scale = canonical_scale
        self.canonical_level = canonical_level

    def forward(
        self, x: dict[str, Tensor], boxes: list[Tensor], image_shapes: list[tuple[int, int]]
    ) -> Tensor:
        """Pool `boxes`, one `[L, 4]` per image. `image_shapes` are heights and widths before padding."""
        features = select_levels(x, self.featmap_names)
        scales, ratio = infer_scales(features, image_shapes), self.sampling_ratio
        canonical = (float(self.canonical_scale), self.canonical_level)
        return pyramid_roi_align(features, boxes, self.output_size, scales, ratio, False, *canonical)

    def extra_repr(self) -> str:
        names = ("featmap_names", "output_size", "sampling_ratio")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


def select_levels(maps: dict[str, Tensor], names: list[str]) -> list[Tensor]:
    """The named maps, in the dtype of the first: autocast may give the levels different ones."""
    for name in names:
        if name not in maps:
            raise ValueError(f"featmap_names must be among the features {list(maps.keys())}, got {names}")
    levels: list[Tensor] = []
    for name, level in maps.items():
        if name in names:
            if not torch.jit.is_scripting():
                _check_before_cast(level, levels)
            levels.append(level.to(levels[0].dtype) if len(levels) > 0 else level)
    return levels


def _check_before_cast(level: Tensor, earlier: list[Tensor]) -> None:
    checks.require_storage(level)
    if earlier and level.dtype != earlier[0].dtype and level.dim() == 4 and not torch.compiler.is_compiling():
        check_sizes([level.shape], 0)


def infer_scales(features: list[Tensor], image_shapes: list[tuple[int, int]]) -> list[float]:
    """Each level's scale, a power of two. It goes by the longer side, which padding distorts least."""
    if len(image_shapes) == 0 or len(features) == 0:
        raise ValueError(f"needs image_shapes and features, got {len(image_shapes)} and {len(features)}")
    pixels = 0
    for shape in image_shapes:
        pixels = max(pixels, max(shape[0], shape[1]))
    cells = [max(level.shape[-2], level.shape[-1]) for level in features]
    if torch.jit.is_tracing():  # sizes are tensors then, and the scales become constants in any case
        pixels, cells = int(pixels), [int(count) for count in cells]
    stride = _nearest_power_of_two(pixels, cells[0])
    # Detectors pad images to a multiple of 32, which can make a tiny one look twice as finely sampled.
    # With `&` this is one condition to compiled code, where `and` would recompile whenever a part changed.
    whole = int(stride)
    if (
        (pixels < 96)
        & (len(cells) > 1)
        & (cells[0] * whole < pixels)
        & (2 * whole * cells[0] == (pixels + 31) // 32 * 32)
    ):
        stride *= 2
    scales = [1 / stride]
    for level in range(1, len(cells)):
        scales.append(scales[-1] / max(_nearest_power_of_two(cells[level - 1], cells[level]), 2.0))
    return scales


def _nearest_power_of_two(numerator: int, denominator: int) -> float:
    """To their ratio. It only compares them, so that compiled code can leave sizes dynamic."""
    up, down = 1, 1
    while denominator > 0 and 1000 * numerator > 1414 * up * denominator:
        up *= 2
    while numerator > 0 and 1000 * denominator > 1414 * down * numerator:
        down *= 2
    return up / down


def _min_cells(features: list[Tensor], canonical_scale: float, canonical_level: int) -> float:
    """How many cells across a box must be on a level to be pooled from it."""
    if not torch.jit.is_scripting():
        _require_types(features, canonical_scale, canonical_level)
    return canonical_scale / 2.0**canonical_level


def _require_types(features: list[Tensor], canonical_scale: float, canonical_level: int) -> None:
    if not isinstance(features, torch.fx.Proxy):
        if not isinstance(features, (list, tuple)):
            raise TypeError(f"features must be a list of tensors, got {type(features).__name__}")
        if not features:
            raise ValueError("features must hold at least one map, got none")
        for index, level in enumerate(features):
            checks.require_tensor(f"features[{index}]", level)
    checks.require_number("canonical_scale", canonical_scale)
    if type(canonical_scale) is float and canonical_scale == LEVELS_GIVEN:
        raise ValueError(f"canonical_scale must be positive, got {canonical_scale}")
    checks.require_integer("canonical_level", canonical_level)
