"""Rotated boxes for tests, made in float64 from a seed, and their overlaps by shapely."""

import pytest
import torch

from tests.ops.helpers import seeded


def uniform(*shape, seed=0):
    """From -1 to 1."""
    return torch.rand(shape, generator=seeded(seed), dtype=torch.float64) * 2 - 1


def random_rotated(count, field=100, sides=(2, 40), seed=0):
    low, high = torch.tensor(
        [[0, 0, sides[0], sides[0], -360], [field, field, sides[1], sides[1], 360]]
    ).double()
    return low + (high - low) * (uniform(count, 5, seed=seed) + 1) / 2


def point_of(boxes, u, v):
    """Where the point (u, v) of each box's own frame lies, as the docs define it."""
    radians = boxes[..., 4].fmod(360).deg2rad()
    cos, sin = radians.cos(), radians.sin()
    return torch.stack([boxes[..., 0] + u * cos + v * sin, boxes[..., 1] - u * sin + v * cos], dim=-1)


def corners_of(boxes):
    """`[..., 4, 2]`, clockwise on the screen from the top left of the box's own frame."""
    a, b = boxes[..., 2] / 2, boxes[..., 3] / 2
    return torch.stack([point_of(boxes, u, v) for u, v in ((-a, -b), (a, -b), (a, b), (-a, b))], dim=-2)


def shifted(boxes, along, across):
    """Moved along their own axes, by these shares of their sides."""
    return torch.cat([point_of(boxes, along * boxes[:, 2], across * boxes[:, 3]), boxes[:, 2:]], dim=1)


def jittered(boxes, amount=0.3, seed=0):
    """Each moved, resized and rotated by about `amount` of its own size, however thin it is."""
    noise = uniform(5, len(boxes), seed=seed + 100) * amount
    others, sides = shifted(boxes, noise[0], noise[1]), boxes[:, 2:4]
    others[:, 2:4] *= noise[2:4].T.exp()
    others[:, 4] += 90 * noise[4] * sides.amin(1) / sides.amax(1)
    return others


def polygon_overlaps(first, second, over="union"):
    """Of paired lists of corners."""
    shapely = pytest.importorskip("shapely")
    first, second = (shapely.polygons((each - first[..., :1, :]).numpy()) for each in (first, second))
    shared, area, other = map(
        torch.from_numpy, shapely.area([shapely.intersection(first, second), first, second])
    )
    return shared / (area if over == "first" else area + other - shared)


def true_overlaps(first, second, over="union"):
    """Of paired boxes."""
    first, second = torch.broadcast_tensors(first.double(), second.double())
    origin = first * torch.tensor([1, 1, 0, 0, 0])
    return polygon_overlaps(corners_of(first - origin), corners_of(second - origin), over)
