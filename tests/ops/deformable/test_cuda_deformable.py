"""What is particular to the CUDA kernels of deformable attention and convolution."""

from functools import partial

import pytest
import torch

import roiops
from roiops import reference
from roiops._ops.deformable import convolution
from roiops._runtime import native
from tests import emulator
from tests.ops.helpers import (
    FLOATS,
    INF,
    NAN,
    assert_near,
    assert_same,
    each_dtype,
    misaligned,
    moved,
    normal,
    on,
    seeded,
    whole_numbers,
)

on_cuda = on("emulated", "cuda", fixture="device_backend")

# The levels' shapes and points, then queries, channels and dtype.
ATTENTION = {
    "groups_divide_a_query": ([(3, 4), (2, 2)], [4, 3], 3, 16, torch.float32),
    "several_rounds_of_points": ([(9, 11), (1, 1), (5, 1)], [6, 0, 5], 150, 32, torch.float16),
    "groups_warps_and_blocks_sum_cells": ([(12, 13), (4, 4), (1, 2)], [1, 2, 4], 120, 8, torch.bfloat16),
    "most_cells_empty": ([(20, 30), (1, 7)], [2, 1], 5, 4, torch.float64),
    "several_passes_of_vectors": ([(3, 4), (2, 1)], [2, 2], 70, 132, torch.float32),
    "several_passes_of_single_channels": ([(3, 4)], [35], 9, 35, torch.float16),
    "one_channel": ([(6, 5), (3, 3)], [3, 3], 40, 1, torch.float32),
}


def attention_inputs(shapes, points, queries, channels, dtype, cells=None):
    """One image of two heads. Locations are multiples of 1/64, so that every sum is exact in float32."""
    value = whole_numbers(1, cells or sum(h * w for h, w in shapes), 2, channels, reach=2, dtype=dtype)
    locations = torch.randint(-8, 73, (1, queries, 2, sum(points), 2), generator=seeded(1)) / 64
    return [value, locations, whole_numbers(*locations.shape[:-1], reach=1, seed=2)]


def convolution_inputs(channels, side, heads, dtype=torch.float32):
    return [
        normal(1, channels, side, side + 1, dtype=dtype),
        normal(1, 18 * heads, side, side + 1, seed=1, dtype=dtype) * 2,
        normal(3, channels, 3, 3, seed=2, dtype=dtype) / channels,
        normal(1, 9 * heads, side, side + 1, seed=3, dtype=dtype),
    ]


def attending(library, shapes, points):
    return lambda value, locations, weights: library.ms_deform_attn(value, shapes, locations, weights, points)


def convolving(library):
    return lambda input, offset, weight, mask: library.deform_conv2d(
        input, offset, weight, padding=1, mask=mask
    )


def with_gradients(function, inputs, wanted=None, grad=None):
    """The output, and the gradients of the inputs at the places in `wanted`, or of all."""
    inputs = [each.detach().requires_grad_(wanted is None or i in wanted) for i, each in enumerate(inputs)]
    out = function(*inputs)
    grad = whole_numbers(*out.shape, reach=2, seed=4) if grad is None else grad
    return [out.detach(), *torch.autograd.grad(out, [x for x in inputs if x.requires_grad], grad.to(out))]


@on_cuda
@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("case", ATTENTION)
def test_attention(request, device_backend, case, ordered):
    if ordered:
        request.getfixturevalue("deterministic")
    shapes, points = ATTENTION[case][:2]
    inputs = attention_inputs(*ATTENTION[case])
    found = with_gradients(attending(roiops, shapes, points), moved(inputs, device_backend.device))
    assert_near(found, with_gradients(attending(reference, shapes, points), inputs))


@on_cuda
def test_a_misaligned_map_is_read_a_channel_at_a_time(device_backend):
    shapes, points = ATTENTION["groups_divide_a_query"][:2]
    value, *rest = inputs = attention_inputs(*ATTENTION["groups_divide_a_query"])
    given = [misaligned(value.to(device_backend.device)), *moved(rest, device_backend.device)]
    found = with_gradients(attending(roiops, shapes, points), given)
    assert_near(found, with_gradients(attending(reference, shapes, points), inputs))


@on_cuda
@pytest.mark.parametrize(
    ("channels", "side", "heads", "tile"),
    [(4, 3, 1, 2**26), (72, 11, 2, 2**26), (9, 5, 1, 2**26), (4, 17, 1, 1)],
    ids=["short_runs", "long_runs_in_two_passes", "single_channels", "tiles_add_up"],
)
def test_convolution(monkeypatch, device_backend, channels, side, heads, tile):
    monkeypatch.setattr(convolution, "CUDA_TILE", tile)
    inputs = convolution_inputs(channels, side, heads)
    found = with_gradients(convolving(roiops), moved(inputs, device_backend.device))
    assert_near(found, with_gradients(convolving(reference), inputs), rtol=1e-4, atol=1e-4)


@on_cuda
@pytest.mark.parametrize("spoiled", ["value", "locations", "weights", "grad"])
def test_values_that_are_not_finite_stay_where_they_belong(device_backend, spoiled):
    shapes, points = [(8, 16), (4, 4)], [2, 1]
    inputs = [*attention_inputs(shapes, points, 20, 12, torch.float32), whole_numbers(1, 20, 24, reach=2)]
    inputs[1] = (inputs[1] * 16).round() / 16  # many points lie on a cell's centre, where shares are 0
    target = inputs[["value", "locations", "weights", "grad"].index(spoiled)].view(-1)[::19]
    target.copy_(torch.tensor([NAN, INF, -INF]).repeat(len(target))[: len(target)])
    given = moved(inputs[:3], device_backend.device)
    found = with_gradients(attending(roiops, shapes, points), given, grad=inputs[3])
    expected = with_gradients(attending(reference, shapes, points), inputs[:3], grad=inputs[3])
    assert_near(found[:2], expected[:2])
    # Between infinity and NaN, a point's gradient depends on the order of its sum.
    assert_near(*([each.nan_to_num(1e9, 1e9, 1e9) for each in side[2:]] for side in (found, expected)))


