"""Inputs on which a block of the CUDA kernels goes round its loop again, and so reuses its shared memory."""

import torch

import roiops
from tests import backends
from tests.ops.helpers import assert_same, in_a_row, normal, on, random_boxes

pytestmark = on("emulated", "cuda", fixture="device_backend")


def assert_as_on_a_cpu(device, op, *tensors, **options):
    with backends.natively():
        expected = op(*tensors, **options)
    assert_same(op(*(tensor.to(device) for tensor in tensors), **options), expected)


def test_a_batch_so_large_that_a_block_sorts_two_tiles_of_one_image(device_backend):
    images, count = 64, 4200
    scores = torch.zeros(images, count)
    scores[1] = normal(count).abs() + 1
    boxes = in_a_row(count, 20).repeat(images, 1, 1)
    assert_as_on_a_cpu(
        device_backend.device,
        roiops.padded_nms,
        boxes,
        scores,
        iou_threshold=0.5,
        max_output=20,
        score_threshold=0.5,
    )


def test_soft_nms_with_more_pairs_of_tiles_than_the_tiny_device_has_blocks(device_backend):
    boxes, scores = random_boxes(2000, field=3000), normal(2000).abs()
    assert_as_on_a_cpu(device_backend.device, roiops.soft_nms, boxes, scores, max_output=60)
