"""RoIAlign. What it shares with the other pooling ops is in test_pooling.py."""

import inspect

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from roiops import RoIAlign, reference, roi_align
from tests.ops.helpers import (
    INF,
    NAN,
    WORKING,
    assert_near,
    assert_refuses,
    assert_same,
    channels_last,
    each_dtype,
    each_refusal,
    natively,
    normal,
    random_rois,
    with_gradient,
)

each_sampling = pytest.mark.parametrize(
    ("ratio", "aligned"), [(2, False), (2, True), (1, True), (3, False), (-1, False), (0, True)]
)


def along_a_row(values, x1, x2, bins, ratio, aligned, device):
    features = torch.tensor(values, dtype=torch.float32, device=device).reshape(1, 1, 1, -1)
    rois = torch.tensor([[0, x1, 0, x2, 1.0]], device=device)
    return roi_align(features, rois, (1, bins), 1.0, ratio, aligned).flatten().tolist()


def test_signatures_are_torchvisions():
    for ours, theirs in ((roi_align, torchvision.ops.roi_align), (RoIAlign, torchvision.ops.RoIAlign)):
        found, expected = (
            [(p.name, p.default) for p in inspect.signature(f).parameters.values()] for f in (ours, theirs)
        )
        assert found == expected


@pytest.mark.parametrize(
    ("x1", "x2", "bins", "ratio", "aligned", "expected"),
    [
        (0, 2, 2, 1, False, [15, 30]),
        (0, 2, 2, 1, True, [10, 20]),
        (1, 1, 1, 1, False, [30]),  # without `aligned`, a box is at least one cell wide
        (1, 1, 1, 1, True, [15]),
        (1, 1, 1, -1, True, [0]),  # no width, so no samples
        (3, 1, 2, 1, True, [40, 20]),  # an inverted box runs backwards
        (3, 1, 2, -1, True, [0, 0]),
        (0, 4, 1, -1, True, [37.5]),
        (-1.5, -0.5, 1, 1, False, [10]),  # a sample at -1 is on the map
        (-1.75, -0.75, 1, 1, False, [0]),
        (3.5, 4.5, 1, 1, False, [80]),  # and so is one at the width
        (3.75, 4.75, 1, 1, False, [0]),
        (2, 6, 1, 2, False, [40]),  # a sample off the map still counts in the mean
    ],
)
def test_samples(device, x1, x2, bins, ratio, aligned, expected):
    assert along_a_row([10, 20, 40, 80], x1, x2, bins, ratio, aligned, device) == expected


@each_dtype(WORKING)
@each_sampling
@pytest.mark.parametrize(
    ("shape", "count", "bins"), [((2, 3, 19, 37), 6, (2, 3)), ((1, 64, 6, 7), 5, (5, 9))]
)
def test_matches_torchvision(device, shape, count, bins, ratio, aligned, dtype):
    features, rois = normal(*shape, dtype=dtype), random_rois(count, shape).to(dtype)
    rois[:, 1:] *= 4
    rois[0, 1:] = rois[0, [3, 4, 1, 2]]
    expected = with_gradient(torchvision.ops.roi_align, features, rois, bins, 0.25, ratio, aligned)
    found = with_gradient(roi_align, features.to(device), rois.to(device), bins, 0.25, ratio, aligned)
    assert_near(found, expected)


@natively
@pytest.mark.parametrize("ratio", [2, -1])
def test_matches_torchvision_on_real_proposals(each_device, proposals, ratio):
    features, rois = normal(1, 64, 38, 50), proposals["rois_test"]
    expected = with_gradient(torchvision.ops.roi_align, features, rois, 7, 1 / 16, ratio)
    found = with_gradient(roi_align, features.to(each_device), rois.to(each_device), 7, 1 / 16, ratio)
    assert_near(found, expected, rtol=1e-5, atol=2e-4)


