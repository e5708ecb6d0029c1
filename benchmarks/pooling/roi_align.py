"""RoIAlign on one map."""

from dataclasses import replace
from functools import partial

from benchmarks import sweep
from benchmarks.pooling._shared import beside_engines, on_cuda, on_one_map, on_two_threads
from benchmarks.pooling._sweep import HALF, Pooling, along_each_axis, hard_input
from benchmarks.work import Case

_AXES: sweep.Axes = {"sampling ratio": {"adaptive": {"sampling_ratio": -1}, "1": {"sampling_ratio": 1}}}


def cases(device: str) -> list[Case]:
    if device != "cpu":
        return on_cuda("roi_align", training_target=2)
    contiguous, channels_last = on_one_map("roi_align", "forward", 300, 25)
    return [
        replace(contiguous, build=partial(beside_engines, "roi_align", 300)),
        channels_last,
        *on_one_map("roi_align", "forward+backward", 128, 15),
        *on_two_threads("roi_align"),
    ]


def sweep_cases(device: str) -> list[Case]:
    return [
        *along_each_axis("roi_align", _AXES, device),
        hard_input("roi_align forward", "1 RoI on 256×640×640", Pooling(1, 256, (640, 640))),
        hard_input("roi_align forward", "100,000 RoIs on 1×38×50, 1 bin", Pooling(100_000, 1, bins=1)),
        hard_input("roi_align forward+backward", "float16 on 2×256×400×400", HALF, memory_limit=1.1),
    ]
