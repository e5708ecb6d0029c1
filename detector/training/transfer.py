"""Continuing from a trained model: what it keeps on new data, and how its weights are carried over."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from detector.data import Dataset
from detector.model.config import ModelConfig
from detector.model.probe import Probe
from detector.model.rcnn import RCNN, build_model
from detector.training.anchors import fit_anchors
from detector.training.sizing import fit_scale, training_scale
from roiops import box_iou

NEAR_SCALE = 1.5  # a scale within this factor of the fitted one serves as well
TOLERATED = 0.1  # the share of objects that fitted anchors may cover beyond the model's own


def continued_config(
    old: ModelConfig, dataset: Dataset, min_size: int | None = None, mirror_classifier: bool = True
) -> ModelConfig:
    """`old` with the data's classes and intensity, and another scale or other anchors if its own fail."""
    base = replace(
        old,
        classes=dataset.classes,
        category_ids=(),
        mirror_classifier=mirror_classifier,
        probe_zoom=0,
        thresholds=(),
        cross_class_nms=None,
    )
    config = fresh = replace(base, **fit_scale(dataset, min_size))
    if not min_size:
        needed = _covered(dataset, replace(fresh, **fit_anchors(dataset, fresh))) - TOLERATED
        # Its scale is the size that it brings images to or, for fields of another size, its factor.
        ways: list[dict[str, Any]] = (
            [] if old.inputs.fixed_scale else [fit_scale(dataset, old.min_size) | {"max_size": old.max_size}]
        )
        ways += [fit_scale(dataset, scale=old.inputs.scale)] if old.inputs.scale else []
        kept = [replace(base, **way) for way in ways]
        serving = [way for way in kept if _covered(dataset, way) >= needed]
        near = [way for way in kept if 1 / NEAR_SCALE <= way.min_size / fresh.min_size <= NEAR_SCALE]
        config = [*serving, *near, fresh][0]
    fitted = replace(config, **fit_anchors(dataset, config))
    if _covered(dataset, config) >= _covered(dataset, fitted) - TOLERATED:
        fitted = replace(fitted, anchor_sizes=old.anchor_sizes, aspect_ratios=old.aspect_ratios)
    proposals = max(old.test_proposals, fitted.test_proposals) if old.has_rpn else old.test_proposals
    return replace(
        fitted,
        max_detections=max(old.max_detections, fitted.max_detections),
        test_proposals=proposals,
    )


def _covered(dataset: Dataset, config: ModelConfig) -> float:
    """The share of a class's boxes that some anchor, laid on them, overlaps by half; for the worst class."""
    shapes = [(size / r**0.5, size * r**0.5) for size in config.anchor_sizes for r in config.aspect_ratios]
    anchors = torch.tensor([(0, 0, *shape) for shape in shapes])
    boxes = np.concatenate([s.boxes[~s.ignored] * training_scale(config, s) for s in dataset.samples])
    names = np.concatenate([np.array(s.names, str)[~s.ignored] for s in dataset.samples])
    at_origin = torch.from_numpy(boxes - np.tile(boxes[:, :2], 2)).float()
    missed = (box_iou(at_origin, anchors).amax(dim=1) < 0.5).numpy()
    # A class of a few boxes, often a mistyped name, is too little to size a model by.
    return 1 - max(missed[names == name].sum() / max((names == name).sum(), 20) for name in set(names))


def same_anchors(old: ModelConfig, new: ModelConfig) -> bool:
    """Whether each output of one's RPN means what it does in the other's."""
    return (old.anchor_sizes, old.aspect_ratios) == (new.anchor_sizes, new.aspect_ratios)


@torch.no_grad()
def continued_model(source: RCNN, config: ModelConfig) -> RCNN:
    """A model of `config` that knows what `source` does. Classes are matched by name."""
    model, old = build_model(config), source.config
    weights, fresh = source.state_dict(), model.state_dict()

    def carried(rows: Tensor, blank: Iterable[Tensor]) -> list[Tensor]:
        known = dict(zip(old.classes, rows, strict=True))
        return [known.get(name, row) for name, row in zip(config.classes, blank, strict=True)]

    for kind in ("weight", "bias"):
        logits, deltas = weights[f"head.classes.{kind}"], weights[f"head.deltas.{kind}"].unflatten(0, (-1, 4))
        blank = fresh[f"head.classes.{kind}"][1:]
        for name in (f"head.classes.{kind}", f"head.mirrored.{kind}"):
            rows = weights.get(name, logits)
            weights[name] = torch.stack([rows[0], *carried(rows[1:], blank)])
        if not config.class_agnostic_boxes:  # boxes are refined alike, so a new class starts from the mean
            weights[f"head.deltas.{kind}"] = torch.cat(carried(deltas, [deltas.mean(dim=0)] * len(blank)))
    restarted: tuple[str, ...] = () if same_anchors(old, config) else ("rpn.objectness.", "rpn.deltas.")
    restarted += ("probe.laterals.",) if config.probe == old.probe else ("probe.",)
    if config.probe not in ("", old.probe):
        fresh |= Probe(config.probe, True, len(config.classes)).state_dict(prefix="probe.")
    model.load_state_dict({name: (fresh if name.startswith(restarted) else weights)[name] for name in fresh})
    model.trained_on, model.chosen_on = source.trained_on, source.chosen_on
    model.pretrained = source.pretrained
    model.freeze_as_trained()
    return model


def describe_changes(old: ModelConfig, new: ModelConfig) -> str:
    """What a continued model keeps of the old one, for the user."""
    groups = {
        "classes kept": [name for name in new.classes if name in old.classes],
        "classes added": [name for name in new.classes if name not in old.classes],
        "classes dropped, as the data has none": [name for name in old.classes if name not in new.classes],
    }
    parts = [f"{title}: {', '.join(names)}" for title, names in groups.items() if names]
    factor_kept = math.isclose(old.inputs.scale or 0, new.inputs.scale or 0, rel_tol=0.01)
    parts.append("its scale is kept" if new.min_size == old.min_size or factor_kept else "the scale is new")
    if new.has_rpn:
        parts.append("its anchors are kept" if same_anchors(old, new) else "the anchors are new")
    return "; ".join(parts)
