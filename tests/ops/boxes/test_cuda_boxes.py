"""The corners of the CUDA kernels for pairs of boxes and for rotated NMS, against the CPU's."""

import pytest
import torch

import roiops
from tests import backends
from tests.ops.helpers import (
    WORKING,
    assert_near,
    assert_same,
    each_dtype,
    normal,
    on,
    random_boxes,
    spoiled,
    whole_numbers,
)
from tests.ops.rotated_boxes import random_rotated

pytestmark = on("emulated", "cuda")

# Images, rows, columns, and the side of the field that the boxes lie in. Both gradients are taken, so each
# shape is also met transposed.
CORNERS = {
    "small_images": (70, 3, 5, 30),
    "blocks_share_one_row": (1, 1, 2600, 100),
    "blocks_share_few_rows": (2, 5, 1300, 100),
    "a_thread_for_each_row": (1, 900, 31, 200),
    "two_threads_for_each_row": (3, 130, 33, 100),
    "several_stages_and_ragged_tiles": (1, 70, 515, 200),
    "every_pair_overlaps": (1, 33, 257, 1),
    "a_thread_fills_its_bits": (8, 32, 130, 1),
}


def overlaps_and_gradients(function, first, second, device):
    both = [boxes.detach().to(device).requires_grad_() for boxes in (first, second)]
    out = function(*both)
    return out.detach(), torch.autograd.grad(out, both, normal(*out.shape).to(out))


@pytest.mark.parametrize("corner", CORNERS)
@pytest.mark.parametrize(
    ("function", "draw"),
    [(roiops.box_iou, random_boxes), (roiops.box_iou_rotated, random_rotated)],
    ids=["upright", "rotated"],
)
def test_overlaps_equal_the_cpus_and_gradients_repeat(backend, function, draw, corner):
    images, rows, columns, field = CORNERS[corner]
    both = [
        draw(images * count, field, (10, 40), seed).float().unflatten(0, (images, count))
        for seed, count in enumerate((rows, columns))
    ]
    with backends.natively():
        expected = overlaps_and_gradients(function, *both, "cpu")
    found = overlaps_and_gradients(function, *both, backend.device)
    assert_same(found[0], expected[0])
    assert_near(found[1], expected[1], rtol=1e-4, atol=1e-5)
    with backends.use(backend.name):
        assert_same(overlaps_and_gradients(function, *both, backend.device), found)


@each_dtype(WORKING)
@pytest.mark.parametrize("has_classes", [False, True])
def test_rotated_nms_over_several_chunks_equals_the_cpus(backend, has_classes, dtype):
    boxes, scores = spoiled(random_rotated(2100, 150, (15, 40)).to(dtype)), whole_numbers(2100, reach=300)
    function = roiops.batched_nms_rotated if has_classes else roiops.nms_rotated
    inputs = [boxes, scores, *[torch.arange(2100) % 3 << 32] * has_classes]
    with backends.natively():
        expected = function(*inputs, 0.3)
    assert 400 < len(expected) < 1500
    assert_same(function(*(each.to(backend.device) for each in inputs), 0.3), expected)
