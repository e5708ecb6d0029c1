"""The batch of each training step, as a function of the seed and the step alone."""

from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from detector import selective_search
from detector.data import Dataset, Sample
from detector.data.images import read_image
from detector.model.config import ModelConfig
from detector.model.targets import Target
from detector.training.augment import jitter_colour, pick_window, training_crop
from detector.training.config import TrainConfig
from detector.training.sizing import training_scale

Batch = tuple[list[Tensor], list[Target]]

# Independent random streams under one seed.
ORDER, AUGMENTATION, SAMPLING = range(3)

STEP_COST = 120_000  # the pixels that a step of the default schedule may train on
DECODING_COST = 0.01  # of one pixel of the image's file, in those pixels
DEEP_COST = 1.4  # of a pixel, where the backbone goes on to stride 32
LARGE_IMAGE = 16  # windows that an image must hold for each crop that it gives in a pass
MAX_CROPS = 8  # of one image in a pass
HELD_PIXELS = 100e6  # of large images that are kept decoded


class Batches(torch.utils.data.Dataset[Batch]):
    """`batches[number]` holds crops at the model's scale. Each pass takes the images in a new order.

    A large image takes longer to decode than a crop of it to learn from. So a few are held at a time,
    and give several crops in turn.
    """

    def __init__(self, dataset: Dataset, model: ModelConfig, config: TrainConfig) -> None:
        self.samples, self.model, self.config = dataset.samples, model, config
        self.crops = 1
        if model.inputs.scale and config.window:
            areas = [np.prod(sample.size) * training_scale(model, sample) ** 2 for sample in self.samples]
            self.crops = int(np.clip(np.median(areas) / config.window**2 / LARGE_IMAGE, 1, MAX_CROPS))
        largest = max(sample.size[0] * sample.size[1] for sample in self.samples)
        self.group = int(np.clip(HELD_PIXELS / largest, 1, 8)) if self.crops > 1 else 1
        self.held: dict[Path, Image.Image] = {}

    def __getitem__(self, number: int) -> Batch:
        first = number * self.config.batch_size
        crops = [self._crop(first + i) for i in range(self.config.batch_size)]
        return [image for image, _ in crops], [target for _, target in crops]

    def affordable_steps(self) -> int:
        """The configured steps, or fewer where large objects or large files make each one cost more.

        The cost is counted in pixels and not timed, so that a run is the same on every machine.
        """
        cost = self.mean_cost() * (DEEP_COST if 32 in self.model.trunk_strides else 1)
        return max(round(self.config.steps * min(STEP_COST / cost, 1)), 4)

    def mean_cost(self) -> float:
        """What one crop costs, in pixels trained on."""
        costs = []
        for number in range(256):
            sample, scale, rng = self._draw(number)
            _, span = pick_window(sample, self.config.window / scale, rng)
            decoding = sample.size[0] * sample.size[1] * DECODING_COST / self.crops
            costs.append(span.prod() * scale**2 + decoding)
        return float(np.mean(costs))

    def _draw(self, number: int) -> tuple[Sample, float, np.random.Generator]:
        epoch, place = divmod(number, len(self.samples) * self.crops)
        first = place // (self.group * self.crops) * self.group
        place = first + (place - first * self.crops) % min(self.group, len(self.samples) - first)
        sample = self.samples[_order(self.config.seed, epoch, len(self.samples))[place]]
        rng = np.random.default_rng([self.config.seed, AUGMENTATION, number])
        scale = training_scale(self.model, sample)
        return sample, scale * self.config.scale_jitter ** rng.uniform(-1, 1), rng

    def _crop(self, number: int) -> tuple[Tensor, Target]:
        model, config = self.model, self.config
        sample, scale, rng = self._draw(number)
        proposals = None
        if not model.has_rpn:
            proposals = selective_search.search(self._read(sample.path))[: model.train_proposals[1]]
        image, target = training_crop(
            sample, model.classes, scale, config.window, rng, proposals, self._read, config.flips
        )
        return jitter_colour(image, config.colour_jitter, rng), target

    def _read(self, path: Path) -> Image.Image:
        if path not in self.held:
            if len(self.held) == self.group:
                del self.held[next(iter(self.held))]
            self.held[path] = read_image(path, self.model.inputs)
        return self.held[path]


def sampling_seed(seed: int, number: int) -> int:
    """The seed of torch's generator, which samples anchors and RoIs, for one batch."""
    return int(np.random.default_rng([seed, SAMPLING, number]).integers(2**63))


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, ORDER, epoch]).permutation(count)
