"""RoIAlign in rotated boxes. What it shares with other pooling ops is in test_pooling_variants.py."""

import math

import pytest
import torch

from roiops import (
    RoIAlignRotated,
    pyramid_roi_align,
    pyramid_roi_align_rotated,
    reference,
    roi_align,
    roi_align_rotated,
)
from tests.ops.helpers import (
    as_rotated,
    assert_near,
    assert_refuses,
    assert_same,
    each_refusal,
    normal,
    on,
    random_rois,
    with_gradient,
)


@pytest.mark.parametrize(
    ("degrees", "expected"),
    [
        (0, [[1, 2], [3, 4]]),
        (90, [[3, 1], [4, 2]]),  # the box's top left corner has swung down
        (180, [[4, 3], [2, 1]]),
        (-90, [[2, 4], [1, 3]]),
        (90 + 360 * 2**14, [[3, 1], [4, 2]]),
        (45 * 2.0**100, [[1, 2], [3, 4]]),
    ],
)
def test_angles_are_counter_clockwise_degrees(device, degrees, expected):
    features = torch.tensor([[[[1.0, 2], [3, 4]]]], device=device)
    rois = torch.tensor([[0.0, 4, 4, 8, 8, degrees]], device=device)
    assert RoIAlignRotated(2, 0.25, 1)(features, rois)[0, 0].tolist() == expected


@pytest.mark.parametrize("ratio", [1, 2, 11, -1])
def test_a_map_of_coordinates_gives_the_centre_of_each_bin(device, ratio):
    steps = torch.arange(30, dtype=torch.float64) + 0.5
    features = torch.stack(torch.meshgrid(steps, steps, indexing="xy"))[None]
    rois = torch.tensor([[0, 14, 16, 18, 8, 33]], dtype=torch.float64)
    u, v = torch.tensor([-6.0, 0, 6]).double(), torch.tensor([[-2.0], [2]]).double()
    cos, sin = math.cos(math.radians(33)), math.sin(math.radians(33))
    expected = torch.stack([14 + u * cos + v * sin, 16 - u * sin + v * cos])[None]
    assert_near(roi_align_rotated(features.to(device), rois.to(device), (2, 3), 1.0, ratio), expected)


@pytest.mark.parametrize("ratio", [1, 2, 3, -1])
@pytest.mark.parametrize(("shape", "bins"), [((2, 3, 19, 37), (2, 3)), ((1, 64, 6, 7), (5, 9))])
def test_at_angle_0_it_is_aligned_roi_align(device, shape, bins, ratio):
    features, rois = normal(*shape).to(device), random_rois(5, shape)
    rois[:, 1:] *= 4
    rois[0, 1:] = rois[0, [3, 4, 1, 2]]
    found = with_gradient(roi_align_rotated, features, as_rotated(rois, 0).to(device), bins, 0.25, ratio)
    expected = with_gradient(roi_align, features, rois.to(device), bins, 0.25, ratio, True)
    assert_near(found, expected, rtol=1e-5, atol=2e-4)


def test_a_box_with_its_sides_swapped_and_a_quarter_turn_gives_the_same_bins(device):
    features = normal(1, 3, 12, 14).double().to(device)
    rois = as_rotated(random_rois(4, features.shape), [10, -50, 200, 45]).double().to(device)
    swapped = rois[:, [0, 1, 2, 4, 3, 5]] + rois.new_tensor([0, 0, 0, 0, 0, 90])
    assert_near(
        roi_align_rotated(features, swapped, (3, 2)),
        roi_align_rotated(features, rois, (2, 3)).rot90(-1, (2, 3)),
    )


@pytest.mark.parametrize("degrees", [0, 90, 37, 225.5])
@pytest.mark.parametrize(("sides", "ratio"), [((300, 200), -1), ((-50, 30), 100), ((9000, 3), -1)], ids=str)
def test_leaving_out_samples_far_from_the_map_changes_nothing(
    each_device, either_backward, sides, ratio, degrees
):
    features, rois = normal(1, 6, 5, 7).double() * 1e3, torch.tensor([[0, 2.3, 3.1, *sides, degrees]])
    found = with_gradient(roi_align_rotated, features.to(each_device), rois.to(each_device), 2, 1.0, ratio)
    assert_near(found, with_gradient(reference.roi_align_rotated, features, rois, 2, 1.0, ratio))


