"""Deformable attention, beside transformers' own code, or the same in `grid_sample` where that is absent.

In an encoder every cell is a query, and reads a few cells around its own place on each level. A decoder's
queries lie anywhere, and read within their boxes. Uniform locations are the worst case for caches.
OpenVINO and onnxruntime run the peer's exported graph.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

import roiops
from benchmarks import engines, inputs, sweep
from benchmarks.deformable._shared import BOTH, FORWARD, beside_atomic, close, off_centres, side, widened
from benchmarks.inputs import Proposals, seeded
from benchmarks.work import ONE_THREAD, ONNXRUNTIME, OPENVINO, OURS, TRANSFORMERS, Case, Work, two_threads

PEER = TRANSFORMERS if find_spec("transformers") else "grid_sample"
Shapes = list[tuple[int, int]]


@dataclass(frozen=True)
class Attention:
    image: tuple[int, int] | None = None  # by default `inputs.DETR_IMAGE`
    queries: int | None = None  # by default one for each cell
    points: tuple[int, ...] = (4, 4, 4, 4)  # on each level, from stride 8 up
    heads: int = 8
    channels: int = 32
    images: int = 1
    uniform: bool = False
    discrete: bool = False
    dtype: torch.dtype = torch.float32
    layout: str = "contiguous"
    instruction_set: str | None = None


_LAYOUTS = {
    "contiguous": lambda value: value,
    "sliced": lambda value: torch.cat([value, value], dim=2)[:, :, : value.shape[2]],
    "heads first": lambda value: value.transpose(1, 2).contiguous().transpose(1, 2),
    "cells last": lambda value: value.movedim(1, 3).contiguous().movedim(3, 1),
}


def by_grid_sample(
    shapes: Shapes, points: Sequence[int], value: Tensor, at: Tensor, weights: Tensor
) -> Tensor:
    levels = (
        value.permute(0, 2, 3, 1).flatten(0, 1).split([height * width for height, width in shapes], dim=2)
    )
    grids = (2 * at.flatten(3, -2) - 1).transpose(1, 2).flatten(0, 1).split(list(points), dim=2)
    samples = [
        grid_sample(level.reshape(*level.shape[:2], *shape), grid, align_corners=False)
        for level, shape, grid in zip(levels, shapes, grids, strict=True)
    ]
    sums = (torch.cat(samples, dim=3) * weights.flatten(3).transpose(1, 2).flatten(0, 1)[:, None]).sum(dim=3)
    return sums.reshape(value.shape[0], -1, at.shape[1]).transpose(1, 2).contiguous()


def _peer(shapes: Shapes, call: Attention, by_level: bool) -> Callable[..., Tensor]:
    if PEER != TRANSFORMERS:
        return partial(by_grid_sample, shapes, call.points)
    if by_level:
        models = import_module("transformers.models.deformable_detr.modeling_deformable_detr")
        layer = models.MultiScaleDeformableAttention()
        return lambda value, *points: layer.forward(value, None, shapes, None, *points, 64)
    attend = import_module("transformers.models.d_fine.modeling_d_fine").multi_scale_deformable_attention_v2
    method = "discrete" if call.discrete else "default"
    return lambda value, *points: attend(value, shapes, *points, list(call.points), method)


def _locations(shapes: Shapes, call: Attention) -> Tensor:
    """`[B, Q, M, K, 2]`."""
    generator = seeded(2)
    sizes = torch.tensor(shapes).flip(1).repeat_interleave(torch.tensor(call.points), dim=0)
    if call.queries is None:
        axes = ([(torch.arange(size) + 0.5) / size for size in shape] for shape in shapes)
        centres = torch.cat([torch.cartesian_prod(*pair) for pair in axes]).flip(1)[:, None, None]
        reach = 2 / sizes
    else:
        centres, reach = torch.rand(2, call.images, call.queries, 1, 1, 2, generator=generator)
        reach = 0.01 + reach**2 / 8
    shape = (call.images, centres.shape[-4], call.heads, len(sizes), 2)
    if call.uniform:
        found = torch.rand(shape, generator=generator)
    else:
        found = centres + reach * torch.randn(shape, generator=generator)
    return (off_centres(found * sizes - 0.5) + 0.5) / sizes


def _work(passes: str, call: Attention, _: Proposals, device: str, with_engines: bool = False) -> Work:
    height, width = call.image or inputs.DETR_IMAGE
    shapes = [(-(-height // (8 << level)), -(-width // (8 << level))) for level in range(len(call.points))]
    cells, wide = (
        sum(rows * columns for rows, columns in shapes),
        torch.promote_types(call.dtype, torch.float),
    )
    value = torch.randn(call.images, cells, call.heads, call.channels, generator=seeded())
    locations = _locations(shapes, call)
    points = [locations, torch.randn(locations.shape[:-1], generator=seeded(3)).softmax(dim=3)]
    if by_level := len(set(call.points)) == 1 and not call.discrete:
        points = [each.unflatten(3, (len(shapes), -1)) for each in points]
    tensors = [_LAYOUTS[call.layout](value.to(device, call.dtype)), *(x.to(device, wide) for x in points)]
    counts, peer = None if by_level else list(call.points), _peer(shapes, call, by_level)

    def ours(value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        return roiops.ms_deform_attn(value, shapes, locations, weights, counts, call.discrete)

    out = (*locations.shape[:2], call.heads * call.channels)
    sides = {
        OURS: replace(side(passes, ours, tensors, out), setting=partial(sweep.using, call.instruction_set)),
        PEER: side(passes, partial(widened, peer), tensors, out),
        **(engines.exported(peer, tensors, out) if with_engines else {}),
    }
    return Work(sides, tensors, partial(close, call.dtype), calls=20 if locations.numel() < 10_000 else 1)


def _case(passes: str, call: Attention, targets: dict[str, float], note: str = "") -> Case:
    kind = "decoder" if call.queries else "encoder"
    name = f"ms_deform_attn {kind} {passes}{', uniform' * call.uniform}{note}"
    build = partial(_work, passes, call, with_engines=OPENVINO in targets)
    return Case(name, f"{call.queries or 22_223:,} queries", build, targets, headline=OPENVINO in targets)


def cases(device: str) -> list[Case]:
    encoders = [Attention(), Attention(uniform=True)]
    decoders = [Attention(queries=count, uniform=flag) for count in (300, 900) for flag in (False, True)]
    if device != "cpu":
        calls = [*encoders, decoders[0], decoders[2]]
        ordered = [_case(BOTH, call, {}, ", deterministic") for call in calls]
        return [
            *(
                _case(passes, replace(call, dtype=dtype), {PEER: 1}, note)
                for dtype, note in ((torch.float32, ""), (torch.float16, ", float16"))
                for call in calls
                for passes in (FORWARD, BOTH)
            ),
            *(replace(case, build=partial(beside_atomic, case.build)) for case in ordered),
        ]
    threaded = [_case(passes, Attention(), {ONE_THREAD: 1.7}, ", 2 threads") for passes in (FORWARD, BOTH)]
    return [
        *(_case(FORWARD, call, {PEER: 40, OPENVINO: 15, ONNXRUNTIME: 15}) for call in encoders),
        *(_case(BOTH, call, {PEER: 25}) for call in encoders),
        *(_case(FORWARD, call, {PEER: 10}) for call in decoders),
        *(_case(BOTH, call, {PEER: 5}) for call in decoders),
        *(replace(case, build=partial(two_threads, case.build)) for case in threaded),
    ]


_REAL_TIME = {"image": (640, 640), "queries": 300}
_AXES: sweep.Axes = {
    "queries": sweep.along("queries", 1, 30, 3000),
    "channels": sweep.along("channels", 1, 8, 17, 64, 256),
    "heads": sweep.along("heads", 1, 16),
    "points": sweep.along("points", (1,), (8, 8), (3, 6, 3), (4,) * 5),
    "images": sweep.along("images", 8),
    "dtype": sweep.along("dtype", torch.float16, torch.bfloat16, torch.float64),
    "layout": sweep.along("layout", "sliced", "heads first", "cells last"),
    "models": {
        "RT-DETR": {**_REAL_TIME, "points": (4, 4, 4)},
        "D-FINE": {**_REAL_TIME, "points": (3, 6, 3)},
        "RF-DETR": {"image": (280, 280), "queries": 300, "points": (2,), "heads": 16, "channels": 16},
        "a small encoder": {"queries": None},
    },
    "corners": {
        "1 query on 22,223 cells": {"queries": 1, "image": (800, 1333)},
        "1 query on 22,223 cells, cells last": {"queries": 1, "image": (800, 1333), "layout": "cells last"},
        "5,000 queries on 2×2 cells": {"queries": 5000, "image": (16, 16), "points": (4,)},
        "1 point on 2×2 cells": {"queries": 1, "image": (16, 16), "points": (1,), "heads": 1, "channels": 1},
    },
}


def sweep_cases(device: str) -> list[Case]:
    def varied(passes: str, axes: sweep.Axes) -> list[Case]:
        return sweep.varied(f"ms_deform_attn {passes}", partial(_work, passes), base, axes, PEER)

    base, axes = Attention((256, 320), 100), _AXES | sweep.instruction_sets(device)
    discrete: sweep.Axes = {"models": {"discrete": {**_REAL_TIME, "points": (4, 4, 4), "discrete": True}}}
    return [
        *varied(FORWARD, axes),
        *varied(FORWARD, discrete if PEER == TRANSFORMERS else {}),
        *varied(BOTH, axes),
    ]
