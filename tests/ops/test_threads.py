"""On the CPU no result depends on the threads. Each input is large enough to be shared among five."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import roiops
from tests.ops.helpers import assert_same, normal, on, random_boxes, random_rois, threads, with_gradient
from tests.ops.tables import each_fixed_shape_stage, each_pooling_op, large_sample


def assert_threads_change_nothing(call):
    with threads(1):
        expected = call()
    for count in (2, 5):
        with threads(count):
            assert_same(call(), expected)
    with threads(2), ThreadPoolExecutor(3) as pool:
        for result in [pool.submit(call) for _ in range(3)]:
            assert_same(result.result(), expected)


@on("cpu")
@each_pooling_op
@pytest.mark.parametrize(
    ("shape", "count", "side"),
    [((1, 8, 20, 24), 1200, None), ((3, 70, 20, 24), 60, None), ((2, 3, 300, 300), 1300, 3)],
    ids=["one_slab_split", "many_slabs", "many_tiles"],
)
def test_pooling(backend, op, shape, count, side):
    features, rois, grad = normal(*shape), random_rois(count, shape, side), normal(count, shape[1], 7, 7)
    assert_threads_change_nothing(lambda: with_gradient(op.public, features, rois, 7, 1.0, grad=grad))


BOXES, OTHERS, SCORES = random_boxes(8000, field=300), random_boxes(8000, seed=1), normal(8000)
CALLS = {
    "nms": lambda: roiops.nms(BOXES, SCORES, 0.5),
    "batched_nms": lambda: roiops.batched_nms(BOXES, SCORES, torch.arange(8000) % 11, 0.3),
    "box_iou": lambda: roiops.box_iou(BOXES[:403], OTHERS[:1100]),
    "encode_boxes": lambda: roiops.encode_boxes(BOXES, OTHERS),
    "decode_boxes": lambda: roiops.decode_boxes(normal(8000, 8), OTHERS),
    "grid_anchors": lambda: roiops.grid_anchors(BOXES[:9], (103, 120), 16),
}


@on("cpu", fixture="device_backend")
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_box_ops(device_backend, call):
    assert_threads_change_nothing(call)


@on("cpu", fixture="device_backend")
@each_fixed_shape_stage
def test_fixed_shape_stages(device_backend, name):
    arguments = large_sample(name)
    assert_threads_change_nothing(lambda: getattr(roiops, name)(*arguments))
