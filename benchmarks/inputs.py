"""The input of the cases: one 600×800 image, a 512×38×50 float32 map, and an RPN's output on it.

The boxes come from a file such as `benchmarks.proposals` writes. Without one they are seeded imitations:
boxes scattered around a few dozen objects, with the better fits scoring higher, over small low-scoring ones.
Either way NMS gets them shuffled, so that it has to sort.

The pyramid case has two 800×1344 images, four levels of 256 channels, and always generated boxes:
either spread evenly, or crowded on a few objects as in `HEADS`.
"""

import hashlib
import math
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import roiops

PROPOSALS_NAME = "rpn_proposals.npz"
HEIGHT, WIDTH, STRIDE = 600, 800, 16
MAP = (1, 512, 38, 50)
NMS_BOXES = 12_000
NMS_THRESHOLD = 0.7
PYRAMID = (2, 256, 800, 1344)  # images, channels, and the images' height and width
PYRAMID_STRIDES = (4, 8, 16, 32)
DETR_IMAGE = (800, 1333)  # of the deformable cases
BOXES_PER_OBJECT = 50  # in a rotated scene


@dataclass(frozen=True)
class Proposals:
    source: str  # as a caption gives it
    boxes: Tensor  # [N, 4] NMS input, shuffled
    scores: Tensor  # [N]
    rois_train: Tensor  # [2000, 5]
    rois_test: Tensor  # [300, 5]

    def rois(self, count: int) -> Tensor:
        """The test-time RoIs if there are `count` of them, or else a draw from the training ones."""
        if count == len(self.rois_test):
            return self.rois_test
        return self.rois_train[torch.randperm(len(self.rois_train), generator=seeded())[:count]]


def seeded(seed: int = 0) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def detector_boxes(count: int, image: tuple[int, int], seed: int = 0) -> Tensor:
    """Boxes inside `image`, log-normal in size. About 55, 27, 14 and 4% go to strides 4, 8, 16 and 32."""
    generator, bounds = seeded(seed), torch.tensor(image[::-1])
    size, shape = torch.randn(2, count, 1, generator=generator)
    sides = (100 * (0.9 * size + shape * torch.tensor([0.3, -0.3])).exp()).minimum(bounds)
    corners = torch.rand(count, 2, generator=generator) * (bounds - sides)
    return torch.cat([corners, corners + sides], dim=1)


@dataclass(frozen=True)
class Head:
    """The RoIs that a head pools from each image in training, where the positive ones crowd on objects."""

    bins: int
    positives: int
    negatives: int
    most_objects: int

    def boxes(self, image: tuple[int, int], seed: int = 0) -> Tensor:
        """The positives, nearly all of which have an IoU above 0.5 with their object, then the negatives."""
        generator = seeded(seed)
        count = int(torch.randint(1, self.most_objects + 1, (), generator=generator))
        boxes = detector_boxes(count + self.negatives, image, seed)
        objects = boxes[torch.randint(count, (self.positives,), generator=generator)]
        error = 0.1 * torch.randn(self.positives, 4, generator=generator)
        near = objects + error * (objects[:, 2:] - objects[:, :2]).repeat(1, 2)
        return torch.cat([near.clamp(min=0).minimum(torch.tensor(image[::-1] * 2)), boxes[count:]])


HEADS = {
    "box head": Head(bins=7, positives=128, negatives=384, most_objects=7),
    "mask head": Head(bins=14, positives=128, negatives=0, most_objects=7),
    "mask head, one object": Head(bins=14, positives=128, negatives=0, most_objects=1),
}


