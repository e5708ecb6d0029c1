"""Whole inferences and training steps of unmodified torchvision detectors, patched and unpatched.

The models have random weights, and see two generated images of different sizes. Three things keep their load
like a trained model's. The batch norms take their statistics from the images, or the boxes would blow up. An
RPN's objectness is rescaled on each level, or one level would supply all proposals. The score threshold lets
1000 boxes of each image reach the last NMS, where an untrained model would send none or all.

A training step is forward, backward and SGD, at rate 0 so that every step does the same work. In an inference
the network is also timed, inside the very calls that are timed. `launches` says what is counted.
"""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models import get_model

import roiops
from benchmarks import inputs, launches, timing
from benchmarks.report import Record, one_line
from benchmarks.work import OURS, TORCHVISION

# With the gain in inference that each is to reach on an H100.
MODELS = {
    "fasterrcnn_resnet50_fpn": 1.5,
    "fasterrcnn_mobilenet_v3_large_fpn": None,
    "maskrcnn_resnet50_fpn": 3.0,
    "retinanet_resnet50_fpn": None,
    "fcos_resnet50_fpn": None,
    "ssd300_vgg16": 3.0,
    "ssdlite320_mobilenet_v3_large": 3.0,
}
IMAGES = ((480, 640), (427, 640))
MIN_SIZE = {"cpu": 400, "cuda": 800}  # torchvision's default is 800. SSD has a size of its own
ROUNDS = {"cpu": {"inference": 4, "training": 2}, "cuda": {"inference": 6, "training": 4}}
_CANDIDATES, _OBJECTS = 1000, 8


def _balance_objectness(_: nn.Module, __: Any, logits: Tensor) -> Tensor:
    """Unit normal scores, half a unit higher on each coarser level to make up for its fewer anchors."""
    standard = (logits - logits.mean((2, 3), keepdim=True)) / logits.std((2, 3), keepdim=True)
    return standard - math.log2(logits.shape[2]) / 2


def _scores(name: str, out: Any) -> Tensor:
    """What the score threshold is compared with, from the output of the model's last head."""
    if "rcnn" in name or "ssd" in name:
        return out[0 if "rcnn" in name else "cls_logits"].softmax(-1)[..., 1:]
    scores = out["cls_logits"].sigmoid()
    return (scores * out["bbox_ctrness"].sigmoid()).sqrt() if "fcos" in name else scores


@torch.no_grad()
def _build(name: str, images: list[Tensor], device: str) -> Any:
    torch.manual_seed(0)
    size = {} if "ssd" in name else {"min_size": MIN_SIZE[device]}
    model = get_model(name, weights=None, weights_backbone=None, **size).to(device).eval()
    if "rcnn" in name:
        model.rpn.head.cls_logits.register_forward_hook(_balance_objectness)
    last, head = (model.roi_heads, model.roi_heads.box_predictor) if "rcnn" in name else (model, model.head)

    def set_threshold(_: nn.Module, __: Any, out: Any) -> None:
        last.score_thresh = _scores(name, out).flatten().topk(_CANDIDATES * len(images) + 1).values[-1].item()

    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.train().momentum = 1.0
    model(images)
    with head.register_forward_hook(set_threshold):
        model.eval()(images)
    return model


def _targets(name: str, images: list[Tensor]) -> list[dict[str, Tensor]]:
    targets = []
    for image in images:
        boxes = inputs.detector_boxes(_OBJECTS, (image.shape[1], image.shape[2])).to(image.device)
        targets.append({"boxes": boxes, "labels": torch.arange(1, _OBJECTS + 1, device=image.device)})
        if "mask" in name:
            targets[-1]["masks"] = (image[:1] > 0.5).to(torch.uint8).repeat(_OBJECTS, 1, 1)
    return targets


