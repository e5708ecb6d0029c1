"""The cases of a default run, and their targets. A new op is a builder and a row here.

The targets are for the real proposals, on one CPU thread or on an H100.
"""

from dataclasses import replace
from functools import partial

import torch

from benchmarks import (
    boxes,
    crowds,
    frameworks,
    masks,
    pooling,
    pooling_variants,
    rotated,
    select_detections,
    soft_nms,
    stages,
)
from benchmarks.work import ATOMIC, FEWER_BOXES, FILL, FLOOR, ONE_THREAD, OPENVINO, TORCHVISION, WITHOUT, Case

_OPS = ("roi_pool", "roi_align")
_PYRAMIDS = {"pyramid": "roi_align", "pyramid roi_pool": "roi_pool"}


def _pooling(op: str, passes: str, count: int, target: float, floor: float | None = None) -> list[Case]:
    """The contiguous case, which has the targets, and its channel-last twin."""
    build = (
        partial(pooling.pyramid, _PYRAMIDS[op], passes, count)
        if op in _PYRAMIDS
        else partial(pooling.one_map, op, passes, count)
    )
    name, size, limits = f"{op} {passes}", f"{count} RoIs", {FLOOR: floor} if floor else {}
    headline = "deterministic" not in passes
    return [
        Case(name, size, partial(build, torch.contiguous_format), {TORCHVISION: target}, limits, headline),
        Case(f"{name} channels_last", size, partial(build, torch.channels_last)),
    ]


def _cpu() -> list[Case]:
    align, align_channels_last = _pooling("roi_align", "forward", 300, 25)
    return [
        *_pooling("roi_pool", "forward", 300, 12),
        Case(
            "roi_pool forward, memory reused",
            "300 RoIs",
            partial(pooling.beside_filling, "roi_pool", 300),
            {OPENVINO: 2},
            {FILL: 3},
            headline=True,
            reuses_memory=True,
        ),
        Case(
            "roi_pool forward, many RoIs",
            "2000 RoIs",
            partial(pooling.one_map, "roi_pool", "forward", 2000, torch.contiguous_format),
            {TORCHVISION: 15},
        ),
        *_pooling("roi_pool", "forward+backward", 128, 13),
        replace(align, build=partial(pooling.beside_engines, "roi_align", 300)),
        align_channels_last,
        *_pooling("roi_align", "forward+backward", 128, 15),
        *_pooling("pyramid", "forward+backward", 1024, 8),
        *(
            Case(
                f"{op} {passes}, 2 threads",
                f"{count} RoIs",
                partial(pooling.two_threads, op, passes, count),
                {ONE_THREAD: 1.5},
            )
            for op in _OPS
            for passes, count in (("forward", 300), ("backward", 128))
        ),
        Case(
            "nms", "12,000 boxes", boxes.nms_beside_engines, {TORCHVISION: 30, OPENVINO: 2.5}, headline=True
        ),
        Case("nms, few boxes", "20 boxes", partial(boxes.small_nms, 20), {TORCHVISION: 1}),
        Case("nms, tiled", "200,000 boxes", partial(boxes.tiled_nms, 10_000), limits={FEWER_BOXES: 16}),
        *(
            Case(
                "nms, mixed sizes",
                f"200,000 boxes, IoU {threshold}",
                partial(crowds.mixed_sizes, 200_000, threshold),
                limits={FEWER_BOXES: 15},
            )
            for threshold in (0.5, 0.7)
        ),
        *(
            Case(
                f"nms, a few {kind} boxes",
                f"100,000 boxes, IoU {threshold}",
                partial(crowds.with_outliers, kind, 100_000, threshold),
                limits={WITHOUT: 2},
            )
            for kind in crowds.OUTLIERS
            for threshold in (0, 0.5)
        ),
        Case(
            "propose", "1 image, 12,000 to 2000", partial(stages.propose, 1), {TORCHVISION: 10}, headline=True
        ),
    ]


def _cuda_pyramid(op: str, passes: str, target: float) -> list[Case]:
    name = "pyramid" if op == "roi_align" else f"pyramid {op}"
    contiguous, channels_last = _pooling(name, passes, 1024, target)
    return [contiguous, replace(channels_last, targets={TORCHVISION: 1})]


def _cuda_map(op: str, passes: str, target: float, floor: float | None = None) -> list[Case]:
    """`target` is for channel-last input. A contiguous map must reach two thirds of it."""
    contiguous, channels_last = _pooling(op, passes, 2000, round(target * 2 / 3, 2), floor)
    return [contiguous, replace(channels_last, targets={TORCHVISION: target})]


def _small_calls() -> list[Case]:
    rows = [("nms, few boxes", "20 boxes", partial(boxes.small_nms, 20))]
    for op in _OPS:
        for passes in ("forward", "forward+backward"):
            build = partial(pooling.small_call, op, passes, 8, 16)
            rows.append((f"{op} {passes}, small", "8 RoIs, 16 channels", build))
        build = partial(pooling.pyramid, op, "forward+backward", 2, torch.contiguous_format)
        rows.append((f"{op} forward+backward, small", "2 RoIs on the pyramid", build))
    return [Case(name, size, build, {TORCHVISION: 1}) for name, size, build in rows]


def _cuda() -> list[Case]:
    return [
        *_cuda_pyramid("roi_align", "forward", 3),
        *_cuda_pyramid("roi_align", "forward+backward", 3),
        *_cuda_pyramid("roi_pool", "forward", 3),
        *_cuda_pyramid("roi_pool", "forward+backward", 3),
        Case("nms", "12,000 boxes", partial(boxes.nms, None), {TORCHVISION: 8}, headline=True),
        *_cuda_map("roi_pool", "forward", 3, floor=2),
        *_cuda_map("roi_pool", "forward+backward", 1.5),
        *_cuda_map("roi_align", "forward", 3, floor=2),
        *_cuda_map("roi_align", "forward+backward", 2),
        *(
            replace(case, targets={ATOMIC: 0.7})
            for op in _OPS
            for build in (_cuda_pyramid, _cuda_map)
            for case in build(op, "deterministic backward", 1)
        ),
        *_small_calls(),
        Case(
            "propose",
            "8 images, 12,000 to 2000",
            partial(stages.propose, 8),
            {TORCHVISION: 10},
            headline=True,
        ),
    ]


def cases(device: str) -> list[Case]:
    cpu = device == "cpu"
    return [
        *(_cpu() if cpu else _cuda()),
        Case(
            "match_boxes",
            "17,100 anchors, 20 objects",
            partial(stages.match_boxes, 20),
            {TORCHVISION: 5} if cpu else {},
            headline=True,
        ),
        Case("nms max_output", "12,000 boxes to 300", partial(boxes.nms, 300)),
        Case("batched_nms", "12,000 boxes, 20 classes", partial(boxes.batched_nms, 20), headline=True),
        Case("padded_nms", "4×3000 to 100, 20 classes", partial(stages.padded_nms, 4, 20, 100)),
        Case("anchors", "38×50×9", boxes.anchors),
        Case("box_iou", "128×12,000", partial(boxes.box_iou, 128)),
        Case("encode_boxes", "12,000 boxes", boxes.encode),
        Case("decode_boxes", "12,000 boxes", boxes.decode),
        *pooling_variants.cases(device),
        *rotated.cases(device),
        *soft_nms.cases(device),
        *select_detections.cases(device),
        *masks.cases(device),
        *frameworks.cases(device),
    ]
