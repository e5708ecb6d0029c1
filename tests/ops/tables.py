"""The ops that table-driven tests run over."""

from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import roiops
from roiops import reference
from roiops._runtime.transforms import each_tensor
from roiops._samples import results, samples
from tests.ops.helpers import normal, random_boxes


@dataclass(frozen=True)
class PoolingOp:
    """Each callable takes `(input, boxes, output_size, spatial_scale)`."""

    public: Callable
    registered: Callable
    module: Callable
    reference: Callable


def _roi_align(*sampling):
    return PoolingOp(
        public=lambda *arguments: roiops.roi_align(*arguments, *sampling),
        registered=lambda *arguments: torch.ops.roiops.roi_align(*arguments, *sampling),
        module=lambda input, boxes, *options: roiops.RoIAlign(*options, *sampling)(input, boxes),
        reference=lambda *arguments: reference.roi_align(*arguments, *sampling),
    )


POOLING_OPS = {
    "roi_align": _roi_align(2, False),
    "roi_align_adaptive": _roi_align(-1, False),
    "roi_pool": PoolingOp(
        public=roiops.roi_pool,
        registered=torch.ops.roiops.roi_pool,
        module=lambda input, boxes, *options: roiops.RoIPool(*options)(input, boxes),
        reference=reference.roi_pool,
    ),
}
each_pooling_op = pytest.mark.parametrize("op", POOLING_OPS.values(), ids=POOLING_OPS)
# For what does not depend on where the samples lie: checks, conversions and addressing.
_KERNELS = {name: op for name, op in POOLING_OPS.items() if not name.endswith("_adaptive")}
each_pooling_kernel = pytest.mark.parametrize("op", _KERNELS.values(), ids=_KERNELS)


CALLS = samples()
each_public_op = pytest.mark.parametrize("name", CALLS)
FUNCTIONS = [name for name, (op, _) in CALLS.items() if not isinstance(op, torch.nn.Module)]
each_function = pytest.mark.parametrize("name", FUNCTIONS)


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if op.namespace == "roiops":
            self.calls.setdefault(op._opname, []).append(each_tensor(torch.Tensor.detach, arguments))
        return op(*arguments, **(options or {}))


def _registered_calls():
    with _Recorder() as recorder:
        for name in FUNCTIONS:
            op, calls = CALLS[name]
            for arguments in calls[:2]:
                op(*arguments)
                results(op, arguments)
    return {name: [calls[0], calls[-1]] for name, calls in recorder.calls.items()}


# Arguments for each op in `torch.ops.roiops`: what the public functions pass on, forward and backward.
SAMPLES = _registered_calls()
each_registered_op = pytest.mark.parametrize("name", SAMPLES)
each_fixed_shape_stage = pytest.mark.parametrize(
    "name", ["padded_nms", "propose", "match_boxes", "select_detections"]
)


def large_sample(name, seed=0):
    """Arguments that take a fixed-shape stage through several blocks and chunks, or five threads."""
    boxes, scores = random_boxes(27_000, 300 + 200 * seed, seed=seed), normal(3, 9000, seed=seed)
    if name == "padded_nms":
        return boxes.view(3, -1, 4), scores, 0.3, 3000, scores.flip(1).sign().long(), -0.5
    if name == "select_detections":
        return boxes[:9000].view(3, -1, 4), scores.view(3, -1, 3), 0.3, -0.5, 3000
    if name == "propose":
        deltas, sizes = normal(3, 9000, 4, seed=seed) / 4, torch.tensor([[300, 400], [90, 80], [500, 200]])
        return boxes[:9000], scores, deltas, sizes + seed, 2000, 1500, 0.5, 1.0, [6000, 2500, 500]
    return boxes, random_boxes(150, 300, seed=seed + 9), 0.3, 0.7, True


def run_sample(name, arguments):
    """The op's outputs, followed by the gradients of its arguments."""
    return results(getattr(torch.ops.roiops, name), arguments)
