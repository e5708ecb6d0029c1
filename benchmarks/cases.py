"""The cases of a default run, and their targets. A new op is a builder and a row here."""

from functools import partial

import torch

from benchmarks import boxes, pooling
from benchmarks.work import TORCHVISION, Case


def _pooling_cases(op: str, passes: str, count: int, target: float | None = None) -> list[Case]:
    build = (
        partial(pooling.pyramid, passes, count)
        if op == "pyramid"
        else partial(pooling.one_map, op, passes, count)
    )
    size = f"{count} RoIs"
    targets = {TORCHVISION: target} if target else {}
    return [
        Case(f"{op} {passes}", size, partial(build, torch.contiguous_format), targets),
        Case(f"{op} {passes} channels_last", size, partial(build, torch.channels_last)),
    ]


def cases(device: str) -> list[Case]:
    """The targets are for the real proposals, on one CPU thread or on an H100."""
    cpu = device == "cpu"
    return [
        *_pooling_cases("roi_pool", "forward", *((300, 12) if cpu else (2000, 2))),
        *_pooling_cases("roi_pool", "forward+backward", *((128, 7) if cpu else (2000, 1.5))),
        *([] if cpu else _pooling_cases("roi_pool", "deterministic backward", 2000)),
        *_pooling_cases("roi_align", "forward", *((300, 12) if cpu else (2000, 2))),
        *_pooling_cases("roi_align", "forward+backward", *((128, 15) if cpu else (2000, 2))),
        *([] if cpu else _pooling_cases("roi_align", "deterministic backward", 2000)),
        *_pooling_cases("pyramid", "forward+backward", 1024, 8 if cpu else 2),
        *([] if cpu else _pooling_cases("pyramid", "deterministic backward", 1024)),
        Case("nms", "12,000 boxes", partial(boxes.nms, None), {TORCHVISION: 30 if cpu else 3}),
        Case("nms max_output", "12,000 boxes to 300", partial(boxes.nms, 300)),
        Case("batched_nms", "12,000 boxes, 20 classes", partial(boxes.batched_nms, 20)),
        Case("anchors", "38×50×9", boxes.anchors),
        Case("box_iou", "128×12,000", partial(boxes.box_iou, 128)),
        Case("encode_boxes", "12,000 boxes", boxes.encode),
        Case("decode_boxes", "12,000 boxes", boxes.decode),
    ]
