"""NMS of 100,000 boxes and more, on which one call of torchvision's would take up to minutes.

A result must begin as torchvision's does on the best boxes. Each of a sample of all the boxes must also be
kept exactly if no better box that was kept overlaps it.
"""

from functools import partial

import torch
import torchvision
from torch import Tensor

import roiops
from benchmarks.inputs import Proposals, quartered, seeded
from benchmarks.timing import Side
from benchmarks.work import FEWER_BOXES, OURS, WITHOUT, Work, identical, pair

Scene = tuple[Tensor, Tensor]  # boxes and scores
OUTLIERS: dict[str, list[list[float]]] = {  # in units of the scene's side
    "long": [[0, 0.5, 1, 0.501], [0.5, 0, 0.501, 1]],
    "large": [[0, 0, 1, 1], [0, 0, 0.6, 0.6], [0.5, 0.5, 1, 1], [0.6, 0.1, 0.8, 0.3]],
}
_AREA_PER_BOX, _SMALL, _MIXED = 300, (8, 24), (16, 128)
_BEST, _SAMPLE = 2000, 64


def _scores(count: int) -> Tensor:
    return torch.randperm(count, generator=seeded(1)) / count


def _scene(count: int, sides: tuple[int, int], outliers: str | None = None) -> Scene:
    """Boxes spread evenly over a square. Outliers take the places of the first few."""
    generator, extent = seeded(), (count * _AREA_PER_BOX) ** 0.5
    corners = extent * torch.rand(count, 2, generator=generator)
    boxes = torch.cat([corners, corners + torch.empty(count, 2).uniform_(*sides, generator=generator)], dim=1)
    if outliers:
        boxes[: len(OUTLIERS[outliers])] = extent * torch.tensor(OUTLIERS[outliers])
    return quartered(boxes), _scores(count)


def _check(scene: Scene, threshold: float, kept: Tensor) -> None:
    (boxes, scores), kept = scene, kept.cpu()
    best = scores.topk(min(_BEST, len(scores))).indices
    first = best[torchvision.ops.nms(boxes[best], scores[best], threshold)]
    identical(kept[: len(first)], first)
    survivors, ranking = boxes[kept], scores[kept]
    assert (ranking.diff() < 0).all(), "the kept boxes are out of order"
    for row in [*range(4), *torch.randint(len(boxes), (_SAMPLE,), generator=seeded(2)).tolist()]:
        overlaps = torchvision.ops.box_iou(boxes[row, None], survivors[: int((ranking > scores[row]).sum())])
        assert (row in kept) != bool((overlaps > threshold).any()), f"box {row} is wrongly kept or dropped"


def _against_itself(ours: Scene, name: str, other: Scene, threshold: float, device: str) -> Work:
    def check(*results: Tensor) -> None:
        for scene, kept in zip((ours, other), results, strict=True):
            _check(scene, threshold, kept)

    sides = {
        side: Side(partial(roiops.nms, boxes.to(device), scores.to(device), threshold))
        for side, (boxes, scores) in ((OURS, ours), (name, other))
    }
    return Work(sides, ours, check)


def mixed_sizes(count: int, threshold: float, _: Proposals, device: str) -> Work:
    return _against_itself(_scene(count, _MIXED), FEWER_BOXES, _scene(count // 10, _MIXED), threshold, device)


def with_outliers(kind: str, count: int, threshold: float, _: Proposals, device: str) -> Work:
    return _against_itself(_scene(count, _SMALL, kind), WITHOUT, _scene(count, _SMALL), threshold, device)


def beside_best_tenth(kind: str, count: int, threshold: float, _: Proposals, device: str) -> Work:
    """torchvision gets only the best tenth of the boxes, so its time on all of them is longer still."""
    equal = torch.tensor([0.0, 0, 20, 20]).repeat(count, 1), _scores(count)
    scene = equal if kind == "equal" else _scene(count, _SMALL, kind)
    boxes, scores = (tensor.to(device) for tensor in scene)
    best = scores.topk(count // 10).indices

    def check(ours: Tensor, theirs: Tensor) -> None:
        identical(ours[: len(theirs)], best[theirs])
        _check(scene, threshold, ours)

    theirs = partial(torchvision.ops.nms, boxes[best], scores[best], threshold)
    return Work(pair(partial(roiops.nms, boxes, scores, threshold), theirs), scene, check)