@pytest.mark.parametrize("op", ["attention", "convolution"])
def test_only_the_deterministic_backward_ignores_the_order_of_threads(request, op):
    if op == "attention":
        shapes, points, queries = ATTENTION["groups_warps_and_blocks_sum_cells"][:3]
        inputs = attention_inputs(shapes, points, queries, 4, torch.float32)
        call = partial(with_gradients, attending(roiops, shapes, points), grad=normal(1, queries, 8))
    else:
        inputs, call = convolution_inputs(4, 6, 1), partial(with_gradients, convolving(roiops))

    def bits_in(order):
        with emulator.emulated(order):
            return [each.view(torch.int32) for each in call(inputs)]

    assert not torch.equal(bits_in("forward")[1], bits_in("random")[1])
    request.getfixturevalue("deterministic")
    expected = bits_in("forward")
    for order in ("reverse", "random"):
        assert_same(bits_in(order), expected)


# For 24 cells: the shapes and starts on the device, and the levels that they count as. None is an empty one.
UNCHECKED = {
    "in_order": ([(4, 5), (2, 2)], None, [(4, 5, 0), (2, 2, 20)]),
    "too_many_cells": ([(3, 5), (4, 4)], None, [(3, 5, 0), (4, 4, 15)]),
    "no_cells_left": ([(5, 5), (2, 2)], None, [(5, 5, 0), None]),
    "overlapping": ([(4, 5), (6, 3)], [2, 5], [(4, 5, 2), (6, 3, 5)]),
    "cells_left_over": ([(2, 2), (1, 3)], [15, 3], [(2, 2, 15), (1, 3, 3)]),
    "negative_sides": ([(-4, -5), (2, 2)], None, [None, (2, 2, 0)]),
    "sides_that_overflow": ([(2**32 + 2, 2), (2**62, 2**62)], None, [None, None]),
    "longest_sides": ([(2, 2), (2**24, 2**24)], None, [(2, 2, 0), None]),
    "wild_starts": ([(2, 2), (2, 2)], [-1, 2**63 - 1], [None, None]),
}


@on_cuda
@pytest.mark.parametrize("case", UNCHECKED)
def test_shapes_on_the_device_never_lead_out_of_bounds(device_backend, case):
    shapes, starts, levels = UNCHECKED[case]
    inputs, device = attention_inputs(shapes, [2, 2], 30, 4, torch.float32, cells=24), device_backend.device
    inputs[1] += 1 / 128  # no point is at the first cells of the longest sides
    tensors = [each and torch.tensor(each, device=device) for each in (shapes, starts)]

    def expected(value, locations, weights):
        padded = torch.cat([value, torch.zeros_like(value)], dim=1)
        total = 0
        for level, at, factors in zip(levels, locations.split(2, 3), weights.split(2, 3), strict=True):
            height, width, first = level or (1, 1, 24)
            total += reference.ms_deform_attn(
                padded[:, first : first + height * width], [(height, width)], at, factors
            )
        return total

    found = with_gradients(
        lambda *x: torch.ops.roiops.ms_deform_attn(*x, *tensors, [], None, False), moved(inputs, device)
    )
    assert_near(found, with_gradients(expected, inputs))


@on_cuda
@each_dtype(FLOATS)
def test_transpose(device_backend, dtype):
    work, device = native.work_dtype(torch.empty(0, dtype=dtype)), device_backend.device
    for shape, source, target in [((2, 33, 70), dtype, work), ((3, 65, 2), work, dtype)]:
        matrices = normal(*shape, dtype=source)
        out = torch.empty(matrices.mT.shape, dtype=target, device=device)
        native.core.transpose(source=matrices.to(device), out=out, rows=shape[1], columns=shape[2])
        assert_same(out, matrices.mT.to(target))


@pytest.mark.parametrize(
    ("wanted", "ordered", "expected"),
    [
        ([0, 1, 2], False, "memset points places sort cells"),
        ([0, 1, 2], True, "memset points places sort sort cells"),
        ([0], False, "memset sort places sort cells"),
        ([1, 2], True, "points"),
    ],
)
def test_the_launches_of_attention(request, wanted, ordered, expected):
    if ordered:
        request.getfixturevalue("deterministic")
    shapes, points = ATTENTION["groups_divide_a_query"][:2]
    inputs, found = attention_inputs(*ATTENTION["groups_divide_a_query"]), []
    with emulator.emulated("random"):
        paths = emulator.paths_in(
            lambda: found.extend(with_gradients(attending(roiops, shapes, points), inputs, wanted))
        )
    assert [path.removeprefix("deformable_backward_") for path in paths] == [
        "deformable_forward",
        *expected.split(),
    ]
    assert_near(found, with_gradients(attending(reference, shapes, points), inputs, wanted))


def test_the_launches_of_convolution():
    with emulator.emulated():
        paths = emulator.paths_in(lambda: with_gradients(convolving(roiops), convolution_inputs(4, 3, 1)))
    forward = ["transpose", "transpose", "forward"]  # the input and the weights, then the columns
    backward = ["memset", "points", "places", "sort", "cells", "transpose", "transpose"]
    assert [path.split("_")[-1] for path in paths] == [*forward, *forward, *backward]
