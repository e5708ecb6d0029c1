"""The ops that table-driven tests run over. A new op adds its rows here."""

from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch

import roiops
from roiops import reference
from tests.ops.helpers import channels_last, normal, random_boxes, random_rois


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


def _samples():
    shape = (2, 3, 6, 7)
    features, rois = normal(*shape).requires_grad_(), random_rois(5, shape)
    coarse = normal(2, 3, 3, 4, seed=1).requires_grad_()
    half = channels_last(normal(*shape, dtype=torch.float16)).requires_grad_()
    grad = normal(5, 3, 2, 3).requires_grad_()
    _, argmax = torch.ops.roiops.roi_pool_with_argmax([features.detach()], rois, [2, 3], True, [1.0], 1.0)
    boxes, others, scores = random_boxes(20, field=30), random_boxes(20, seed=1), normal(20)
    weights = [10.0, 10.0, 5.0, 5.0]
    pairs, ranked = torch.stack([boxes, others]), normal(2, 20)
    rpn = (boxes, ranked, normal(2, 20, 4) / 4, torch.tensor([[50, 60], [40, 30]]))
    return {
        "roi_pool": [
            (features, rois, [2, 3], 1.0),
            (half, rois, [2, 2], 0.5),
            (features, rois[:0], [2, 2], 1.0),
        ],
        "roi_pool_with_argmax": [([features], rois, [2, 3], narrow, [1.0], 1.0) for narrow in (True, False)],
        "roi_pool_backward": [(grad, rois, argmax, [2, 6, 7], last, [1.0], 1.0) for last in (False, True)],
        "roi_align": [(features, rois, [2, 3], 1.0, 2, False), (half, rois, [2, 2], 0.5, -1, True)],
        "roi_align_backward": [(grad, rois, [2, 6, 7, 3, 4], True, [1.0, 0.5], 1.0, 2, False)],
        "pyramid_roi_pool": [([features, coarse], rois, [2, 3], [1.0, 0.5], 1.0)],
        "pyramid_roi_align": [([features, coarse], rois, [2, 3], [1.0, 0.5], 1.0, 2, True)],
        "nms": [(boxes, scores, 0.3), (boxes.double(), scores.half(), 0.3, 4)],
        "batched_nms": [(boxes, scores, torch.arange(20) % 3, 0.3), (boxes, scores, scores.sign(), 0.3, 4)],
        "padded_nms": [
            (pairs, ranked, 0.3, 12, torch.arange(40).view(2, 20) % 3, -0.2),
            (pairs.double(), ranked.half(), 0.3, 25),
        ],
        "propose": [
            (*rpn, 8, 18, 0.5, 2.0, [12, 8]),
            (boxes.double(), ranked.half(), *rpn[2:], 15, 4, 0.7, 0.0, None),
        ],
        "match_boxes": [
            (boxes, boxes[:7] + 3, 0.3, 0.7, True),
            (boxes.long(), others.double(), 0.1, 0.2, False),
        ],
        "grid_anchors": [
            (boxes[:3], [4, 5], [16.0, 8.0], 0.5),
            (boxes[:1].double(), [1, 2], [4.0, 4.0], 0.0),
        ],
        "box_iou": [(boxes, others[:7]), (boxes.long(), others.double())],
        "encode_boxes": [(boxes, others, weights)],
        "decode_boxes": [
            (normal(20, 4).requires_grad_(), boxes, weights),
            (normal(20, 8, dtype=torch.float16).requires_grad_(), boxes, weights),
        ],
    }


# Valid arguments for each op in `torch.ops.roiops`. A first argument that can take a gradient asks for one.
SAMPLES = _samples()
each_registered_op = pytest.mark.parametrize("name", SAMPLES)
each_fixed_shape_stage = pytest.mark.parametrize("name", ["padded_nms", "propose", "match_boxes"])


def large_sample(name, seed=0):
    """Arguments that take a fixed-shape stage through several blocks and chunks, or five threads."""
    boxes, scores = random_boxes(27_000, 300 + 200 * seed, seed=seed), normal(3, 9000, seed=seed)
    if name == "padded_nms":
        return boxes.view(3, -1, 4), scores, 0.3, 3000, scores.flip(1).sign().long(), -0.5
    if name == "propose":
        deltas, sizes = normal(3, 9000, 4, seed=seed) / 4, torch.tensor([[300, 400], [90, 80], [500, 200]])
        return boxes[:9000], scores, deltas, sizes + seed, 2000, 1500, 0.5, 1.0, [6000, 2500, 500]
    return boxes, random_boxes(150, 300, seed=seed + 9), 0.3, 0.7, True


def run_sample(name, arguments):
    """The op's outputs, followed by the gradients of its first argument if that asks for them."""
    outputs = getattr(torch.ops.roiops, name)(*arguments)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    if outputs[0].requires_grad:
        outputs += torch.autograd.grad(outputs[0], arguments[0], torch.ones_like(outputs[0]))
    return [output.detach() for output in outputs]