def _disagreement(ours: Any, theirs: Any) -> str | None:
    """Untrained scores lie so close that rounding may swap a few detections, or a few sampled RoIs."""
    if isinstance(theirs, dict):
        apart = [
            name for name in theirs if not (ours[name] - theirs[name]).abs() <= 0.02 * theirs[name].abs()
        ]
        return f"These losses are more than 2% apart: {', '.join(apart)}." if apart else None
    for mine, other in zip(ours, theirs, strict=True):
        near = (mine["boxes"][:, None] - other["boxes"]).abs().amax(dim=2) < 0.5
        shared = int((near & (mine["labels"][:, None] == other["labels"])).any(dim=0).sum())
        if shared < 0.9 * (most := max(near.shape)):
            return f"Only {shared} of an image's {most} detections are the same."
    return None


@contextmanager
def _watching(parts: list[nn.Module], watch: timing.Stopwatch) -> Iterator[None]:
    with ExitStack() as hooks:
        for part in parts:
            hooks.enter_context(part.register_forward_pre_hook(watch.press))
            hooks.enter_context(part.register_forward_hook(watch.press))
        yield


def _time(
    model: Any, forward: Callable[[], Any], step: Callable[[], Any], device: str, seconds: float
) -> Record:
    """Each side's record."""
    settings: dict[str, Any] = {OURS: roiops.patch_torchvision, TORCHVISION: nullcontext}
    sides = {side: timing.Side(step, setting) for side, setting in settings.items()}
    clock, watch = timing.clock_for(device), timing.Stopwatch(device)
    results: list[Any] = []
    records: Record = {}
    for side, setting in settings.items():
        with setting():
            counts = launches.count(model, lambda: results.append(forward()))
        records[side] = {"ops": counts.ops, "syncs": counts.syncs, "disagreement": None}
        records[side] |= {"round_seconds": [], "network_seconds": []}
    records[TORCHVISION]["disagreement"] = _disagreement(*results)
    results.clear()  # they would shape the heap of the timed steps
    # On a CPU the count has warmed up all but the first backward pass.
    for side in sides if device != "cpu" else [OURS] * model.training:
        timing.warm_up(sides[side], seconds)

    watched = launches.network(model) if device == "cpu" and not model.training else []
    rounds = ROUNDS[device]["training" if model.training else "inference"]
    with _watching(watched, watch):
        for side, samples in timing.turns(sides, lambda call: (clock(call), watch.take()), seconds, rounds):
            whole, network = map(median, zip(*samples, strict=True))
            records[side]["round_seconds"].append(whole)
            records[side]["network_seconds"] += [network] * bool(watched)
    return records


def _cases(name: str, images: list[Tensor], device: str, seconds: float) -> Iterator[Record]:
    model, targets = _build(name, images, device), _targets(name, images)
    optimizer = torch.optim.SGD(model.parameters(), lr=0, momentum=0.9)

    @torch.no_grad()
    def infer() -> Any:
        return model(images)

    def losses() -> dict[str, Tensor]:
        torch.manual_seed(0)
        return model(images, targets)

    def train() -> None:
        optimizer.zero_grad()
        torch.stack(list(losses().values())).sum().backward()
        optimizer.step()

    goal = {TORCHVISION: MODELS[name]} if device != "cpu" and MODELS[name] else {}
    sides = _time(model.eval(), infer, infer, device, seconds)
    yield {"name": name, "size": "inference", "targets": goal, "sides": sides}
    sides = _time(model.train(), torch.no_grad()(losses), train, device, seconds)
    yield {"name": name, "size": "training", "targets": {}, "sides": sides}


def measure(device: str, seconds: float) -> list[Record]:
    torch.manual_seed(0)
    smooth = (nn.functional.interpolate(torch.rand(1, 3, 12, 16), size, mode="bicubic") for size in IMAGES)
    images, records = [image[0].to(device) for image in smooth], []
    for name in MODELS:
        for record in _cases(name, images, device, seconds):
            records.append(record)
            print(f"{device} {name}, {record['size']}: {one_line(record)}", file=sys.stderr)
    return records
