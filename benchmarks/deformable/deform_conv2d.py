"""Modulated deformable convolution in a ResNet's last three stages, beside a plain one of the same shapes.

Offsets have a deviation of two cells, and are independent from pixel to pixel. Uniform ones lead anywhere
on the map.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torchvision
from torch import Tensor
from torch.nn.functional import conv2d

import roiops
from benchmarks import engines, inputs, sweep
from benchmarks.deformable._shared import BOTH, FORWARD, beside_atomic, close, off_centres, side, widened
from benchmarks.inputs import Proposals, seeded
from benchmarks.work import (
    ONE_THREAD,
    ONNXRUNTIME,
    OPENVINO,
    OURS,
    PLAIN,
    TORCHVISION,
    Case,
    Work,
    two_threads,
)


@dataclass(frozen=True)
class Convolution:
    channels: int
    map: tuple[int, int] | None = None  # by default that of a ResNet's stage of so many channels
    outputs: int | None = None  # by default as many as `channels`
    kernel: int = 3
    stride: int = 1
    groups: int = 1
    offset_groups: int = 1
    images: int = 1
    modulated: bool = True
    uniform: bool = False
    dtype: torch.dtype = torch.float32
    layout: str = "contiguous"
    instruction_set: str | None = None


def _tensors(call: Convolution, device: str) -> list[Tensor]:
    """The input, weight, offset and mask."""
    generator, taps = seeded(), call.offset_groups * call.kernel**2
    size = call.map or [-(-each * 16 // call.channels) for each in inputs.DETR_IMAGE]
    pixels = [-(-each // call.stride) for each in size]
    features = torch.randn(call.images, call.channels, *size, generator=generator)
    depth = (call.channels // call.groups, call.kernel, call.kernel)
    weight = torch.randn(call.outputs or call.channels, *depth, generator=generator)
    weight /= weight[0].numel() ** 0.5
    shape = (call.images, taps, 2, *pixels)
    if call.uniform:
        places = torch.stack(torch.meshgrid(*map(torch.arange, pixels), indexing="ij")) * call.stride
        offset = torch.rand(shape, generator=generator) * torch.tensor(size)[:, None, None] - places
    else:
        offset = 2 * torch.randn(shape, generator=generator)
    points = [off_centres(offset).flatten(1, 2), torch.rand(call.images, taps, *pixels, generator=generator)]
    wide = torch.promote_types(call.dtype, torch.float32)
    tensors = [each.to(device, call.dtype) for each in (features, weight)]
    tensors += [each.to(device, wide) for each in points[: 1 + call.modulated]]
    return [sweep.LAYOUTS[call.layout](each) for each in tensors]


def _work(passes: str, call: Convolution, _: Proposals, device: str, with_engines: bool = False) -> Work:
    tensors, window = _tensors(call, device), (None, call.stride, call.kernel // 2, 1)
    out = (call.images, len(tensors[1]), *tensors[2].shape[2:])

    def convolve(library: Any, features: Tensor, weight: Tensor, offset: Tensor, *mask: Tensor) -> Tensor:
        return library.deform_conv2d(features, offset, weight, *window, *mask)

    ours = side(passes, partial(convolve, roiops), tensors, out)
    sides = {
        OURS: replace(ours, setting=partial(sweep.using, call.instruction_set)),
        TORCHVISION: side(passes, partial(widened, partial(convolve, torchvision.ops)), tensors, out),
        **(engines.deform_conv2d(*tensors) if with_engines else {}),
    }
    if call.map is None:
        sides[PLAIN] = side(
            passes, lambda x, weight: conv2d(x, weight, *window, call.groups), tensors[:2], out
        )
    return Work(sides, tensors, partial(close, call.dtype), calls=20 if tensors[0].numel() < 1000 else 1)


def _case(passes: str, call: Convolution, targets: dict[str, float], note: str = "") -> Case:
    size = "×".join(
        map(str, [call.channels, *(-(-each * 16 // call.channels) for each in inputs.DETR_IMAGE)])
    )
    name = f"deform_conv2d {passes}{', uniform' * call.uniform}{note}"
    build = partial(_work, passes, call, with_engines=OPENVINO in targets)
    return Case(name, size, build, targets, headline=call == Convolution(256) and not note)


def cases(device: str) -> list[Case]:
    calls = [Convolution(128), Convolution(256), Convolution(512), Convolution(256, uniform=True)]
    if device != "cpu":
        ordered = _case(BOTH, calls[1], {}, ", deterministic")
        return [
            *(
                _case(passes, replace(call, dtype=dtype), {TORCHVISION: 1}, note)
                for dtype, note in ((torch.float32, ""), (torch.float16, ", float16"))
                for call in calls
                for passes in (FORWARD, BOTH)
            ),
            replace(ordered, build=partial(beside_atomic, ordered.build)),
        ]
    single = [_case(FORWARD, call, {OPENVINO: 1, ONNXRUNTIME: 1}) for call in calls]
    single += [_case(BOTH, call, {}) for call in calls]
    threaded = [_case(passes, calls[1], {ONE_THREAD: 1.7}, ", 2 threads") for passes in (FORWARD, BOTH)]
    return [
        *(replace(case, limits={PLAIN: 1.25}) for case in single),
        *(replace(case, build=partial(two_threads, case.build)) for case in threaded),
    ]


_AXES: sweep.Axes = {
    "channels": sweep.along("channels", 1, 3, 17, 256),
    "map": sweep.along("map", (1, 1), (7, 7), (64, 80)),
    "kernel": sweep.along("kernel", 1, 7) | {"stride 2": {"stride": 2}, "no mask": {"modulated": False}},
    "groups": sweep.along("groups", 4, 32)
    | {f"{count} of offsets": {"offset_groups": count} for count in (4, 32)}
    | {"32 of each": {"groups": 32, "offset_groups": 32}},
    "images": sweep.along("images", 8),
    "dtype": sweep.along("dtype", torch.float16, torch.bfloat16, torch.float64),
    "layout": sweep.along("layout", "channels_last", "cropped"),
    "models": {
        f"BiRefNet's {size}×{size}": {"channels": 64, "outputs": 256, "kernel": size, "map": (32, 32)}
        for size in (1, 7)
    },
    "corners": {
        "1 channel on 3×3": {"channels": 1, "map": (3, 3)},
        "512 channels on 2×2": {"channels": 512, "map": (2, 2)},
        "256 images of 8×4×4": {"channels": 8, "map": (4, 4), "images": 256},
        "1 output": {"outputs": 1},
    },
}


def sweep_cases(device: str) -> list[Case]:
    base, axes = Convolution(32, (20, 24)), _AXES | sweep.instruction_sets(device)
    return [
        case
        for passes in (FORWARD, BOTH)
        for case in sweep.varied(f"deform_conv2d {passes}", partial(_work, passes), base, axes)
    ]
