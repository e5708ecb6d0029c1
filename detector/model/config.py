"""The settings of a model, which its file stores.

A setting that a file lacks takes its default, so each default must mean what models did before that setting
existed. Newer behaviour comes from a preset.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from detector.model.inputs import InputConfig

MIN_SHOWN_SCORE = 0.5  # the default cut for detections that are shown to a person
FEW_CLASSES = 5  # with more, each has too few examples for a box regressor of its own
POOLERS = ("max", "align")
DEFAULT_PROBE = "mobilenetv3_large_100.ra_in1k"


@dataclass(frozen=True)
class ModelConfig:
    """All that is needed to rebuild a model. Lengths are in pixels of the resized image."""

    classes: tuple[str, ...]  # label i is classes[i - 1]; 0 is the background
    category_ids: tuple[int, ...] = ()  # the data set's own id of each class, if it has ids
    has_rpn: bool = True  # false for Fast R-CNN
    trunk: str = "resnet18.tv_in1k"
    trunk_strides: tuple[int, ...] = (16,)  # of the stages that make the map, as far as the backbone has them
    merged_width: int = 128  # the map's channels, if several stages make it
    fixed_stride: int = 4  # a pretrained backbone is fixed up to the stage with this stride
    min_size: int = 600
    max_size: int = 1000
    anchor_sizes: tuple[float, ...] = (128.0, 256.0, 512.0)
    aspect_ratios: tuple[float, ...] = (0.5, 1.0, 2.0)
    anchor_convention: str = "torchvision"
    rpn_width: int = 128
    rpn_iou: tuple[float, float] = (0.3, 0.5)  # background below the first, object from the second
    rpn_samples: int = 256
    edge_anchors: bool = False  # whether anchors that cross the image's edge are trained
    train_proposals: tuple[int, int] = (2000, 300)  # before and after NMS
    test_proposals: tuple[int, int] = (6000, 300)
    proposal_nms: float = 0.7
    pooler: str = "max"
    pool_size: int = 7
    pool_margin: float = 0.0  # with RoIAlign: the context on each side of a RoI, as a share of its size
    deltas_from_cells: bool = True  # with max pooling: from the cells that it read, not from the RoI
    head_width: int = 256
    head_ranks: tuple[int, ...] = ()  # of fc6 and fc7, once they are factored
    class_agnostic_boxes: bool = False  # whether all classes share one box regressor
    mirror_classifier: bool = False  # whether mirrored training images have a class layer of their own
    head_dropout: float = 0.0
    head_iou: tuple[float, float] = (0.0, 0.5)  # background from the first, object from the second
    head_samples: int = 64
    head_foreground: float = 0.25  # the most of those samples that are objects
    jittered_boxes: int = 0  # displaced copies of each true box that join the proposals in training
    iou_loss: bool = False  # for the head's boxes, in place of smooth L1
    head_passes: int = 1  # at test time; each later one takes the boxes of the one before as its RoIs
    mean_scores: bool = False  # whether a score is the mean over those passes, and not the last one's
    probe: str = ""  # the timm model of a linear probe that helps to name the objects, if there is one
    probe_zoom: int = 0  # the factor by which it enlarges its input; 0 until it is fitted, and it is not run
    head_weight: float = 1.0  # of the head's class logits, beside the probe's
    balance_classes: bool = True  # among the sampled objects
    score_threshold: float = 0.01
    detection_nms: float = 0.4
    voting_iou: float | None = None  # from which the boxes that NMS dropped have a say in the one it kept
    max_detections: int = 100
    thresholds: tuple[float, ...] = ()  # the score from which each class is reported, if they were fitted
    cross_class_nms: float | None = None  # the IoU from which boxes of two classes are reported as one
    inputs: InputConfig = InputConfig()  # noqa: RUF009, it is frozen

    def __post_init__(self) -> None:
        names = self.classes
        if isinstance(names, str) or not names or not all(isinstance(name, str) for name in names):
            raise ValueError(f"classes must be one or more names, got {names!r}")
        if len(self.category_ids) not in (0, len(names)):
            raise ValueError(f"need no category_ids or one per class, got {self.category_ids}")
        if len(self.thresholds) not in (0, len(names)) or not all(0 <= t <= 1 for t in self.thresholds):
            raise ValueError(f"need no thresholds or one from 0 to 1 per class, got {self.thresholds}")
        if self.pooler not in POOLERS:
            raise ValueError(f"pooler must be one of {POOLERS}, got {self.pooler!r}")
        if 16 not in self.trunk_strides or not set(self.trunk_strides) <= {4, 8, 16, 32}:
            raise ValueError(f"trunk_strides must be 16 and any of 4, 8 and 32, got {self.trunk_strides}")
        if self.head_passes < 1:
            raise ValueError(f"head_passes must be at least 1, got {self.head_passes}")
        if len(self.head_ranks) not in (0, 2) or any(rank < 1 for rank in self.head_ranks):
            raise ValueError(f"head_ranks must be empty or two positive ranks, got {self.head_ranks}")
        if not 0 < self.min_size <= self.max_size < math.inf:
            raise ValueError(f"need 0 < min_size <= max_size, got {self.min_size} and {self.max_size}")
        # timm reads "hf-hub:..." and "local-dir:..." as places to fetch a configuration from.
        for part, name in (("trunk", self.trunk), ("probe", self.probe)):
            if ":" in name or "/" in name:
                raise ValueError(f"{part} must be a timm model name such as resnet18.tv_in1k, got {name!r}")
        if self.probe_zoom not in ((0, 1, 2) if self.probe else (0,)):
            raise ValueError(f"probe_zoom must be 0 or, with a probe, 1 or 2, got {self.probe_zoom}")

    @classmethod
    def default(cls, classes: Sequence[str], **settings: Any) -> "ModelConfig":
        """The network that `rcnn train` starts from before it fits the scale and the anchors to the data."""
        shared: dict[str, Any] = {"class_agnostic_boxes": len(classes) > FEW_CLASSES}
        return cls(_names(classes), **DEFAULT_MODEL | shared | settings)

    @classmethod
    def paper(cls, classes: Sequence[str], **settings: Any) -> "ModelConfig":
        """The published VGG16 network."""
        return cls(_names(classes), **PAPER_MODEL | settings)

    @property
    def min_scores(self) -> tuple[float, ...]:
        """The score from which each class is reported."""
        return self.thresholds or (MIN_SHOWN_SCORE,) * len(self.classes)


def _names(classes: Sequence[str]) -> Any:
    return classes if isinstance(classes, str) else tuple(classes)  # a lone string is refused later


# Where `rcnn train` departs from the defaults above.
DEFAULT_MODEL: dict[str, Any] = {
    "trunk_strides": (8, 16),
    "edge_anchors": True,
    "pooler": "align",
    "pool_margin": 0.125,
    "head_samples": 96,
    "head_foreground": 0.5,
    "jittered_boxes": 4,
    "iou_loss": True,
    "mirror_classifier": True,
    "head_passes": 2,
    "mean_scores": True,
    "detection_nms": 0.5,
    "voting_iou": 0.7,
}
# And for objects that fill much of their images, which only a deeper stage sees whole. Their first
# pass is too rough to average with.
LARGE_OBJECTS_MODEL: dict[str, Any] = {"trunk_strides": (8, 16, 32), "mean_scores": False, "voting_iou": None}
# The published settings, where they differ from the defaults above.
PAPER_MODEL: dict[str, Any] = {
    "trunk": "vgg16.tv_in1k",
    "fixed_stride": 2,
    "anchor_convention": "caffe",
    "rpn_width": 512,
    "rpn_iou": (0.3, 0.7),
    "train_proposals": (12000, 2000),
    "deltas_from_cells": False,
    "head_width": 4096,
    "head_dropout": 0.5,
    "head_samples": 128,
    "balance_classes": False,
    "score_threshold": 0.05,
    "detection_nms": 0.3,
}
