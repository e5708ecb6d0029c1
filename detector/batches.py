"""The batch of each training step, as a function of the seed and the step alone."""

from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from detector.augment import jitter_colour, training_crop
from detector.config import ModelConfig, TrainConfig
from detector.data import Dataset
from detector.targets import Target
from detector.transforms import input_scale

Batch = tuple[list[Tensor], list[Target]]

# Independent random streams under one seed.
ORDER, AUGMENTATION, SAMPLING = range(3)


class Batches(torch.utils.data.Dataset[Batch]):
    """`batches[step]` holds crops at the model's scale. Each pass takes the images in a new order."""

    def __init__(self, dataset: Dataset, model: ModelConfig, config: TrainConfig) -> None:
        self.samples, self.model, self.config = dataset.samples, model, config

    def __len__(self) -> int:
        return self.config.steps

    def __getitem__(self, step: int) -> Batch:
        first = step * self.config.batch_size
        crops = [self._crop(first + i) for i in range(self.config.batch_size)]
        return [image for image, _ in crops], [target for _, target in crops]

    def _crop(self, number: int) -> tuple[Tensor, Target]:
        model, config = self.model, self.config
        epoch, place = divmod(number, len(self.samples))
        sample = self.samples[_order(config.seed, epoch, len(self.samples))[place]]
        rng = np.random.default_rng([config.seed, AUGMENTATION, number])
        scale = input_scale(sample.size, model.min_size, model.max_size)
        scale *= config.scale_jitter ** rng.uniform(-1, 1)
        image, target = training_crop(sample, model.classes, scale, config.window, rng)
        return jitter_colour(image, config.colour_jitter, rng), target


def sampling_seed(seed: int, step: int) -> int:
    """The seed of torch's generator, which samples anchors and RoIs, for one step."""
    return int(np.random.default_rng([seed, SAMPLING, step]).integers(2**63))


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, ORDER, epoch]).permutation(count)
