"""RoI max pooling. What it shares with the other pooling ops is in test_pooling.py."""

import functools
import inspect

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from roiops import RoIPool, reference, roi_pool
from tests.ops.helpers import (
    FLOATS,
    INF,
    LAYOUTS,
    NAN,
    WORKING,
    allocations,
    assert_refuses,
    assert_same,
    each_dtype,
    each_refusal,
    natively,
    normal,
    on,
    random_rois,
    seeded,
    whole_numbers,
    with_gradient,
)


def pool_row(values, spans, bins, device, scale=1.0, dtype=torch.float32):
    """Pools each (x1, x2) from a one-row map. Returns each RoI's bins, and the gradient of their sum."""
    features = torch.tensor(list(values), dtype=dtype, device=device).reshape(1, 1, 1, -1)
    rois = torch.tensor([[0, x1, 0, x2, 0] for x1, x2 in spans], dtype=torch.float64, device=device)
    grad = torch.ones(len(spans), 1, 1, bins)
    out, gradient = with_gradient(roi_pool, features, rois, (1, bins), scale, grad=grad)
    transposed = roi_pool(features.mT, rois[:, [0, 2, 1, 4, 3]], (bins, 1), scale)
    assert_same(transposed.mT, out)
    return out.flatten(1).tolist(), gradient.flatten().tolist()


@each_dtype(FLOATS)
def test_a_worked_example(each_device, dtype):
    features = torch.tensor([[[[1, 9, 2, 0], [4, 3, 8, 1], [7, 0, 5, 6]]]], dtype=dtype, device=each_device)
    rois = torch.tensor([[0.0, 0, 0, 48, 32]], device=each_device)
    out, gradient = with_gradient(
        roi_pool, features, rois, 2, 1 / 16, grad=torch.tensor([[[[1, 2], [4, 8]]]])
    )
    assert out.dtype == dtype
    assert out.tolist() == [[[[9, 8], [7, 8]]]]
    assert gradient.tolist() == [[[[0, 1, 0, 0], [0, 0, 10, 0], [4, 0, 0, 0]]]]


@each_dtype(WORKING)
def test_the_last_bin_ends_with_the_roi(device, dtype):
    assert pool_row(range(64), [(0, 56)], 7, device, dtype=dtype)[0] == [[8, 16, 24, 32, 40, 48, 56]]
    out, _ = pool_row(range(128), [(0, 113), (0, 120)], 7, device, dtype=dtype)
    assert [bins[-1] for bins in out] == [113, 120]


