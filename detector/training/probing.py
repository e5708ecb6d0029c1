"""Fitting the linear probe once the detector is trained, and keeping it only if the head needs it."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from detector.data import Dataset
from detector.model.probe import Probe, blend, roi_means
from detector.model.rcnn import RCNN
from detector.model.targets import jittered, sample_labels
from detector.training.batches import Batches, sampling_seed
from detector.training.config import TrainConfig
from detector.training.processes import shared_map
from detector.training.sizing import box_sides, quantiles

ZOOMED_BELOW = 180  # objects of a smaller median side are enlarged twofold, towards their size in ImageNet
PASSES, STEP_SHARE = 2, 0.6  # it is fitted on this many crops of each image, within this share of the run's
HELD_OUT_CROPS = 300
CHUNK = 32  # crops
OBJECTS = 8  # at most, from one crop
DECAY = 0.01  # of the weights on standardised features
RARELY_WRONG = 0.02  # the share of held-out objects that a head may misname and still need no probe
LEAST_GAIN = 0.02  # in log loss on those, for which the probe is kept
PRIOR = (0.5, 1.0)  # the weights of the head and the probe, towards which few held-out objects draw them

Accuracies = tuple[float, float] | None


class Objects(NamedTuple):
    """Labelled objects, and what the head or the probe makes of them."""

    inputs: Tensor  # [N, C]
    labels: Tensor  # [N], from 0


def fit_probe(model: RCNN, dataset: Dataset, held_out: Dataset, config: TrainConfig) -> Accuracies:
    """Fit the probe of a trained model in eval mode, or remove it. Every process of a group calls this.

    Returns the shares of held-out objects that are named right without it and with it, if both are known.
    """
    accuracies = _fit(model, model.probe, dataset, held_out, config) if model.probe else None
    if not model.config.probe_zoom:
        model.probe, model.config = None, replace(model.config, probe="")
    return accuracies


def _fit(model: RCNN, probe: Probe, dataset: Dataset, held_out: Dataset, config: TrainConfig) -> Accuracies:
    classes = model.config.classes
    known = [sample for sample in held_out.samples if set(sample.names) <= set(classes)]
    plain = replace(config, scale_jitter=1.0, colour_jitter=0.0)
    checks = partial(_objects, model, Dataset(known), plain, min(len(known), HELD_OUT_CROPS))
    head = checks(partial(_head_logits, model))
    if head and _accuracy(head.inputs[:, 1:], head.labels) >= 1 - RARELY_WRONG:
        return None

    width, height, weights = box_sides(dataset, model.config)
    zoom = 2 if quantiles((width * height) ** 0.5, weights, (0.5,))[0] < ZOOMED_BELOW else 1
    describe = partial(_probe_features, probe, zoom)
    count = min(
        PASSES * len(dataset.samples), max(STEP_SHARE * config.steps * config.batch_size, len(classes))
    )
    if not (examples := _objects(model, dataset, config, int(count), describe, copies=1)):
        return None
    classifier = _fit_classifier(examples, len(classes))

    head_weight, probe_weight, accuracies = *PRIOR, None
    if head and (held := checks(describe)):
        logits = F.linear(held.inputs, *classifier)
        (head_weight, probe_weight), loss = _fit_blend(head, logits)
        if loss > _fit_blend(head, torch.zeros_like(logits))[1] - LEAST_GAIN:
            return None
        both = blend(head.inputs, probe_weight * logits, head_weight)
        accuracies = _accuracy(head.inputs[:, 1:], head.labels), _accuracy(both, head.labels)
    probe.set_classifier(*(probe_weight * part for part in classifier))
    model.config = replace(model.config, probe_zoom=zoom, head_weight=head_weight)
    return accuracies


@torch.no_grad()
def _objects(
    model: RCNN,
    dataset: Dataset,
    config: TrainConfig,
    count: int,
    describe: Callable[..., Tensor],
    copies: int = 0,
) -> Objects | None:
    """The objects of `count` crops, none of them mirrored, with `copies` displaced copies of each."""
    if not count:
        return None
    device = next(model.parameters()).device
    crops = Batches(dataset, replace(model.config, has_rpn=True), replace(config, batch_size=1, flips=False))

    def of_crop(number: int) -> Objects:
        (image,), (target,) = crops[number]
        torch.manual_seed(sampling_seed(config.seed, number))
        chosen = sample_labels(target["labels"].masked_fill(target["ignored"], -1), OBJECTS, 1)
        boxes = target["boxes"][chosen]
        rois = F.pad(torch.cat([boxes, jittered(boxes, copies)]), (1, 0)).to(device)
        inputs = describe(*model.batch([image.to(device)], resize=False), rois)
        return Objects(inputs.cpu(), target["labels"][chosen].repeat(1 + copies) - 1)

    # Small results that stay between large maps fragment the heap by gigabytes, so they are joined early.
    chunks = [range(count)[start : start + CHUNK] for start in range(0, count, CHUNK)]
    objects = _joined(shared_map(lambda chunk: _joined(map(of_crop, chunk)), chunks, "probing"))
    return objects if len(objects.labels) else None


def _joined(parts: Iterable[Objects]) -> Objects:
    return Objects(*map(torch.cat, zip(*parts, strict=True)))


def _head_logits(model: RCNN, batch: Tensor, sizes: Tensor, rois: Tensor) -> Tensor:
    return model.head(model.head.pool(model.features(batch, sizes), rois, model.config))[0]


def _probe_features(probe: Probe, zoom: int, batch: Tensor, sizes: Tensor, rois: Tensor) -> Tensor:
    return roi_means(probe.stacked(probe.view(batch, sizes, zoom)), rois, probe.stride / zoom)


def _fit_classifier(examples: Objects, classes: int) -> tuple[Tensor, Tensor]:
    """The weight and bias of a logistic regression."""
    spread, mean = torch.std_mean(examples.inputs, dim=0, correction=0)
    spread += 0.01 * spread.mean() + 1e-6  # a channel that is silent here may not be so elsewhere
    inputs = F.pad((examples.inputs - mean) / spread, (0, 1), value=1)
    fitted, _ = _minimise(
        lambda weight: _log_loss(inputs @ weight.T, examples.labels) + DECAY / 2 * weight.square().sum(),
        torch.zeros(classes, inputs.shape[1]),
    )
    weight = fitted[:, :-1] / spread
    return weight, fitted[:, -1] - weight @ mean


def _fit_blend(head: Objects, probe_logits: Tensor) -> tuple[list[float], float]:
    """The weights of the head and the probe that name these objects best, and their loss."""
    prior = torch.tensor(PRIOR).log()

    def loss(logs: Tensor) -> Tensor:
        logits = blend(head.inputs, logs[1].exp() * probe_logits, logs[0].exp())
        return _log_loss(logits, head.labels) + (logs - prior).square().sum() / len(logits)

    logs, least = _minimise(loss, prior)
    return logs.exp().tolist(), least


def _minimise(loss: Callable[[Tensor], Tensor], start: Tensor) -> tuple[Tensor, float]:
    values = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([values], max_iter=50, history_size=10, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        (value := loss(values)).backward()
        return value

    optimizer.step(closure)
    return values.detach(), float(loss(values.detach()))


def _log_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return _class_mean(F.cross_entropy(logits, labels, reduction="none"), labels)


def _accuracy(logits: Tensor, labels: Tensor) -> float:
    return float(_class_mean((logits.argmax(dim=1) == labels).float(), labels))


def _class_mean(values: Tensor, labels: Tensor) -> Tensor:
    """The mean in which each class has an equal say, as it has in mAP."""
    weights = 1 / labels.bincount()[labels]
    return (values * weights).sum() / weights.sum()
