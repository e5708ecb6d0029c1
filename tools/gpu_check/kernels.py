"""Launch every CUDA kernel, for compute-sanitizer and the emulator to watch. No result is checked here.

The sizes reach each kernel on a GPU with 132 SMs as well as on a small one, and give the kernels whose blocks
wait for each other several blocks.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import roiops
from roiops._adapters.mmcv.ext import focal_loss
from roiops._runtime import native
from roiops._runtime.transforms import each_tensor
from roiops._samples import results, samples
from roiops.reference._shared import SampleInputs

Call = tuple[str, Callable[..., Any], tuple[Any, ...]]  # a name, an op and its arguments


def _focal_loss(logits: Tensor, labels: Tensor) -> None:
    for fill in (focal_loss.sigmoid_focal_loss_forward, focal_loss.sigmoid_focal_loss_backward):
        fill(logits.detach(), labels, logits.new_empty(0), torch.empty_like(logits), 2.0, 0.25)


def _sample_calls() -> Iterator[Call]:
    for name, (op, calls) in samples(count=300, channels=8).items():
        if not isinstance(op, torch.nn.Module):
            yield from ((name, op, arguments) for arguments in calls)


def _large_calls() -> Iterator[Call]:
    """What the samples are too small for."""
    given = SampleInputs(count=4500, channels=64, seed=0)
    boxes, rotated, scores, classes = given.boxes[0], given.rotated[0], given.scores[0], given.classes[0]
    apart = boxes + (torch.arange(given.count) % 8 * 100)[:, None]
    # More RoIs than a tile tests by itself, all on one image.
    rois, rotated_rois = (torch.cat([torch.zeros(140, 1), x[:140]], dim=1) for x in (boxes, rotated))
    calls: list[tuple[Any, ...]] = [
        (roiops.roi_pool, given.coarse, rois, 3, 0.125),
        (roiops.roi_align, given.coarse.half(), rois, 3, 0.125),
        (roiops.roi_align_rotated, given.coarse, rotated_rois, 3, 0.125),
        (roiops.ps_roi_align, given.coarse[:, :8], rois, 2, 0.125),
        (roiops.nms, apart, scores, 0.3),
        (roiops.soft_nms, apart[:1100], scores[:1100]),
        (roiops.propose, boxes, given.scores, given.deltas, torch.tensor([[70, 90], [60, 50]]), 600, 100),
        (roiops.box_iou, boxes[:3], boxes[:1100]),
        (roiops.box_iou_rotated, rotated[:3], rotated[:1100]),
        (roiops.box_iou_rotated, rotated[:270] * torch.tensor([8, 8, 1, 1, 1]), rotated[:270]),
        (_focal_loss, given.deltas[0], classes),
    ]
    yield from ((op.__name__.lstrip("_"), op, tuple(arguments)) for op, *arguments in calls)


def _launch(device: str, path: str, deterministic: bool, op: Callable[..., Any], arguments: Any) -> None:
    if (cuda := native.core.cuda) is None:
        raise SystemExit("roiops was built without CUDA")
    cuda.select_pooling_path(path)
    torch.use_deterministic_algorithms(deterministic)
    mode: Any = torch.utils.deterministic
    # That mode's fill of new tensors would hide the reads of unwritten memory.
    fills, mode.fill_uninitialized_memory = mode.fill_uninitialized_memory, False
    try:
        results(op, each_tensor(lambda tensor: tensor.to(device), arguments))
    finally:
        mode.fill_uninitialized_memory = fills
        torch.use_deterministic_algorithms(False)
        cuda.select_pooling_path("chosen")


def launches(device: str) -> Iterator[tuple[str, Callable[[], None]]]:
    """Named calls, forward and backward, that together launch every kernel. "cpu" suits the emulator."""
    for name, op, arguments in (*_sample_calls(), *_large_calls()):
        pools = "roi_" in name
        for path in ("elements", "blocks") if pools else ("chosen",):
            yield f"{name}, {path}" if pools else name, partial(_launch, device, path, False, op, arguments)
        if "deform" in name or "roi_pool" in name:  # the others have no further kernel for this mode
            yield f"{name}, deterministic", partial(_launch, device, "chosen", True, op, arguments)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_check.kernels", description=__doc__)
    parser.add_argument("device", nargs="?", default="cuda", help="cuda, or cpu under `make emulate`")
    device = parser.parse_args().device
    for name, launch in launches(device):
        print(name, flush=True)
        launch()
        if device != "cpu":
            torch.cuda.synchronize()