@given(
    corners=st.lists(st.integers(-60, 120), min_size=4, max_size=4),
    bins=st.tuples(st.integers(1, 6), st.integers(1, 10)),
    ratio=st.integers(-1, 5),
    aligned=st.booleans(),
)
def test_corners_on_quarter_cells_match_the_reference(
    each_device, either_backward, corners, bins, ratio, aligned
):
    features, rois = normal(1, 2, 9, 11).double(), torch.tensor([[0, *corners]])
    expected = with_gradient(reference.roi_align, features, rois, bins, 0.25, ratio, aligned)
    found = with_gradient(
        roi_align, features.to(each_device), rois.to(each_device), bins, 0.25, ratio, aligned
    )
    assert_near(found, expected)


def test_a_half_precision_mean_does_not_overflow(device):
    features = torch.full((1, 1, 20, 20), 1000, dtype=torch.float16, device=device)
    assert roi_align(features, torch.tensor([[0.0, 0, 0, 16, 16]], device=device), 1).item() == 1000


@pytest.mark.parametrize("channels", [1, 64])
@pytest.mark.parametrize("ratio", [2, -1])
def test_a_sample_off_the_map_reads_nothing(device, ratio, channels):
    features = channels_last(torch.ones(1, channels, 8, 8, device=device))
    features[:, :, 0, 0] = NAN
    assert (
        roi_align(features, torch.tensor([[0.0, 5, 5, 14, 14]], device=device), 4, 1.0, ratio)
        .isfinite()
        .all()
    )


def test_a_cell_of_no_weight_is_neither_read_nor_written(device):
    assert along_a_row([NAN, 5, INF, 7], 1, 3, 2, 1, True, device) == [5, INF]
    features, rois = torch.ones(1, 1, 1, 4, device=device), torch.tensor([[0.0, 1, 0, 3, 1]], device=device)
    grad = torch.tensor([NAN, 2]).reshape(1, 1, 1, 2)
    gradient = with_gradient(roi_align, features, rois, (1, 2), 1.0, 1, True, grad=grad)[1]
    assert_same(gradient.flatten(), torch.tensor([0, NAN, 2, 0]))


def test_a_huge_box_visits_only_its_samples_on_the_map(device, either_backward):
    copies = 2
    features = torch.full((1, 1, 4, 4), 1e10, device=device)
    rois = torch.tensor([[0.0, 0, 0, 100_000, 100_000]] * copies, device=device)
    out, gradient = with_gradient(roi_align, features, rois, 1, grad=torch.full((copies, 1, 1, 1), 1e10))
    assert_near(out, torch.full((copies, 1, 1, 1), 16.0))
    along = torch.tensor([0.5, 1, 1, 1.5])
    assert_near(gradient[0, 0], copies * along[:, None] * along)


@pytest.mark.parametrize("ratio", [2, -1])
@pytest.mark.parametrize("reach", [1e9, 1e30, 3e38])
def test_any_finite_box_gives_a_finite_result(device, either_backward, reach, ratio):
    rois = torch.tensor([[0, -reach, -reach, reach, reach], [0, reach, 0, -reach, 3], [0, -reach, 0, 2, 3]])
    found = with_gradient(
        roi_align, torch.ones(1, 1, 4, 4, device=device), rois.to(device), 3, 1.0, ratio, True
    )
    assert found[0].min() >= 0
    assert found[0].max() <= 1
    assert found[1].isfinite().all()


@each_refusal(
    [
        ({"ratio": 1025}, ValueError, "sampling_ratio.*1,024.*1,025"),
        ({"ratio": 2.5}, TypeError, "sampling_ratio.*2.5"),
        ({"aligned": "yes"}, TypeError, "aligned.*yes"),
    ]
)
def test_bad_sampling(changes, error, message):
    arguments = {"input": torch.ones(1, 1, 4, 4), "boxes": torch.zeros(1, 5), "size": 2, "scale": 1.0}
    assert_refuses(roi_align, {**arguments, "ratio": -(2**40), "aligned": True}, changes, error, message)