def rotated_scene(count: int, aspect: float = 2.5, seed: int = 0) -> tuple[Tensor, Tensor, Tensor]:
    """Objects at any angle, 200 to 1024×1024 pixels, and `count` boxes about them with distinct scores."""
    generator, objects = seeded(seed), -(-count // BOXES_PER_OBJECT)
    places = torch.rand(objects, 3, generator=generator)
    sides = 36 * (0.35 * torch.randn(objects, 2, generator=generator)).exp()
    sides *= torch.tensor([aspect, 1 / aspect]).sqrt()
    truth = torch.cat([places[:, :2] * 1024 * math.sqrt(objects / 200), sides, places[:, 2:] * 180 - 90], 1)
    x, y, width, height, degrees = truth[torch.randint(objects, (count,), generator=generator)].T
    error = 0.12 * torch.randn(5, count, generator=generator)
    u, v, cos, sin = error[0] * width, error[1] * height, degrees.deg2rad().cos(), degrees.deg2rad().sin()
    centres = [x + u * cos + v * sin, y - u * sin + v * cos]
    shapes = [width * error[2].exp(), height * error[3].exp(), degrees + error[4] * 120 / aspect]
    return truth, torch.stack(centres + shapes, 1), (torch.randperm(count, generator=generator) + 1) / count


def quartered(boxes: Tensor) -> Tensor:
    """Corners on a grid of quarter pixels, where a shift by whole pixels rounds nothing."""
    return (boxes * 4).round() / 4


def with_exact_bins(boxes: Tensor, bins: int, stride: int | Tensor) -> Tensor:
    """Shrinks by a cell each side for which torchvision's float32 bin edges are off, as at 57 cells."""
    steps = torch.arange(bins + 1)
    while True:
        cells = (boxes / stride + 0.5).floor()
        extents = (cells[:, 2:] - cells[:, :2] + 1)[..., None]
        rounded, exact = steps * (extents / bins), steps * extents.double() / bins
        off = ((rounded.floor() != exact.floor()) | (rounded.ceil() != exact.ceil())).any(dim=-1)
        if not off.any():
            return boxes
        boxes = torch.cat([boxes[:, :2], boxes[:, 2:] - stride * off], dim=1)


def ranks(scores: Tensor) -> Tensor:
    """0 for the best score, 1 for the next and so on, with no ties."""
    return scores.argsort(descending=True, stable=True).argsort()


def find(*folders: Path) -> Path | None:
    """The file of proposals in the first of `folders` that has one, or else in `$ROIOPS_DATA`."""
    paths = (Path(folder, PROPOSALS_NAME) for folder in (*folders, os.environ.get("ROIOPS_DATA")) if folder)
    return next((path for path in paths if path.exists()), None)


def load(path: Path | None = None) -> Proposals:
    if path:
        with np.load(path) as arrays:
            keys = ("boxes", "scores", "rois_train", "rois_test")
            boxes, scores, train, test = (torch.from_numpy(arrays[f"a_{key}"]) for key in keys)
            origin = arrays.get("source", f"`{path.name}`")
        digest = hashlib.sha256(boxes.numpy().tobytes() + scores.numpy().tobytes()).hexdigest()
        source = f"Real RPN proposals ({digest[:8]}) from {origin}"
    else:
        source = "Generated proposals"
        boxes, scores = _generate()
        kept = boxes[roiops.nms(boxes, scores, NMS_THRESHOLD, 2000)]
        train = torch.nn.functional.pad(kept, (1, 0))
        test = train[:300]
    order = torch.randperm(len(boxes), generator=seeded())
    return Proposals(source, boxes[order], scores[order], train, test)


def _generate() -> tuple[Tensor, Tensor]:
    generator, image = seeded(), torch.tensor([WIDTH, HEIGHT])
    objects, near = 30, NMS_BOXES * 2 // 3
    clutter = NMS_BOXES - near
    owner = torch.randint(objects, (near,), generator=generator)
    places = torch.rand(objects + clutter, 2, generator=generator) * image
    error = torch.randn(near, 4, generator=generator) * torch.rand(near, 1, generator=generator)
    centres = torch.cat([places[owner] + 45 * error[:, :2], places[objects:]]).clamp(min=0).minimum(image)
    small = 40 * (0.4 * torch.randn(clutter, 2, generator=generator)).exp()
    sides = torch.cat([135 * (0.45 * error[:, 2:]).exp(), small])
    boxes = torch.cat([centres - sides / 2, centres + sides / 2], dim=1).clamp(min=0).minimum(image.repeat(2))
    scores = torch.cat([(-error.norm(dim=1)).exp(), 0.3 * torch.rand(clutter, generator=generator)])
    return boxes, scores
