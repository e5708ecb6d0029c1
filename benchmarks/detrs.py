"""Whole models with deformable attention or convolution, patched and unpatched, on one CPU thread.

`python -m benchmarks.detrs` needs transformers and SciPy. The models have random weights and see one
generated image. Batch norms take their statistics from it, or activations would vanish or blow up. A training
step is the forward pass, the loss and the backward pass.

Each case runs in two processes: one with the default allocator, and one with an allocator that keeps its
memory, so that neither side pays for page faults. After a patched call to warm up, the sides take turns, and
each one's time is its least processor time. `memory` says how the peak is measured.
"""

import argparse
import functools
import json
import os
import pkgutil
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import transformers as hf
from tabulate import tabulate
from torch import Tensor, nn
from torchvision.models import resnet50
from torchvision.ops import DeformConv2d

import roiops
from benchmarks import memory, timing

_STAGES = ["stage1", "stage2", "stage3", "stage4"]


class _Modulated(nn.Module):
    """DCNv2 in the place of a 3×3 convolution."""

    def __init__(self, plain: nn.Conv2d) -> None:
        super().__init__()
        self.points = nn.Conv2d(plain.in_channels, 27, 3, plain.stride[0], 1)
        self.conv = DeformConv2d(plain.in_channels, plain.out_channels, 3, plain.stride[0], 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        offset, mask = self.points(x).split([18, 9], dim=1)
        return self.conv(x, offset, mask.sigmoid())


def _resnet_with_dcn() -> nn.Module:
    """In the last three stages, as in MMDetection's configs."""
    model = resnet50()
    for block in (*model.layer2, *model.layer3, *model.layer4):
        block.conv2 = _Modulated(block.conv2)
    return model


def _deformable_detr() -> nn.Module:
    backbone = hf.ResNetConfig(out_features=_STAGES[1:])
    return hf.DeformableDetrForObjectDetection(
        hf.DeformableDetrConfig(backbone_config=backbone, num_labels=91)
    )


def _grounding_dino() -> nn.Module:
    backbone = hf.SwinConfig(out_features=_STAGES[1:])
    return hf.GroundingDinoForObjectDetection(hf.GroundingDinoConfig(backbone_config=backbone))


def _mask2former() -> nn.Module:
    backbone = hf.SwinConfig(out_features=_STAGES)
    return hf.Mask2FormerForUniversalSegmentation(
        hf.Mask2FormerConfig(backbone_config=backbone, num_labels=80)
    )


@dataclass(frozen=True)
class Case:
    build: Callable[[], nn.Module]
    size: tuple[int, int]
    op: str  # the library's function, which is timed inside each inference
    training: bool = False


def _in(model: str, function: str) -> str:
    return f"transformers.models.{model}.modeling_{model}:{function}"


_MODULE, _V2 = "MultiScaleDeformableAttention.forward", "multi_scale_deformable_attention_v2"
_CONVOLUTION = "torchvision.ops.deform_conv:deform_conv2d"
CASES = {
    "Deformable DETR": Case(_deformable_detr, (800, 1333), _in("deformable_detr", _MODULE)),
    "Deformable DETR, training": Case(_deformable_detr, (800, 1333), _in("deformable_detr", _MODULE), True),
    "Grounding DINO": Case(_grounding_dino, (800, 1088), _in("grounding_dino", _MODULE)),
    "Mask2Former": Case(_mask2former, (800, 1088), _in("mask2former", "multi_scale_deformable_attention")),
    "ResNet-50 with DCNv2": Case(_resnet_with_dcn, (800, 1344), _CONVOLUTION),
    "ResNet-50 with DCNv2, training": Case(_resnet_with_dcn, (480, 640), _CONVOLUTION, True),
    "RT-DETRv2": Case(
        lambda: hf.RTDetrV2ForObjectDetection(hf.RTDetrV2Config(num_labels=80)),
        (640, 640),
        _in("rt_detr_v2", _V2),
    ),
    "D-FINE": Case(
        lambda: hf.DFineForObjectDetection(hf.DFineConfig(num_labels=80)), (640, 640), _in("d_fine", _V2)
    ),
}


def _watch(name: str) -> list[float]:
    """Puts a clock around a function. The list gets the seconds of each call."""
    module, _, path = name.partition(":")
    owner, _, attribute = path.rpartition(".")
    original, seconds = pkgutil.resolve_name(name), []

    @functools.wraps(original)
    def timed(*arguments: Any, **options: Any) -> Any:
        start = time.process_time()
        result = original(*arguments, **options)
        seconds.append(time.process_time() - start)
        return result

    setattr(pkgutil.resolve_name(f"{module}:{owner}"), attribute, timed)
    return seconds


def _step(case: Case) -> Callable[[], Any]:
    torch.manual_seed(0)
    model, image = case.build().eval(), nn.functional.interpolate(torch.randn(1, 3, 48, 64), case.size)
    options: dict[str, Any] = {}
    if case.build is _grounding_dino:  # a prompt of three phrases
        options["input_ids"] = torch.tensor([[101, 4937, 1012, 3899, 1012, 6556, 2491, 1012, 102]])
    if norms := [each for each in model.modules() if isinstance(each, nn.BatchNorm2d)]:
        for norm in norms:
            norm.train().momentum = 1.0
        with torch.no_grad(), roiops.patch():
            model(image, **options)
    model.train(case.training)
    if not case.training:
        return torch.no_grad()(lambda: model(image, **options))
    if isinstance(model, hf.PreTrainedModel):
        options["labels"] = [{"class_labels": torch.arange(8), "boxes": 0.2 + 0.4 * torch.rand(8, 4)}]

    def train() -> None:
        out = model(image, **options)
        (out.loss if "labels" in options else out.square().mean()).backward()
        model.zero_grad()

    return train


def measure(case: Case, rounds: int, peak: bool) -> dict[str, list[Any]]:
    """Each side's seconds, those of them in the op's forward pass, and its peak bytes."""
    torch.set_num_threads(1)
    in_op, step = _watch(case.op), _step(case)  # in this order, because D-FINE's layers keep the function

    def sample(call: Callable[[], Any]) -> tuple[float, float]:
        in_op.clear()
        start = time.process_time()
        call()
        return time.process_time() - start, sum(in_op)

    sides = {"unpatched": timing.Side(step, nullcontext), "patched": timing.Side(step, roiops.patch)}
    sides["patched"].result()
    turns = list(timing.turns(sides, sample, 0, rounds))
    best = {name: min(samples[0] for side, samples in turns if side == name) for name in sides}
    return {name: [*best[name], memory.peak_bytes(sides[name], "cpu") if peak else None] for name in sides}


def _row(name: str, rounds: int) -> list[str]:
    def run(*flags: str, **variables: str) -> Any:
        command = [sys.executable, "-m", __spec__.name, name, f"--rounds={rounds}", "--here", *flags]
        out = subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, check=True).stdout
        return json.loads(out.splitlines()[-1]).values()

    def times(theirs: Any, ours: Any) -> str:
        return f"{theirs[0]:.2f} → {ours[0]:.2f}, {theirs[0] / ours[0]:.2f}×"

    case = CASES[name]
    usual, kept = run(*["--peak"] * (not case.training)), run(**memory.REUSE_FREED)
    shares = "" if case.training else " → ".join(f"{op / whole:.1%}" for whole, op, _ in usual)
    peaks = " → ".join(f"{peak / 1e6:,.0f}" for *_, peak in usual if peak is not None)
    return [name, "×".join(map(str, case.size)), times(*usual), times(*kept), shares, peaks]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all of: {'; '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=2, help="calls of each side (default: 2)")
    parser.add_argument("--here", action="store_true", help="measure in this process, and print JSON")
    parser.add_argument("--peak", action="store_true", help="with --here, measure the memory too")
    options = parser.parse_args()
    if not set(options.cases) <= set(CASES) or options.rounds < 1:
        parser.error(f"there must be a round or more, and each case must be one of: {'; '.join(CASES)}")
    rows = []
    for name in options.cases or CASES:
        if options.here:
            print(json.dumps(measure(CASES[name], options.rounds, options.peak)))
        else:
            rows.append(_row(name, options.rounds))
            print(*rows[-1], sep=" | ", file=sys.stderr)
    if rows:
        headers = ["Model", "Image", "Seconds", "With memory kept", "The op's share", "Peak MB"]
        print(tabulate(rows, headers, tablefmt="github"))


if __name__ == "__main__":
    main()
