"""The routes that the CPU takes through a pooling call, each at sizes that reach it.

`taking` asserts the route on the cpu-wide back end. The shipped core does not report its routes.
"""

import pytest
import torch

import roiops
from roiops import reference
from tests.emulator import taking
from tests.ops.helpers import (
    FLOATS,
    INF,
    LAYOUTS,
    NAN,
    WORKING,
    allocations,
    assert_near,
    assert_same,
    each_dtype,
    normal,
    on,
    random_rois,
    threads,
    whole_numbers,
    with_gradient,
)
from tests.ops.tables import POOLING_OPS, each_pooling_op

pytestmark = on("cpu")
each_dense_layout = pytest.mark.parametrize("layout", ["contiguous", "channels_last"])


def hostile(*shape, dtype=torch.float32):
    """Many ties, zeros of both signs, and a few values that are not finite."""
    features, draws = whole_numbers(*shape, reach=2) * normal(*shape, seed=3).sign(), normal(*shape, seed=2)
    for value, where in ((NAN, draws > 2.7), (INF, draws < -2.7), (-INF, draws.abs() < 0.01)):
        features[where] = value
    return features.to(dtype)


# Shape, RoIs, their longest side, the columns that they lie in, the routes that every op takes.
BANDS = {
    "channel_blocks": ((1, 66, 60, 600), 90, 6, 12, ["backward_channel_block"]),
    "planes": ((2, 66, 60, 600), 12, 9, 600, ["backward_in_place"]),
    "large_rois": ((2, 66, 60, 600), 5, 150, 600, []),
    "few_channels": ((1, 5, 300, 1000), 7, 300, 1000, []),
}


@each_pooling_op
@each_dense_layout
@each_dtype([torch.float16, torch.float32])
@pytest.mark.parametrize("case", BANDS)
def test_a_gradient_of_several_bands_is_written_in_full(op, backend, deterministic, case, dtype, layout):
    """In deterministic mode, torch fills new tensors with NaN."""
    shape, count, side, columns, routes = BANDS[case]
    plane = whole_numbers(shape[0], 1, *shape[2:], reach=50)
    rois = random_rois(count, (*shape[:3], columns), side)
    rois[0, 2::2] = torch.tensor([3, shape[2] - 3])
    grad, signs = whole_numbers(count, 1, 3, 4, reach=4), normal(shape[1], 1, 1).sign()
    expected = with_gradient(op.reference, plane, rois, (3, 4), 1.0, grad=grad)[1] * signs
    features = LAYOUTS[layout](plane.to(dtype).expand(shape))
    routes = ["backward_in_bands", *routes]
    found = taking(routes, with_gradient, op.public, features, rois, (3, 4), 1.0, grad=grad * signs)[1]
    with threads(3):
        assert_same(with_gradient(op.public, features, rois, (3, 4), 1.0, grad=grad * signs)[1], found)
    assert_near(found, expected.to(dtype))


@each_pooling_op
@each_dtype([torch.float16, torch.bfloat16])
def test_a_16_bit_backward_allocates_only_the_gradient(op, backend, dtype):
    features = normal(2, 8, 30, 30, dtype=dtype).requires_grad_()
    out = op.public(features, random_rois(5, features.shape), 3, 1.0)
    grad = torch.ones_like(out)
    with allocations() as sizes:
        torch.autograd.grad(out, features, grad)
    assert sizes == [features.nbytes]


@each_dtype(FLOATS)
@pytest.mark.parametrize("layout", ["contiguous", "spaced", "channels_last"])
@pytest.mark.parametrize(
    ("channels", "bins", "side"), [(1, 1, 4), (3, 1, 7), (1, (2, 8), 9), (1, 1, 90), (1, (3, 7), 90)], ids=str
)
def test_planes_choose_the_winners_of_the_reference(backend, channels, bins, side, layout, dtype):
    features = hostile(2, channels, 12, 45, dtype=dtype)
    rois = random_rois(20, features.shape, side)
    routes = ["forward_unplanned", "backward_unplanned" if dtype in WORKING else "backward_in_place"]
    found = taking(routes, with_gradient, roiops.roi_pool, LAYOUTS[layout](features), rois, bins)
    expected = with_gradient(reference.roi_pool, features, rois, bins)
    assert_same(found, expected)
    for out in (found[0], roiops.roi_pool(LAYOUTS[layout](features), rois, bins)):
        assert_same(out[out == 0].signbit(), expected[0][out == 0].signbit())


@each_dtype(WORKING)
@pytest.mark.parametrize("ratio", [1, 2, 3, -1])
@pytest.mark.parametrize(
    ("channels", "bins", "route"),
    [
        (1, 1, "forward_unplanned"),
        (3, 2, "forward_unplanned"),
        (1, 9, "forward_unplanned"),
        (70, 5, "forward_shared_channel_block"),
    ],
)
@pytest.mark.parametrize("finite", [True, False], ids=["finite", "hostile"])
def test_no_route_minds_a_cell_of_no_weight(backend, finite, channels, bins, route, ratio, dtype):
    shape = (1, channels, 9, 21)
    features = normal(*shape, dtype=dtype) if finite else hostile(*shape, dtype=dtype)
    corners = random_rois(12, shape, 8)[:, 1:3].floor()
    sides = bins * whole_numbers(
        12, 2, reach=2, seed=4
    )  # so that samples fall on cells, and some run backwards
    rois = torch.cat([torch.zeros(12, 1), corners, corners + sides], dim=1)
    grad = (normal if finite else hostile)(12, channels, bins, bins, dtype=dtype)
    grad[0, 0, 0, 0] = 1 if finite else INF
    arguments = (features, rois, bins, 1.0, ratio, True)
    if channels == 3 and ratio in (3, -1):  # enough samples to be worth a plan
        route = "forward_in_place"
    assert_near(
        taking([route], with_gradient, roiops.roi_align, *arguments, grad=grad),
        with_gradient(reference.roi_align, *arguments, grad=grad),
    )


@each_pooling_op
@each_dense_layout
@each_dtype([torch.bfloat16, torch.float32, torch.float64])
def test_a_few_large_rois_are_read_in_place(op, backend, dtype, layout):
    features = whole_numbers(1, 87, 40, 70, reach=99, dtype=dtype)
    # Adaptive sampling reads every cell, which makes it worth copying a wide RoI.
    rois = torch.tensor([[0, 1.0, 2, 4 if op is POOLING_OPS["roi_align_adaptive"] else 66, 38]])
    found = taking(
        ["forward_in_place"], with_gradient, op.public, LAYOUTS[layout](features), rois, (2, 3), 1.0
    )
    assert_near(found, with_gradient(op.reference, features, rois, (2, 3), 1.0))


@each_pooling_op
@each_dtype(WORKING)
@pytest.mark.parametrize("channels", [144, 131])
def test_a_large_output_is_that_of_its_parts(op, backend, channels, dtype):
    features = normal(2, channels, 9, 11, dtype=dtype)
    rois = random_rois(700, features.shape)
    rois[5, 1] = NAN
    parts = [op.public(features, part, 7, 1.0) for part in rois.split(70)]
    assert_same(taking(["forward_shared_channel_block"], op.public, features, rois, 7, 1.0), torch.cat(parts))
