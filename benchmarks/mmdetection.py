"""The layers that `patch_mmcv` fuses, on one CPU thread, beside the originals on the installed `mmcv._ext`.

Run it as `make mmcv-benchmark`, where that module is our link. Where mmcv has compiled ops, it times those,
and the original layers on our kernels too.
"""

from collections.abc import Callable
from importlib import import_module
from inspect import isbuiltin
from statistics import median
from typing import Any

import torch

import roiops
from benchmarks.inputs import detector_boxes, seeded
from benchmarks.timing import Side, alternate, clock_for, warm_up
from roiops._adapters import MMCV, Patch

_IMAGE, _STRIDES, _SECONDS = (800, 1344), [4, 8, 16, 32], 0.3
Call = Callable[[], Any]


def _extractor() -> Call:
    layer = {"type": "RoIAlign", "output_size": 7, "sampling_ratio": 0}
    extractor = import_module("mmdet.models").SingleRoIExtractor(layer, 256, _STRIDES)
    maps = [
        torch.randn(1, 256, _IMAGE[0] // each, _IMAGE[1] // each, generator=seeded()) for each in _STRIDES
    ]
    rois = torch.nn.functional.pad(detector_boxes(1000, _IMAGE), (1, 0))
    return lambda: extractor(maps, rois)


def _nms(count: int, classes: int, threshold: float) -> Call:
    # Whole coordinates and distinct scores, so that neither mmcv's shift nor its sort changes the result.
    boxes, scores = detector_boxes(count, _IMAGE).round(), torch.randperm(count, generator=seeded()) / count
    labels, nms = torch.randint(classes, (count,), generator=seeded(1)), import_module("mmcv.ops").batched_nms
    return lambda: nms(boxes, scores, labels, {"type": "nms", "iou_threshold": threshold})


def _assigner() -> Call:
    tasks, instances = (
        import_module("mmdet.models.task_modules"),
        import_module("mmengine.structures").InstanceData,
    )
    strides = [*_STRIDES, 64]
    generator = tasks.AnchorGenerator(strides, ratios=[0.5, 1, 2], scales=[8])
    anchors = generator.grid_priors(
        [(-(-_IMAGE[0] // each), _IMAGE[1] // each) for each in strides], device="cpu"
    )
    priors = instances(priors=torch.cat(anchors))
    truth = instances(bboxes=detector_boxes(20, _IMAGE), labels=torch.arange(20))
    assigner = tasks.MaxIoUAssigner(pos_iou_thr=0.7, neg_iou_thr=0.3, min_pos_iou=0.3)
    return lambda: assigner.assign(priors, truth).gt_inds


_CASES: dict[str, Callable[[], Call]] = {
    "`SingleRoIExtractor`, 1,000 RoIs, 256 channels": _extractor,
    "`batched_nms`, 5,000 boxes on 5 levels": lambda: _nms(5000, 5, 0.7),
    "`batched_nms`, 30,000 boxes of 80 classes": lambda: _nms(30_000, 80, 0.5),
    "`MaxIoUAssigner`, 268,569 anchors, 20 objects": _assigner,
}


def _milliseconds(call: Call) -> dict[str, float]:
    compiled = {"mmcv's kernels": Side(call)} if isbuiltin(import_module("mmcv._ext").nms) else {}
    sides = {
        **compiled,
        "`link-mmcv`": Side(call, lambda: Patch(MMCV[:2])),
        "`patch_mmcv()`": Side(call, roiops.patch_mmcv),
    }
    expected, *others = (side.result() for side in sides.values())
    for found in others:
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    for side in sides.values():
        warm_up(side, _SECONDS)
    return {
        name: 1000 * median(times) for name, times in alternate(sides, clock_for("cpu"), _SECONDS).items()
    }


def main() -> None:
    torch.set_num_threads(1)
    rows = [{"ms, one thread": name, **_milliseconds(make())} for name, make in _CASES.items()]
    from tabulate import tabulate  # not at the top: measuring does without it

    print(tabulate(rows, headers="keys", tablefmt="github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
