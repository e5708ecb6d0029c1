"""The settings of a training run, which its checkpoint stores.

A setting that a checkpoint lacks takes its default, so each default must mean what runs did before that
setting existed. Newer behaviour comes from a preset.
"""

import math
from dataclasses import dataclass
from typing import Any

METHODS = ("joint", "alternating", "fast")


@dataclass(frozen=True)
class TrainConfig:
    """The schedule and the augmentation. Warm-up and decay both scale with `steps`."""

    steps: int = 1500
    method: str = "joint"
    batch_size: int = 1  # per process
    optimizer: str = "adamw"  # with a cosine decay, or "sgd" with one tenfold drop
    learning_rate: float = 1e-3
    trunk_rate: float = 0.2  # the backbone's share of the learning rate
    weight_decay: float = 0.05
    warmup: float = 0.05  # share of the steps
    max_gradient_norm: float = 5.0
    window: int = 320  # side of a training crop, which grows to hold a larger object; 0 for whole images
    flips: bool = True  # whether half of the crops are mirrored
    scale_jitter: float = 1.25
    colour_jitter: float = 0.2
    seed: int = 0
    amp: bool = False
    checkpoint_every: int = 100
    averaging: float = 0.0  # the decay per step of a moving average that stands for the weights; 0 for none
    scoring: float = 0.0  # the cost of scoring `val` along the way, as a share of the steps'; 0 for none

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise ValueError(f"method must be one of {METHODS}, got {self.method!r}")
        if self.method == "alternating" and self.steps < 4:
            raise ValueError(f"alternating training has four stages, so it needs 4 steps, got {self.steps}")
        if not 0 <= self.averaging < 1:
            raise ValueError(f"averaging must be at least 0 and below 1, got {self.averaging}")


# Where `rcnn train` departs from the defaults above.
DEFAULT_TRAINING: dict[str, Any] = {"steps": 2500, "trunk_rate": 0.35, "scoring": 0.05}
# And for a backbone with a fixed stride-32 stage, whose input must not drift far from what it was trained on.
DEEP_TRAINING: dict[str, Any] = {"trunk_rate": 0.1, "scale_jitter": 1.4}
# The published settings, where they differ from the defaults above.
PAPER_TRAINING: dict[str, Any] = {
    "steps": 70_000,
    "optimizer": "sgd",
    "trunk_rate": 1.0,
    "weight_decay": 0.0005,
    "warmup": 0.0,
    "max_gradient_norm": math.inf,
    "window": 0,
    "scale_jitter": 1.0,
    "colour_jitter": 0.0,
    "checkpoint_every": 2000,
}
