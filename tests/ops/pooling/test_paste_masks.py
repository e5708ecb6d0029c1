import pytest
import torch

import roiops
from roiops import reference
from tests import emulator
from tests.ops.helpers import (
    FLOATS,
    INF,
    NAN,
    assert_near,
    assert_refuses,
    assert_same,
    each_dtype,
    each_refusal,
    natively,
    normal,
    on,
    random_boxes,
    spoiled,
    threads,
    with_gradient,
)


def paste(device, masks, boxes, size):
    return roiops.paste_masks(masks.to(device), boxes.to(device), size).cpu()


def test_a_box_that_grows_to_the_bordered_mask_gets_a_copy(device):
    masks, expected = torch.tensor([[[[1.0, 2], [3, 4]]]]), torch.zeros(1, 1, 5, 7)
    expected[0, 0, 1:3, 3:5] = masks[0, 0]
    assert_same(paste(device, masks, torch.tensor([[3.0, 1, 4.75, 2.75]]), (5, 7)), expected)


@each_dtype(FLOATS)
@pytest.mark.parametrize(
    ("side", "size"), [(1, (1, 1)), (5, (23, 37)), (28, (9, 301)), (14, (50, 3))], ids=str
)
def test_random_boxes_match_the_reference(device, dtype, side, size):
    scale = torch.tensor(size[::-1]).repeat(2)
    boxes = spoiled((random_boxes(12, 1.4, (-0.05, 1), seed=side) - 0.3) * scale)
    masks = normal(12, 1, side, side, dtype=dtype)
    expected = reference.paste_masks(masks, boxes, size)
    assert_near(paste(device, masks, boxes, size), expected, atol=2e-5, rtol=2 * torch.finfo(dtype).eps)


@natively
@each_dtype([torch.float32, torch.float64, torch.int64])
def test_values_and_gradients_are_torchvisions(each_device, dtype):
    theirs = pytest.importorskip("torchvision.models.detection.roi_heads").paste_masks_in_image
    boxes, masks = random_boxes(40, 90, (0, 150)).clamp(max=97).to(dtype), normal(40, 1, 28, 28).sigmoid()
    found = with_gradient(roiops.paste_masks, masks.to(each_device), boxes.to(each_device), (97, 131))
    assert_near(found, with_gradient(theirs, masks, boxes, (97, 131)), atol=1e-4, rtol=1e-4)


def test_gradcheck(each_device):
    masks = normal(3, 1, 3, 3, dtype=torch.float64).to(each_device).requires_grad_()
    boxes = (random_boxes(3, 5, (1, 6)) - 1).to(each_device)
    assert torch.autograd.gradcheck(lambda masks: roiops.paste_masks(masks, boxes, (6, 7)), masks)


def test_a_gradient_outside_the_box_is_not_read():
    boxes, masks = torch.tensor([[3.0, 3, 6, 6], [0, 0, NAN, 4]]), torch.ones(2, 1, 4, 4)
    grad = torch.where(roiops.paste_masks(masks, boxes, 9) > 0, 1, NAN)
    found = with_gradient(roiops.paste_masks, masks, boxes, 9, grad=grad)[1]
    assert found[0].gt(0).all() and found[1].eq(0).all()


@pytest.mark.parametrize(
    "box",
    [[-30, 0, -20, 9], [20, 20, 30, 30], [6, 0, 2, 9], [0, NAN, 9, 9], [0, 0, INF, 9], [1e30] * 4],
    ids=str,
)
def test_a_box_off_the_image_inverted_or_not_finite_pastes_nothing(each_device, box):
    found = paste(
        each_device, torch.full((1, 1, 4, 4), NAN), torch.tensor([box], dtype=torch.float32), (9, 9)
    )
    assert_same(found, torch.zeros(1, 1, 9, 9))


@pytest.mark.parametrize("reach", [1e5, 1e12, 1e30])
def test_a_huge_box_costs_only_the_image(device, reach):
    found = paste(device, torch.ones(1, 1, 4, 4), torch.tensor([[-reach, -reach, reach, reach]]), (3, 5))
    assert_near(found, torch.ones(1, 1, 3, 5))


@on("cpu")
def test_threads_change_nothing(device):
    arguments = normal(3, 1, 7, 7), random_boxes(3, 200, (50, 400)), (411, 503)
    with threads(1):
        expected = roiops.paste_masks(*arguments)
    with threads(3):
        assert_same(roiops.paste_masks(*arguments), expected)


@on("emulated", fixture="device_backend")
def test_it_is_one_launch(device_backend):
    masks, boxes = normal(5, 1, 4, 4), random_boxes(5, 9)
    with emulator.on_stream(None):
        assert emulator.launches_in(lambda: roiops.paste_masks(masks, boxes, 9)) == 1


@pytest.mark.parametrize(("count", "size"), [(0, (4, 5)), (2, (0, 5))])
def test_empty_output(each_device, count, size):
    assert paste(each_device, torch.ones(count, 1, 3, 3), torch.ones(count, 4), size).shape == (
        count,
        1,
        *size,
    )


@each_refusal(
    [
        ({"masks": torch.ones(2, 3, 3)}, ValueError, r"masks must be \[2, 1, M, M\]"),
        ({"masks": torch.ones(3, 1, 3, 3)}, ValueError, r"masks must be \[2, 1, 3, 3\]"),
        ({"masks": torch.ones(2, 1, 3, 4)}, ValueError, "a square for each box"),
        ({"masks": torch.ones(2, 1, 0, 0)}, ValueError, "masks must have sides of 1 to"),
        ({"masks": torch.ones(2, 1, 3, 3).long()}, TypeError, "masks must be float16"),
        ({"boxes": torch.ones(2, 5)}, ValueError, "boxes must be"),
        ({"size": (3, 4, 5)}, ValueError, "image_size must be one number or"),
        ({"size": (4.5, 5)}, TypeError, "image_size must be an integer"),
        ({"size": (-1, 5)}, ValueError, "image_size must be .* each 0 to"),
        ({"size": (2**40, 5)}, ValueError, "each 0 to 16,777,216"),
    ]
)
def test_bad_input_is_refused(changes, error, message):
    arguments = {"masks": torch.ones(2, 1, 3, 3), "boxes": torch.ones(2, 4), "size": (4, 5)}
    assert_refuses(roiops.paste_masks, arguments, changes, error, message)
