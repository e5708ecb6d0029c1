"""RoI max pooling on one map."""

from dataclasses import replace
from functools import partial

import torch

from benchmarks.inputs import Proposals
from benchmarks.pooling._shared import beside_engines, on_cuda, on_one_map, on_two_threads, one_map
from benchmarks.pooling._sweep import HALF, LARGEST, Pooling, along_each_axis, hard_input
from benchmarks.timing import Side
from benchmarks.work import FILL, OPENVINO, OURS, TORCHVISION, Case, Work


def _beside_filling(count: int, data: Proposals, device: str) -> Work:
    """The forward pass, against the engines and against filling a tensor of the output's size."""
    work = beside_engines("roi_pool", count, data, device)
    out = work.sides[OURS].result()
    sides = {name: side for name, side in work.sides.items() if name != TORCHVISION}
    return replace(work, sides={**sides, FILL: Side(partial(out.fill_, 1))})


def cases(device: str) -> list[Case]:
    if device != "cpu":
        return on_cuda("roi_pool", training_target=1.5)
    return [
        *on_one_map("roi_pool", "forward", 300, 12),
        Case(
            "roi_pool forward, memory reused",
            "300 RoIs",
            partial(_beside_filling, 300),
            {OPENVINO: 2},
            {FILL: 3},
            headline=True,
            reuses_memory=True,
        ),
        Case(
            "roi_pool forward, many RoIs",
            "2000 RoIs",
            partial(one_map, "roi_pool", "forward", 2000, torch.contiguous_format),
            {TORCHVISION: 15},
        ),
        *on_one_map("roi_pool", "forward+backward", 128, 13),
        *on_two_threads("roi_pool"),
    ]


def sweep_cases(device: str) -> list[Case]:
    return [
        *along_each_axis("roi_pool", {}, device),
        hard_input("roi_pool forward+backward", "1,000 RoIs on 1×800×1000", Pooling(1000, 1, (800, 1000), 2)),
        hard_input(
            "roi_pool forward", "100 RoIs on 3×200×336, 28×28 bins", Pooling(100, 3, LARGEST, bins=28)
        ),
        hard_input("roi_pool forward+backward", "float16 on 2×256×400×400", HALF, memory_limit=1.1),
    ]
