"""A trained model taken apart, so that each stage can be swapped and timed."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import torch
from torch import Tensor

import roiops
from detector.data import Dataset
from detector.data.images import read_image, to_tensor
from detector.evaluate import evaluate
from detector.model.rcnn import RCNN, FasterRCNN
from detector.model.selection import MIN_SIDE
from detector.model.transforms import batch_boxes, resize_boxes, unbatch_boxes

Proposals = Mapping[Path, Tensor]  # in each image's own pixels, best first


class Pipeline:
    """Holds the backbone's map of every image, so that the later stages can be run many times."""

    def __init__(self, model: RCNN, dataset: Dataset) -> None:
        self.model, self.dataset = model, dataset
        self.sizes = {sample.path: sample.size for sample in dataset.samples}
        self._seconds: dict[str, list[float]] = defaultdict(list)
        self._maps = {}
        for path in self.sizes:
            image = to_tensor(read_image(path))
            with self._timed("trunk"):
                batch, sizes = model.batch([image])
                features = model.features(batch, sizes)
            self._maps[path] = features, sizes

    def milliseconds(self, stage: str) -> float:
        """The median time for one image since this was last asked: of "trunk", "rpn" or "head"."""
        return 1e3 * median(self._seconds.pop(stage))

    def rpn(self, count: int, objectness: bool = True, regression: bool = True) -> Proposals:
        """Without objectness, as in the paper, proposals are drawn at random and NMS is not used."""
        model, generator = self.model, torch.Generator().manual_seed(0)
        assert isinstance(model, FasterRCNN)
        proposals = {}
        for path, (features, sizes) in self._maps.items():
            with self._timed("rpn"):
                anchors, logits, deltas = model.rpn(features)
                padded, _, counts = roiops.propose(
                    anchors,
                    logits if objectness else torch.rand(logits.shape, generator=generator),
                    deltas if regression else torch.zeros_like(deltas),
                    sizes,
                    model.config.test_proposals[0],
                    count,
                    model.config.proposal_nms if objectness else 1.0,
                    MIN_SIDE,
                )
            (boxes,), (size,) = unbatch_boxes(padded, counts), sizes.tolist()
            proposals[path] = resize_boxes(boxes, size, self.sizes[path])
        return proposals

    def map50(self, proposals: Proposals, head: RCNN | None = None) -> float:
        """The mAP of the model's head on these proposals, or that of another head on the same backbone."""

        def detect(path: Path) -> dict[str, Tensor]:
            features, sizes = self._maps[path]
            (size,) = sizes.tolist()
            rois = batch_boxes([resize_boxes(proposals[path], self.sizes[path], size)])
            with self._timed("head"):
                (found,) = (head or self.model).detect(features, sizes, *rois).unpadded()
            return found | {"boxes": resize_boxes(found["boxes"], size, self.sizes[path])}

        self._seconds.pop("head", None)
        return evaluate(detect, self.dataset, self.model.config.classes).map50

    @contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds[stage].append(time.perf_counter() - start)


def recall(dataset: Dataset, proposals: Proposals, count: int, iou: float) -> float:
    """The share of true boxes that one of an image's first `count` proposals overlaps by at least `iou`."""
    covered = []
    for sample in dataset.samples:
        truth = torch.from_numpy(sample.boxes[~sample.ignored])
        covered.append((roiops.box_iou(truth, proposals[sample.path][:count]) >= iou).any(dim=1))
    return torch.cat(covered).float().mean().item()


def milliseconds_of(call: Callable[[Path], object], paths: list[Path]) -> float:
    seconds = []
    for path in paths:
        start = time.perf_counter()
        call(path)
        seconds.append(time.perf_counter() - start)
    return 1e3 * median(seconds)
