"""From the options of `rcnn train` and the training data to the settings of a model and its run."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from detector.data import Dataset
from detector.errors import DetectorError
from detector.model.config import DEFAULT_PROBE, LARGE_OBJECTS_MODEL, PAPER_MODEL, ModelConfig
from detector.training.anchors import fit_anchors
from detector.training.batches import Batches
from detector.training.config import DEEP_TRAINING, DEFAULT_TRAINING, PAPER_TRAINING, TrainConfig
from detector.training.levels import fit_levels
from detector.training.sizing import fit_scale, has_large_objects
from detector.training.transfer import continued_config

MODEL_OPTIONS = ("trunk", "pooler")
TRAINING_OPTIONS = (
    "method",
    "steps",
    "batch_size",
    "learning_rate",
    "seed",
    "amp",
    "flips",
    "checkpoint_every",
)
SEARCHED = 2000  # the proposals that Fast R-CNN takes from selective search
MANY_IMAGES = 750  # beyond these, the default schedule grows in proportion
FEWEST_STEPS = 100  # more processes do not shorten it below this: no batch makes up for too few updates

Options = Mapping[str, Any]


def make_recipe(
    dataset: Dataset, options: Options, processes: int = 1, init: ModelConfig | None = None
) -> tuple[ModelConfig, TrainConfig]:
    """The preset's settings, or those of a model to continue from, with the given options laid over them."""
    if not dataset.has_objects:
        raise DetectorError("there is nothing to learn: no training image has a usable box")
    try:
        config = (
            continued_config(init, dataset, options.get("min_size"), options.get("preset") != "paper")
            if init
            else _new_config(dataset, options)
        )
        ids = dataset.category_ids
        config = replace(config, category_ids=tuple(ids[name] for name in dataset.classes) if ids else ())
        config = replace(config, probe=options.get("probe", _default_probe(config, options, init)))
        return config, _schedule(dataset, config, options, processes)
    except ValueError as error:
        raise DetectorError(str(error)) from error


def contradictions(init: ModelConfig, options: Options) -> list[str]:
    """Why the options that ask for another model than `init` cannot be followed."""
    found = [
        f"its {name} is {getattr(init, name)}, so --{name} cannot be {options[name]}"
        for name in MODEL_OPTIONS
        if options.get(name, getattr(init, name)) != getattr(init, name)
    ]
    if options.get("from_scratch"):
        found.append("its weights are the start, so --from-scratch cannot be given")
    if "method" in options and init.has_rpn == (options["method"] == "fast"):
        kind = "Faster" if init.has_rpn else "Fast"
        found.append(f"it is a {kind} R-CNN, which --method {options['method']} does not train")
    if options.get("preset") == "paper" and init.head_width != PAPER_MODEL["head_width"]:
        found.append("it is not the papers' network, so --preset cannot be paper")
    return found


def _default_probe(config: ModelConfig, options: Options, init: ModelConfig | None) -> str:
    """A probe needs classes to tell apart. None is downloaded for those that `init` learnt without one."""
    if len(config.classes) == 1 or options.get("from_scratch") or options.get("preset") == "paper":
        return ""
    if init and (init.probe or set(config.classes) <= set(init.classes)):
        return init.probe
    return DEFAULT_PROBE


def _new_config(dataset: Dataset, options: Options) -> ModelConfig:
    paper, min_size = options.get("preset") == "paper", options.get("min_size")
    preset = ModelConfig.paper if paper else ModelConfig.default
    model: dict[str, Any] = {"inputs": fit_levels(dataset)} if paper else fit_scale(dataset, min_size)
    if not paper:
        model |= LARGE_OBJECTS_MODEL if has_large_objects(dataset) else {}
        model |= fit_anchors(dataset, preset(dataset.classes, **model))
    if paper and min_size:
        model |= {"min_size": min_size, "max_size": min_size * ModelConfig.max_size // ModelConfig.min_size}
    if options.get("method") == "fast":
        counts = (SEARCHED, SEARCHED)
        model |= {"has_rpn": False, "train_proposals": counts, "test_proposals": counts}
        model |= {"head_samples": 64, "head_iou": (0.1, 0.5)} if paper else {}
    model |= {name: options[name] for name in MODEL_OPTIONS if name in options}
    return preset(dataset.classes, **model)


def _schedule(dataset: Dataset, model: ModelConfig, options: Options, processes: int) -> TrainConfig:
    """Unless its steps are given or published, it is longer for many images and shared by the processes."""
    paper = options.get("preset") == "paper"
    training = dict(PAPER_TRAINING if paper else DEFAULT_TRAINING)
    if 32 in model.trunk_strides:
        training |= DEEP_TRAINING
    if not model.has_rpn:
        training |= {"method": "fast", "batch_size": 2}
    if options.get("from_scratch"):
        training["trunk_rate"] = 1.0
    schedule = TrainConfig(**training | {name: options[name] for name in TRAINING_OPTIONS if name in options})
    if paper or "steps" in options:
        return schedule
    steps = Batches(dataset, model, schedule).affordable_steps() * max(len(dataset.samples) / MANY_IMAGES, 1)
    speed = min(processes, max(steps / FEWEST_STEPS, 1))
    rate = schedule.learning_rate * math.sqrt(speed)  # Adam's rule for a larger batch
    return replace(
        schedule,
        steps=round(steps / speed),
        learning_rate=options.get("learning_rate", rate),
        averaging=schedule.averaging**speed,
    )