def test_a_huge_box_visits_only_its_samples_on_the_map(device, either_backward):
    features = torch.full((1, 1, 19, 19), 1e12, dtype=torch.float64, device=device)
    out = roi_align_rotated(features, torch.tensor([[0, 9, 9, 1e6, 1e6, 30]], device=device), 1)
    assert out.item() == pytest.approx(20 * 20, abs=8)  # a sample for each unit of area, up to a cell outside


@on("cpu")
@pytest.mark.parametrize(
    ("shape", "count"), [((1, 5, 70, 70), 1000), ((1, 64, 9, 11), 700)], ids=["many_weights", "large_output"]
)
def test_a_large_call_gives_what_its_parts_do(backend, shape, count):
    features = normal(*shape)
    rois = torch.tensor([0, shape[3] / 2, shape[2] / 2, shape[3], shape[2], 0]) + normal(
        count, 6
    ) * torch.tensor([0, 1, 1, 1, 1, 99])
    parts = [roi_align_rotated(features, part, 7) for part in rois.split(100)]
    assert_same(roi_align_rotated(features, rois, 7), torch.cat(parts))


@pytest.mark.parametrize("ratio", [2, -1])
def test_a_pyramid_chooses_levels_by_width_times_height(each_device, ratio):
    levels = [normal(2, 3, 32 >> i, 40 >> i, seed=i).double().to(each_device) for i in range(3)]
    scales, settings = [0.25, 0.125, 0.0625], (32.0, 3)
    sides = torch.tensor([[8, 8], [64, 16], [64, 15], [32, 128], [127, 32], [200, 200], [-64, 64]])
    rois = torch.cat([torch.arange(7)[:, None] % 2, 70 - sides / 2, 70 + sides / 2], dim=1).to(each_device)
    rotated = as_rotated(rois, 40)
    expected = [
        roi_align_rotated(levels[level], roi[None], 2, scales[level], ratio)
        for roi, level in zip(rotated, [0, 1, 0, 2, 1, 2, 0], strict=True)
    ]
    assert_near(pyramid_roi_align_rotated(levels, rotated, 2, scales, ratio, *settings), torch.cat(expected))
    assert_near(
        pyramid_roi_align_rotated(levels, as_rotated(rois, 0), 2, scales, ratio, *settings),
        pyramid_roi_align(levels, rois, 2, scales, ratio, True, *settings),
    )


def test_gradcheck_on_a_pyramid(each_device):
    levels = [normal(1, 1, 4 >> i, 6 >> i).double().to(each_device).requires_grad_() for i in range(2)]
    rois = torch.tensor([[0.0, 3, 2, 2, 2, 20], [0, 3, 2, 5, 4, -70]], device=each_device)

    def pool(*levels):
        return pyramid_roi_align_rotated(levels, rois, 2, [1.0, 0.5], 2, 2.0, 0)

    assert torch.autograd.gradcheck(pool, levels, nondet_tol=1e-12)
    assert torch.autograd.gradgradcheck(pool, levels, nondet_tol=1e-12, fast_mode=True)
    assert all(gradient.any() for gradient in torch.autograd.grad(pool(*levels).sum(), levels))


def test_boxes_have_their_own_dtype(each_device):
    features = normal(2, 3, 9, 9, dtype=torch.float16).to(each_device)
    rois = torch.tensor([[1, 60, 70, 100, 27, -100], [0, 40, 40, 77, 90, 33]], device=each_device)
    assert_same(
        roi_align_rotated(features, rois, 2, 1 / 16), roi_align_rotated(features, rois.float(), 2, 1 / 16)
    )


@each_refusal(
    [
        (
            {"boxes": torch.zeros(3, 5)},
            ValueError,
            r"\[K, 6\] as \(image, cx, cy, w, h, angle\), got \[3, 5\]",
        ),
        ({"boxes": [torch.zeros(3, 4)]}, ValueError, r"boxes\[0\] must be \[N, 5\].*angle.*got \[3, 4\]"),
        ({"boxes": None}, TypeError, r"\[K, 6\] tensor or a list of \[L, 5\].*NoneType"),
        ({"boxes": [torch.zeros(3, 5)] * 2}, IndexError, "boxes.*1 images, got 2"),
    ]
)
def test_bad_boxes(changes, error, message):
    arguments = {"input": torch.ones(1, 1, 4, 4), "boxes": torch.zeros(1, 6), "size": 2}
    assert_refuses(roi_align_rotated, arguments, changes, error, message)
