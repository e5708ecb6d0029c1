"""Position-sensitive pooling. What it shares with other pooling ops is in test_pooling_variants.py."""

import inspect

import pytest
import torch
import torchvision

import roiops
from roiops import ps_roi_align, ps_roi_pool
from tests.ops.helpers import (
    WORKING,
    assert_near,
    assert_same,
    channels_last,
    each_dtype,
    natively,
    normal,
    on,
    random_rois,
    with_gradient,
)

each_size = pytest.mark.parametrize(("channels", "bins"), [(1, (1, 2)), (2, (2, 2)), (6, (3, 2))])


@pytest.mark.parametrize("name", ["ps_roi_align", "ps_roi_pool", "PSRoIAlign", "PSRoIPool"])
def test_signatures_are_torchvisions(name):
    found, expected = (
        [(p.name, p.default) for p in inspect.signature(getattr(library, name)).parameters.values()]
        for library in (roiops, torchvision.ops)
    )
    assert found == expected


@pytest.mark.parametrize("module", [roiops.PSRoIAlign((2, 3), 1, 2), roiops.PSRoIPool((2, 3), 1)], ids=repr)
def test_each_value_reads_the_channel_of_its_own_number(device, module):
    features = torch.arange(30.0, device=device)[None, :, None, None].repeat(1, 1, 7, 7)
    out = module(features, torch.tensor([[0.0, 0, 0, 6, 4]], device=device))
    assert_same(out, torch.arange(30.0).view(1, 5, 2, 3))


@each_dtype(WORKING)
@each_size
@pytest.mark.parametrize("ratio", [1, 2, 3, -1])
def test_align_matches_torchvision(device, channels, bins, ratio, dtype):
    features = normal(2, channels * bins[0] * bins[1], 11, 19, dtype=dtype)
    rois = random_rois(6, features.shape).to(dtype)
    rois[:, 1:] *= 4
    if ratio > 0:
        rois[0, 1:] = rois[0, [3, 4, 1, 2]]
    expected = with_gradient(torchvision.ops.ps_roi_align, features, rois, bins, 0.25, ratio)
    assert_near(
        with_gradient(ps_roi_align, features.to(device), rois.to(device), bins, 0.25, ratio), expected
    )


def torchvision_pool(features, rois, bins, scale):
    """Its gradient is that of its output only on a map without the last row and column."""
    out = torchvision.ops.ps_roi_pool(features, rois, bins, scale).detach()
    inner = torchvision.ops.ps_roi_pool(features[..., :-1, :-1], rois, bins, scale)
    return out + (inner - inner.detach())


@each_dtype(WORKING)
@each_size
def test_pool_matches_torchvision(device, channels, bins, dtype):
    features = normal(2, channels * bins[0] * bins[1], 11, 19, dtype=dtype)
    rois = random_rois(12, features.shape).to(dtype)
    rois[:, 1:] = (4 * rois[:, 1:]).round()  # some corners are then on halves
    rois[0, 1:] = rois[0, [3, 4, 1, 2]]
    expected = with_gradient(torchvision_pool, features, rois, bins, 0.25)
    assert_near(with_gradient(ps_roi_pool, features.to(device), rois.to(device), bins, 0.25), expected)


@each_dtype(WORKING)
@pytest.mark.parametrize(("channels", "bins"), [(1, 7), (3, 28)])
def test_pool_has_torchvisions_bins_at_every_extent(each_device, channels, bins, dtype):
    features = normal(1, channels * bins, 2, 130, dtype=dtype)
    rois = torch.tensor([[0, -2.5, 0, end, 1] for end in range(-4, 135)], dtype=dtype)
    expected = torchvision.ops.ps_roi_pool(features, rois, (1, bins))
    assert_near(ps_roi_pool(features.to(each_device), rois.to(each_device), (1, bins)), expected)
    assert_near(roiops.reference.ps_roi_pool(features, rois, (1, bins)), expected)


def test_many_rois_of_several_images_match_torchvision(each_device):
    features, rois = normal(3, 6, 8, 9), random_rois(1100, (3, 6, 8, 9))
    expected = with_gradient(torchvision.ops.ps_roi_align, features, rois, (1, 2), 1.0, 2)
    found = with_gradient(ps_roi_align, features.to(each_device), rois.to(each_device), (1, 2), 1.0, 2)
    assert_near(found, expected, rtol=1e-5, atol=1e-4)


@on("cpu")
@each_dtype([torch.bfloat16, *WORKING])
@pytest.mark.parametrize("op", [ps_roi_align, ps_roi_pool])
def test_the_layout_changes_no_bit(backend, op, dtype):
    features, rois = normal(2, 13 * 4, 15, 22, dtype=dtype), random_rois(9, (2, 1, 15, 22))
    assert_same(with_gradient(op, channels_last(features), rois, 2), with_gradient(op, features, rois, 2))


@natively
def test_both_match_torchvision_on_real_proposals(each_device, proposals):
    features, rois = normal(1, 8 * 49, 38, 50), proposals["rois_test"]
    for ours, theirs in ((ps_roi_align, torchvision.ops.ps_roi_align), (ps_roi_pool, torchvision_pool)):
        found = with_gradient(ours, features.to(each_device), rois.to(each_device), 7, 1 / 16)
        assert_near(found, with_gradient(theirs, features, rois, 7, 1 / 16), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("channels", [1, 5])
def test_pool_gives_no_gradient_to_the_last_row_and_column_which_it_never_reads(device, channels):
    features = torch.arange(25.0, device=device).view(5, 5).repeat(1, channels, 1, 1)
    rois, grad = torch.tensor([[0.0, 0, 0, 5, 5]], device=device), torch.full((1, channels, 1, 1), 16)
    out, gradient = with_gradient(ps_roi_pool, features, rois, 1, grad=grad)
    assert out.flatten().tolist() == [9] * channels
    assert_same(gradient, torch.nn.functional.pad(torch.ones(1, channels, 4, 4), (0, 1, 0, 1)))


@pytest.mark.parametrize("channels", [1, 5])
def test_align_gives_0_where_there_are_no_samples(device, channels):
    rois = torch.tensor([[0.0, 1, 1, 1, 4], [0, 4, 4, 1, 1]], device=device)
    found = with_gradient(ps_roi_align, torch.ones(1, channels, 4, 4, device=device), rois, 1)
    assert_same(found, (torch.zeros(2, channels, 1, 1), torch.zeros(1, channels, 4, 4)))


@pytest.mark.parametrize("op", [ps_roi_align, ps_roi_pool])
def test_a_half_precision_mean_does_not_overflow(device, op):
    features = torch.full((1, 1, 20, 20), 1000, dtype=torch.float16, device=device)
    assert op(features, torch.tensor([[0.0, 0, 0, 16, 16]], device=device), 1).item() == 1000


@pytest.mark.parametrize("op", [ps_roi_align, ps_roi_pool])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_channels_must_be_a_multiple_of_the_bins(op, device):
    with pytest.raises(
        ValueError, match=r"input must have a multiple of output_size's 2 x 3.*\[1, 8, 4, 4\]"
    ):
        op(torch.ones(1, 8, 4, 4, device=device), torch.zeros(1, 5, device=device), (2, 3))
