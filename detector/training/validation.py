"""Held-out images during a run: which, when they are scored, and the weights that did best."""

import math
from collections.abc import Callable, Sequence, Set
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from detector.data import Dataset, Sample
from detector.data.fingerprints import unseen
from detector.data.splits.automatic import split_automatically
from detector.data.types import Entry, Label, Labels
from detector.model.config import ModelConfig
from detector.model.rcnn import RCNN
from detector.training.batches import DECODING_COST, Batches
from detector.training.sizing import training_scale
from detector.training.stages import plan_stages

# From a model in eval mode and some images to `map50` and the `score` that is to be highest, and maybe
# `coco_ap`. Every process of a group calls it, and must get the same figures.
Scorer = Callable[[RCNN, Dataset], dict[str, float]]

# Costs are counted in pixels trained on, and not timed, so that a run is the same on every machine.
PIXEL_COST, PROPOSAL_COST = 0.35, 60  # of detecting
ROUND_COST = 50e6  # the most that one round of scoring may cost a process
ROUNDS = 10  # at most, one after each tenth of the steps
ENOUGH_IMAGES = 30  # to tell which of a run's weights are better
HELD_OUT = (5, 100)  # a tenth of the training images is held out, within these counts
FEWEST_IMAGES = 10  # with fewer, none can be spared
BEST = "best."


class Plan(NamedTuple):
    """The images to score, the steps after which to do so, and whether the best score chooses the weights."""

    images: Dataset = Dataset([])
    steps: Sequence[int] = ()
    chooses: bool = False


def hold_out(dataset: Dataset, trained_on: Set[str]) -> list[Sample]:
    """A few training images to fit the thresholds on, which the model has not seen. There may be none."""
    samples, total = dataset.samples, len(dataset.samples)
    if total < FEWEST_IMAGES:
        return []
    count = min(max(total // 10, HELD_OUT[0]), HELD_OUT[1], total // 5)
    entries = [Entry(sample.path, partial(_labels, sample)) for sample in samples]
    chosen = split_automatically(entries, count / total, at_least=count).held
    held = unseen([samples[i] for i in sorted(chosen)], trained_on)
    return held if Dataset(held).has_objects else []


def _labels(sample: Sample) -> Labels:
    return Labels("", list(map(Label, sample.names, sample.boxes.tolist(), sample.ignored)))


def plan_scoring(held_out: Dataset, batches: Batches, processes: int) -> Plan:
    """Score all the images that a round can pay for, in as many rounds as the run's share for scoring can.

    The best weights come late in a schedule, so the early rounds are the ones that are left out.
    """
    model, config = batches.model, batches.config
    scored = affordable_part(held_out, model, processes)
    if not config.scoring:
        return Plan(scored)
    rounds = int(np.clip(scoring_budget(batches) // round_cost(scored, model, processes), 1, ROUNDS))
    steps = even_steps(batches, ROUNDS)[-rounds:]
    return Plan(scored, steps, len(steps) > 1 and len(scored.samples) >= ENOUGH_IMAGES)


def scoring_budget(batches: Batches) -> float:
    """What all rounds together may cost a process."""
    config = batches.config
    return config.scoring * config.steps * config.batch_size * batches.mean_cost()


def round_cost(scored: Dataset, model: ModelConfig, processes: int) -> float:
    """What one round costs a process."""
    return sum(_cost(sample, model) for sample in scored.samples) / min(processes, len(scored.samples))


def even_steps(batches: Batches, count: int) -> list[int]:
    """Steps at even intervals in the last stage. Before that stage, the parts do not fit together."""
    steps = plan_stages(batches.config)[-1].steps
    return sorted({steps.start + math.ceil(len(steps) * (i + 1) / count) for i in range(count)})


def affordable_part(
    dataset: Dataset, model: ModelConfig, processes: int = 1, budget: float = ROUND_COST
) -> Dataset:
    """As many images as each process's `budget` pays for: one of each class, then at random. At least one."""
    samples = dataset.samples
    order = np.random.default_rng(0).permutation(len(samples)).tolist()
    examples = {name: i for i in order for name in np.array(samples[i].names)[~samples[i].ignored]}
    order = list(dict.fromkeys([*examples.values(), *order]))
    count = np.searchsorted(np.cumsum([_cost(samples[i], model) for i in order]), budget * processes, "right")
    return replace(dataset, samples=[samples[i] for i in sorted(order[: max(int(count), 1)])])


def _cost(sample: Sample, model: ModelConfig) -> float:
    per_pixel = PIXEL_COST * training_scale(model, sample) ** 2 + DECODING_COST
    return math.prod(sample.size) * per_pixel + PROPOSAL_COST * model.test_proposals[1]


class Best:
    """The best weights so far, with their step and score. `state` holds them for a checkpoint."""

    def __init__(self, checkpoint: dict[str, Tensor]) -> None:
        self.state = {name: value for name, value in checkpoint.items() if name.startswith(BEST)}

    @property
    def step(self) -> int:
        return int(self.state[BEST + "step"])

    @property
    def score(self) -> float:
        return float(self.state.get(BEST + "score", -math.inf))

    def offer(self, model: RCNN, step: int, score: float) -> None:
        """Keep the weights of a model that nothing will change, unless earlier ones scored more."""
        if score >= self.score:
            self.state = model.cpu().state_dict(prefix=BEST)
            self.state[BEST + "step"] = torch.tensor(step)
            self.state[BEST + "score"] = torch.tensor(score, dtype=torch.float64)

    def restore(self, model: RCNN) -> None:
        """Give `model` the best weights, if any were offered."""
        if self.state:
            model.load_state_dict({name: self.state[BEST + name] for name in model.state_dict()})