@natively
@each_dtype(WORKING)
def test_bin_edges_are_exact_at_every_extent(each_device, dtype):
    ramps = torch.stack([torch.arange(410), -torch.arange(410)]).reshape(1, 2, 1, -1).to(each_device, dtype)
    extents = torch.arange(1, 401)[:, None]
    rois = torch.tensor([[0, 3, 0, 2 + extent, 0] for extent in range(1, 401)], device=each_device)
    for bins in range(1, 31):
        last, negated_first = roi_pool(ramps, rois, (1, bins))[:, :, 0].long().unbind(1)
        assert_same(-negated_first, 3 + torch.arange(bins) * extents // bins)
        assert_same(last, 2 + (torch.arange(1, bins + 1) * extents + bins - 1) // bins)


def test_halves_round_away_from_zero(device):
    corners = [0.5, 1.5, 2.5, 0.49999997, -0.49999997]
    assert pool_row(range(10, 15), [(x, x) for x in corners], 1, device)[0] == [[11], [12], [13], [10], [10]]
    assert pool_row(range(10, 15), [(-0.5, 1), (-2.5, -0.5)], 3, device)[0] == [[0, 10, 11], [0, 0, 0]]
    assert pool_row(range(10, 15), [(8, 8), (40, 40)], 1, device, scale=1 / 16)[0] == [[11], [13]]


@each_dtype(FLOATS)
def test_geometry_is_float64_only_for_float64_features(each_device, dtype):
    out, _ = pool_row([10, 11], [(0.5 - 1e-12,) * 2], 1, each_device, dtype=dtype)
    assert out == [[10 if dtype == torch.float64 else 11]]


def test_an_inverted_roi_is_its_first_cell(device):
    assert pool_row([5, 6, 7, 8], [(2, 0)], 2, device) == ([[7, 7]], [0, 0, 2, 0])


def test_an_empty_bin_gives_zero_and_no_gradient(device):
    assert pool_row([-5, -6], [(-2, 3)], 3, device) == ([[0, -5, 0]], [1, 0])


def test_gradients_add_up_over_rois_and_bins(device):
    assert pool_row([1, 9, 2], [(0, 1), (1, 2)], 1, device) == ([[9], [9]], [0, 2, 0])
    assert pool_row([1, 9, 2], [(0, 2)], 2, device) == ([[9, 9]], [0, 2, 0])


@pytest.mark.parametrize(
    ("dtype", "reach"),
    [
        (torch.float32, 1e5),
        (torch.float32, 3e9),
        (torch.float32, 3e38),
        (torch.float64, 1e300),
        (torch.float64, 1.7e308),
    ],
    ids=str,
)
def test_a_huge_roi_holds_the_map_in_its_middle_bin(device, dtype, reach):
    assert pool_row([1, 9, 2], [(-reach, reach)], 7, device, dtype=dtype) == (
        [[0, 0, 0, 9, 0, 0, 0]],
        [0, 1, 0],
    )


def test_a_roi_that_starts_far_off_the_map_includes_its_last_cell(device):
    assert pool_row([1, 9, 20], [(-70_000, 1)], 1, device) == ([[9]], [0, 1, 0])


# A 2x2 bin in row order, its maximum, and the cell that takes the gradient.
BINS = [
    ([1, 7, 7, 7], 7, 1),
    ([-3, -2, -1, -1], -1, 2),
    ([-0.0, 0.0, 0.0, 0.0], -0.0, 0),
    ([0.0, -0.0, -0.0, -0.0], 0.0, 0),
    ([-INF] * 4, -INF, 0),
    ([1, INF, INF, 2], INF, 1),
    ([NAN, 9, INF, 1], NAN, 0),
    ([9, NAN, NAN, INF], NAN, 2),
    ([NAN] * 4, NAN, 3),
]


@each_dtype(FLOATS)
@pytest.mark.parametrize("channels", [1, 64])
@pytest.mark.parametrize("count", [6, 9], ids=["numbers", "nan"])
def test_winners_are_those_of_max_pool2d(device, count, channels, dtype):
    cells, maxima, winners = (torch.tensor(column) for column in zip(*BINS[:count], strict=True))
    features = LAYOUTS["channels_last"](
        cells.reshape(-1, 1, 2, 2).repeat(1, channels, 1, 1).to(device, dtype)
    )
    boxes = [torch.tensor([[0.0, 0, 1, 1]], device=device)] * count
    grad = torch.ones(count, channels, 1, 1)
    out, gradient = with_gradient(roi_pool, features, boxes, 1, grad=grad)
    for found in (out, roi_pool(features, boxes, 1)):
        assert_same(found[:, -1, 0, 0], maxima.to(dtype))
        assert found[2:4, -1, 0, 0].signbit().tolist() == [True, False]
    assert_same(gradient[:, -1].flatten(1), torch.eye(4, dtype=dtype)[winners])
    plain = features.cpu().double().contiguous()
    assert_same((out.double(), gradient.double()), with_gradient(torch.max_pool2d, plain, 2, grad=grad))


@on("cpu")
@each_dtype([torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_a_lone_nan_is_seen_anywhere_in_a_channel_block(device, layout, dtype):
    features = LAYOUTS[layout](normal(1, 131, 10, 18, dtype=dtype))
    rois = torch.tensor([[0.0, 0, 0, 17, 9]] * 2)
    for step in range(0, 180, 7):
        spoilt = features.clone()
        spoilt[0, -step % 131, -(step // 18) - 1, -(step % 18) - 1] = NAN
        assert_same(roi_pool(spoilt, rois, (5, 9))[:1], torch.max_pool2d(spoilt, 2))


@each_dtype([torch.float16, torch.bfloat16])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_every_16_bit_value_passes_through(device, layout, dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype).reshape(1, 256, 16, 16).to(device)
    out = roi_pool(LAYOUTS[layout](values), torch.tensor([[0.0, 0, 0, 15, 15]], device=device), 16)
    assert_same(out.isnan(), values.isnan())
    assert_same(out.view(torch.int16)[~values.isnan()], values.view(torch.int16)[~values.isnan()])


@on("cpu")
@each_dtype([torch.float16, torch.bfloat16])
def test_every_16_bit_value_passes_through_when_read_in_place(device, dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    features = torch.zeros(2**16, 1, 1, 16, dtype=dtype)
    features[:, 0, 0, 0] = values
    out = roi_pool(features, torch.arange(2**16)[:, None] * torch.tensor([1, 0, 0, 0, 0]), 1).flatten()
    assert_same(out.isnan(), values.isnan())
    assert_same(out.view(torch.int16)[~values.isnan()], values.view(torch.int16)[~values.isnan()])


@each_dtype([torch.float16, torch.bfloat16])
def test_16_bit_gradients_round_as_torch_does(each_device, deterministic, dtype):
    grad = torch.randint(-(2**15), 2**15, (2, 32, 8, 16), generator=seeded(0)).short().view(dtype)
    grad[1, ::2] = grad[0, ::2] * 0.37
    features = torch.zeros(1, 32, 8, 16, dtype=dtype, device=each_device)
    rois = torch.tensor([[0.0, 0, 0, 15, 7]] * 2, device=each_device)
    _, gradient = with_gradient(roi_pool, features, rois, (8, 16), grad=grad)
    assert_same(gradient[0], (grad[0].float() + grad[1].float()).to(dtype))


@functools.cache
def hostile_features(channels):
    features = whole_numbers(2, channels, 5, 18, reach=3)
    return features.masked_fill(features == -3, -INF).masked_fill(normal(*features.shape, seed=2) > 2.2, NAN)


CORNERS = st.integers(-12, 48).map(lambda n: n / 2) | st.floats(-30, 60, width=32) | st.floats(width=32)


@given(
    rois=st.lists(st.tuples(st.integers(0, 1), *[CORNERS] * 4), min_size=1, max_size=3),
    bins=st.tuples(st.integers(1, 4), st.integers(1, 7)),
    scale=st.sampled_from([1.0, 0.5, 0.3]),
    channels=st.sampled_from([1, 19]),
)
def test_any_corners_match_the_reference(each_device, rois, bins, scale, channels):
    features, rois = hostile_features(channels), torch.tensor(rois)
    found = with_gradient(roi_pool, features.to(each_device), rois.to(each_device), bins, scale)
    assert_same(found, with_gradient(reference.roi_pool, features, rois, bins, scale))


@pytest.mark.parametrize("bins", [(7, 7), (2, 4)], ids=str)
def test_matches_torchvision(device, bins):
    features = whole_numbers(2, 5, 14, 18, reach=30)
    rois = random_rois(20, features.shape) * torch.tensor([1, 16, 16, 16, 16])
    found = with_gradient(roi_pool, features.to(device), rois.to(device), bins, 1 / 16)
    assert_same(found, with_gradient(torchvision.ops.roi_pool, features, rois, bins, 1 / 16))


@natively
@pytest.mark.parametrize(("key", "channels"), [("rois_test", 136), ("rois_train", 16)])
def test_matches_torchvision_on_real_proposals(each_device, proposals, key, channels):
    features, rois = normal(1, channels, 38, 50).relu(), proposals[key]
    found = with_gradient(roi_pool, features.to(each_device), rois.to(each_device), 7, 1 / 16)
    assert_same(found, with_gradient(torchvision.ops.roi_pool, features, rois, 7, 1 / 16))


def test_signatures_are_torchvisions():
    def parameters(function):
        return [(entry.name, entry.default) for entry in inspect.signature(function).parameters.values()]

    theirs = torchvision.ops
    assert parameters(roi_pool) == parameters(theirs.roi_pool)
    assert parameters(RoIPool) == parameters(theirs.RoIPool)
    assert parameters(RoIPool.forward) == parameters(theirs.RoIPool.forward)
    assert repr(RoIPool((7, 3), 0.25)) == repr(theirs.RoIPool((7, 3), 0.25))


@on("cpu", "emulated", fixture="device_backend")
@pytest.mark.parametrize("needs_grad", [False, True])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_argmax_is_recorded_only_for_a_gradient(device_backend, mode, needs_grad):
    features, rois = (
        normal(1, 8, 9, 9).double().requires_grad_(needs_grad),
        random_rois(4, (1, 8, 9, 9)).double(),
    )
    with mode(), allocations() as sizes:
        out = roi_pool(features, rois, 3)
    recorded = needs_grad and mode is torch.enable_grad
    assert out.requires_grad == recorded
    assert sizes == ([out.nbytes, 2 * out.numel()] if recorded else [out.nbytes])


def test_the_argmax_numbers_cells_past_2_to_the_31(each_device):
    features = torch.tensor(5.0, device=each_device).expand(1, 1, 2**16 - 1, 2**16)
    rois = torch.tensor([[0.0, 65534, 65534, 65537, 65534]], device=each_device)
    out, argmax = torch.ops.roiops.roi_pool_with_argmax([features], rois, [1, 2], False, [1.0], 1.0)
    assert out.flatten().tolist() == [5, 0]
    assert (argmax.long() % 2**32).flatten().tolist() == [65534 * 65536 + 65534, 2**32 - 1]


@pytest.mark.parametrize("narrow", [True, False])
@pytest.mark.parametrize("channels", [3, 20, 72])
def test_both_widths_of_argmax_give_both_derivatives(device, narrow, channels):
    shape = (2, channels, 5, 9)
    features, rois = normal(*shape).to(device).requires_grad_(), random_rois(9, shape).to(device)
    grad = whole_numbers(9, channels, 3, 4, reach=4).to(device).requires_grad_()
    found, expected = [], []
    ours = torch.ops.roiops.roi_pool_with_argmax([features], rois, [3, 4], narrow, [1.0], 1.0)[0]
    for out, results in ((ours, found), (reference.roi_pool(features, rois, (3, 4)), expected)):
        results += torch.autograd.grad(out, features, grad, create_graph=True)
        results += torch.autograd.grad(results[0], grad, features.detach())
    assert_same(found, expected)


@natively
@pytest.mark.parametrize("sides", [(255, 257), (256, 256)])
def test_the_last_cell_is_not_mistaken_for_an_empty_bin(each_device, sides):
    features = torch.ones(1, 1, *sides, device=each_device)
    rois = torch.tensor([[0.0, sides[1] - 1, sides[0] - 1, sides[1], sides[0]]], device=each_device)
    gradient = with_gradient(roi_pool, features, rois, 2, grad=torch.ones(1, 1, 2, 2))[1]
    assert (gradient[0, 0, -1, -1].item(), gradient.sum().item()) == (1, 1)


BACKWARD = {
    "grad": torch.ones(2, 3, 2, 2),
    "rois": torch.tensor([[0.0, 0, 0, 3, 3]] * 2),
    "argmax": torch.zeros(2, 3, 2, 2, dtype=torch.int32),
    "sizes": [1, 4, 4],
    "channels_last": False,
    "scales": [1.0],
    "min_cells": 1.0,
}


@natively
@each_refusal(
    [
        ({"grad": torch.ones(2, 3, 4)}, ValueError, r"(grad|argmax).*\[2, 3, 4\]"),
        ({"grad": torch.ones(2, 3, 2, 2).long()}, TypeError, "grad.*got torch.int64"),
        ({"rois": torch.zeros(3, 5)}, ValueError, "grad.*3 boxes"),
        ({"argmax": torch.zeros(1, 3, 2, 2).int()}, ValueError, r"argmax.*\[1, 3, 2, 2\]"),
        ({"argmax": torch.zeros(2, 3, 2, 2).long()}, ValueError, "argmax must be int16.*int64"),
        ({"argmax": torch.zeros(2, 3, 2, 2).int().to_sparse()}, TypeError, "argmax.*dense"),
        ({"sizes": [1, 4]}, ValueError, r"sizes.*got \[1, 4\]"),
        ({"sizes": [1, -4, 4]}, ValueError, "-4"),
        ({"sizes": [0, 4, 4]}, ValueError, "one image"),
        ({"scales": [1.0, 0.5]}, ValueError, "scales.*1 levels"),
        ({"min_cells": 0.0}, ValueError, "min_cells.*got 0.0"),
    ]
)
def test_the_backward_op_checks_its_arguments(each_device, changes, error, message):
    assert_refuses(torch.ops.roiops.roi_pool_backward, BACKWARD, changes, error, message, each_device)


@pytest.mark.parametrize("side", [2, 4], ids=["crowded", "sparse"])
@pytest.mark.parametrize("cell", [16, 2**31 - 1, -(2**31), -2])
def test_the_backward_op_ignores_winners_off_the_map(device, cell, side):
    grad, rois, argmax = (BACKWARD[key].to(device) for key in ("grad", "rois", "argmax"))
    found = torch.ops.roiops.roi_pool_backward(grad, rois, argmax + cell, [1, side, side], False, [1.0], 1.0)
    assert_same(found, [torch.zeros(1, 3, side, side)])


@pytest.mark.parametrize("extent", [4, 8, 16])
def test_28_bins_end_exactly_where_a_cell_does(each_device, extent):
    ramp = torch.arange(20.0, device=each_device).view(1, 1, 1, 20)
    pooled = roi_pool(ramp, ramp.new_tensor([[0, 0, 0, extent - 1, 0]]), (1, 28))
    assert pooled.flatten().tolist() == [-(-(i + 1) * extent // 28) - 1 for i in range(28)]
