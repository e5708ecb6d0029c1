"""The settings of a model, which its file stores, and of a training run."""

import math
from dataclasses import dataclass

STRIDE = 16
MIN_SHOWN_SCORE = 0.5  # the default cut for detections that are shown to a person


@dataclass(frozen=True)
class ModelConfig:
    """All that is needed to rebuild a model. Lengths are in pixels of the resized image."""

    classes: tuple[str, ...]  # label i is classes[i - 1]; 0 is the background
    trunk: str = "resnet18.tv_in1k"
    min_size: int = 600
    max_size: int = 1000
    anchor_sizes: tuple[float, ...] = (128.0, 256.0, 512.0)
    aspect_ratios: tuple[float, ...] = (0.5, 1.0, 2.0)
    rpn_width: int = 128
    rpn_iou: tuple[float, float] = (0.3, 0.5)  # background below the first, object from the second
    rpn_samples: int = 256
    train_proposals: tuple[int, int] = (2000, 300)  # before and after NMS
    test_proposals: tuple[int, int] = (6000, 300)
    proposal_nms: float = 0.7
    pool_size: int = 7
    head_width: int = 256
    head_iou: float = 0.5
    head_samples: int = 64
    score_threshold: float = 0.01
    detection_nms: float = 0.4
    max_detections: int = 100

    def __post_init__(self) -> None:
        names = self.classes
        if isinstance(names, str) or not names or not all(isinstance(name, str) for name in names):
            raise ValueError(f"classes must be one or more names, got {names!r}")
        if not 0 < self.min_size <= self.max_size < math.inf:
            raise ValueError(f"need 0 < min_size <= max_size, got {self.min_size} and {self.max_size}")
        # timm reads "hf-hub:..." and "local-dir:..." as places to fetch a configuration from.
        if ":" in self.trunk or "/" in self.trunk:
            raise ValueError(f"trunk must be a timm model name such as resnet18.tv_in1k, got {self.trunk!r}")


@dataclass(frozen=True)
class TrainConfig:
    """The schedule and the augmentation. Warm-up and decay both scale with `steps`."""

    steps: int = 2000
    batch_size: int = 1
    learning_rate: float = 1e-3
    trunk_rate: float = 0.2  # the trunk's share of the learning rate
    weight_decay: float = 0.05
    warmup: float = 0.05  # share of the steps
    max_gradient_norm: float = 5.0
    window: int = 320  # side of a training crop, which grows to hold a larger object
    scale_jitter: float = 1.25
    colour_jitter: float = 0.2
    seed: int = 0
