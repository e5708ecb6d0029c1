"""The settings that the modules for pooling one map share."""

from torch import nn

from roiops._ops.arguments import IntPair
from roiops._runtime import checks

_SETTINGS = ("output_size", "spatial_scale", "sampling_ratio", "aligned")


class PoolingModule(nn.Module):
    def __init__(self, output_size: IntPair, spatial_scale: float) -> None:
        super().__init__()
        checks.require_number("spatial_scale", spatial_scale)
        self.output_size = output_size
        self.spatial_scale = float(spatial_scale)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)}" for name in _SETTINGS if hasattr(self, name))


class SamplingModule(PoolingModule):
    def __init__(self, output_size: IntPair, spatial_scale: float, sampling_ratio: int) -> None:
        super().__init__(output_size, spatial_scale)
        self.sampling_ratio = sampling_ratio
