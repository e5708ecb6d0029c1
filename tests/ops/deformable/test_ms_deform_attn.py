import itertools
from functools import partial

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import roiops
from benchmarks.deformable.ms_deform_attn import by_grid_sample
from roiops import reference
from roiops._ops.deformable.ms_deform_attn import forward_op
from tests.ops.deformable.helpers import SHAPES, assert_within_rounding, attention_inputs, with_gradients
from tests.ops.helpers import (
    FLOATS,
    INF,
    LAYOUTS,
    NAN,
    assert_near,
    assert_refuses,
    assert_same,
    assert_threads_change_nothing,
    each_dtype,
    each_refusal,
    moved,
    natively,
    normal,
    on,
    spaced,
    spoiled,
)


def attention(library=roiops, shapes=SHAPES, points=None, discrete=False):
    return lambda value, *rest: library.ms_deform_attn(value, shapes, *rest, points, discrete)


def assert_as_reference(tensors, device, wanted=None, **options):
    expected = with_gradients(attention(reference, **options), tensors, wanted=wanted)
    assert_within_rounding(with_gradients(attention(**options), tensors, device, wanted), expected)


def at_points(cells, locations, device, weight=1.0, discrete=False, library=roiops):
    """On one map of one channel, a query for each location: the outputs, and the gradients of their sum."""
    cells, locations = torch.tensor(cells), torch.tensor(locations).view(1, -1, 1, 1, 2)
    tensors = [cells.view(1, -1, 1, 1), locations, torch.full(locations.shape[:-1], weight)]
    leaves = [each.to(device).requires_grad_() for each in tensors]
    out = attention(library, [tuple(cells.shape)], None, discrete)(*leaves)
    return [each.flatten().tolist() for each in (out, *torch.autograd.grad(out.sum(), leaves))]


@pytest.mark.parametrize("library", [roiops, reference], ids=["kernel", "reference"])
def test_small_values(device, library):
    locations = [[0.25, 0.25], [0.5, 0.5], [0.625, 0.25], [1, 1]]
    out, of_value, of_locations, of_weights = at_points(
        [[1.0, 2], [4, 8]], locations, device, 2.0, False, library
    )
    assert out == [2, 7.5, 3.5, 4]
    assert of_value == [3, 2, 0.5, 1]
    assert of_locations == [4, 12, 10, 18, 4, 21, -16, -16]
    assert of_weights == [1, 3.75, 1.75, 2]


@pytest.mark.parametrize("library", [roiops, reference], ids=["kernel", "reference"])
def test_a_discrete_point_reads_one_cell_clamped_into_the_map(device, library):
    locations = [[0.1, 0.2], [0.125, 0.25], [-9, 9], [INF, -INF], [NAN, 0.5]]
    found = at_points([[1.0, 2, 3, 4], [5, 6, 7, 8]], locations, device, 2.0, True, library)
    assert found == [[2, 12, 10, 8, 0], [2, 0, 0, 2, 2, 2, 0, 0], [0] * 10, [1, 6, 5, 4, 0]]


@pytest.mark.parametrize("weight", [1.0, NAN, INF])
def test_a_point_off_the_map_adds_nothing_and_has_no_gradient(device, weight):
    outside = [-0.25, 1.25, -3, 3e9, -3e9, 1e38, INF, -INF, NAN]  # the first two lie at -1 and at the size
    locations = [pair for each in outside for pair in ([each, 0.5], [0.5, each])]
    for values in at_points([[NAN, INF], [1, NAN]], locations, device, weight):
        assert set(values) == {0}


def test_a_corner_off_the_map_is_not_read_from_the_cells_beside_it(device):
    cells = [[NAN] * 4, [2, NAN, NAN, 4], [2, NAN, NAN, 4], [NAN] * 4]
    out, _, of_locations, of_weights = at_points(cells, [[0.0, 0.5], [1, 0.5]], device)
    assert out == of_weights == [1, 2] and of_locations == [8, 0, -16, 0]


@pytest.mark.parametrize("queries", [3, 60])
def test_nan_and_infinity_reach_what_they_reach_in_the_reference(device, either_backward, queries):
    tensors = attention_inputs(queries=queries, channels=8)
    for place in range(3):
        given = [spoiled(each) if at == place else each for at, each in enumerate(tensors)]
        found, expected = (with_gradients(attention(x), given, device) for x in (roiops, reference))
        # Whether infinities of both signs meet depends on the order of the sums.
        assert_within_rounding(*([x.nan_to_num(NAN, NAN, NAN) for x in each] for each in (found, expected)))


@pytest.mark.parametrize("points", [(3, 2), (9,)], ids=str)
def test_it_equals_grid_sample(each_device, points):
    tensors, counts = (
        [x.double() for x in attention_inputs(points=points)],
        [2] * 3 if points[1:] else [2, 4, 3],
    )
    expected = with_gradients(partial(by_grid_sample, SHAPES, counts), tensors)
    assert_near(with_gradients(attention(points=counts), tensors, each_device), expected)


@natively
@pytest.mark.parametrize("discrete", [False, True])
def test_first_and_second_derivatives(each_device, deterministic, discrete):
    shapes = [(2, 3), (1, 2)]
    tensors = attention_inputs(shapes, (2, 1), images=1, queries=2, channels=2)
    leaves = [each.to(each_device, torch.float64).requires_grad_() for each in tensors]
    assert gradcheck(attention(shapes=shapes, discrete=discrete), leaves)
    assert gradgradcheck(attention(shapes=shapes, discrete=discrete), leaves, fast_mode=True)


@each_dtype(FLOATS)
def test_every_number_of_channels(device, either_backward, dtype):
    for index, channels in enumerate([1, 2, 3, 4, 8, 13, 16, 24, 32, 40, 64, 67, 136]):
        # With many queries for its cells, the CPU first copies a head.
        tensors = attention_inputs(images=1, queries=[3, 33][index % 2], channels=channels)
        assert_as_reference([each.to(dtype) for each in tensors], device)


@pytest.mark.parametrize("discrete", [False, True])
@pytest.mark.parametrize("queries", [1, 70])
def test_every_number_of_points(device, either_backward, queries, discrete):
    for counts in ([1, 0, 0], [3, 6, 3], [0, 4, 4], [4, 8, 4], [17, 1, 19]):
        tensors = attention_inputs(points=(sum(counts),), images=1, queries=queries, channels=16)
        assert_as_reference(tensors, device, points=counts, discrete=discrete)


def test_the_most_levels_and_points(each_device):
    shapes = [(1 + level % 3, 2) for level in range(32)]
    assert_as_reference(attention_inputs(shapes, (32, 128), 1, 2, 1), each_device, shapes=shapes)


@pytest.mark.parametrize("queries", [2, 700])
def test_an_encoders_sizes(each_device, either_backward, queries):
    shapes = [(20, 27), (10, 14), (5, 7), (3, 4)]
    assert_as_reference(attention_inputs(shapes, (4, 4), 1, queries, 3, 32), each_device, shapes=shapes)


@each_dtype(FLOATS)
def test_each_tensor_may_have_its_own_dtype(each_device, dtype):
    value, locations, weights = attention_inputs(channels=16)
    for first, second in [
        *zip(FLOATS, FLOATS[::-1], strict=True),
        (torch.float32, dtype),
        (dtype, torch.float32),
    ]:
        assert_as_reference([value.to(dtype), locations.to(first), weights.to(second)], each_device)


@each_dtype([torch.float16, torch.bfloat16])
def test_half_precision_is_summed_in_float32(device, either_backward, dtype):
    tensors = [
        torch.ones(1, 1, 1, 2, dtype=dtype),
        torch.full((1, 50, 1, 80, 2), 0.5),
        torch.ones(1, 50, 1, 80),
    ]
    value, *points = moved(tensors, device)
    out = roiops.ms_deform_attn(value.requires_grad_(), [(1, 1)], *points)
    out.sum().backward()
    assert set(out.flatten().tolist()) == {80} and value.grad.flatten().tolist() == [4000, 4000]


@natively
def test_autocast_changes_nothing(each_device, deterministic):
    value, *points = attention_inputs()
    for tensors in ([value, *points], [value.bfloat16(), *points]):
        with torch.autocast(each_device.type, torch.bfloat16):
            found = with_gradients(attention(), tensors, each_device)
        assert_same(found, with_gradients(attention(), tensors, each_device))


@pytest.mark.parametrize("queries", [2, 40])
def test_any_strides(device, deterministic, queries):
    value, *points = moved(attention_inputs(queries=queries, channels=8), device)
    expected = with_gradients(attention(), [value, *points], device)
    views = [arrange(value) for arrange in LAYOUTS.values()]
    for view in [*views, value.transpose(1, 2).contiguous().transpose(1, 2)]:
        assert_within_rounding(with_gradients(attention(), [view, *map(spaced, points)], device), expected)
    for dim in range(4):
        assert_as_reference([value.narrow(dim, 0, 1).expand_as(value), *points], device)


@pytest.mark.parametrize("queries", [2, 40])
def test_only_some_gradients(device, either_backward, queries):
    tensors = attention_inputs(queries=queries, channels=8)
    for wanted in [*itertools.combinations(range(3), 1), *itertools.combinations(range(3), 2)]:
        assert_as_reference(tensors, device, wanted)


@pytest.mark.parametrize("queries", [1, 30])
def test_a_value_whose_cells_are_adjacent(device, queries):
    """It is read in place for a few points, and transposed for more."""
    shapes = [(12, 15), (2, 3)]
    value, *points = moved(attention_inputs(shapes, (2, 2), queries=queries), device)
    assert_as_reference([value.movedim(1, 3).contiguous().movedim(3, 1), *points], device, shapes=shapes)


def test_every_form_of_shapes_and_points(each_device, deterministic):
    tensors = attention_inputs()
    expected = with_gradients(attention(), tensors, each_device)
    table = torch.tensor(SHAPES)
    for shapes in (
        table,
        table.to(each_device),
        spaced(table.int()),
        table.tolist(),
        tuple(SHAPES),
        list(table),
        table.numpy(),
    ):
        assert_same(with_gradients(attention(shapes=shapes), tensors, each_device), expected)
    value, locations, weights = moved(tensors, each_device)
    for points in (None, [2, 2, 2], (2, 2, 2)):
        assert_same(attention(points=points)(value, locations.flatten(3, 4), weights.flatten(3)), expected[0])


def test_levels_may_start_anywhere(each_device):
    """The adapters pass on their libraries' `level_start_index`."""
    value, *points = attention_inputs()
    table, starts = torch.tensor(SHAPES, device=each_device), torch.tensor([17, 14, 0], device=each_device)

    def scattered(value, *points):
        first, second, third = value.split([35, 3, 12], dim=1)
        cells = torch.cat([third, torch.full_like(third[:, :2], NAN), second, first], dim=1)
        return forward_op(cells, *points, table, starts, [], None, False)

    expected = with_gradients(attention(reference), [value, *points])
    assert_within_rounding(with_gradients(scattered, [value, *points], each_device), expected)


@on("emulated", "cuda")
@pytest.mark.parametrize("side", [0, -3, 9, 2**16, 2**31, 2**40])
def test_wrong_shapes_on_a_gpu_stay_within_value(device, either_backward, side):
    shapes = torch.tensor([(5, 7), (side, side), (6, side)], device=device)
    value, *points = moved(attention_inputs(), device)
    fenced = torch.nn.functional.pad(value, (0, 0, 0, 0, 200, 200), value=NAN)[:, 200:-200]
    assert with_gradients(attention(shapes=shapes), [fenced, *points], device)[0].isfinite().all()


@pytest.mark.parametrize(
    "sizes", [{"images": 0}, {"queries": 0}, {"heads": 0}, {"channels": 0}, {"points": (3, 0)}], ids=str
)
def test_empty_input(each_device, deterministic, sizes):
    value, locations, _ = tensors = attention_inputs(**sizes)
    out = torch.zeros(*locations.shape[:2], value.shape[2] * value.shape[3])
    assert_same(with_gradients(attention(), tensors, each_device), [out, *map(torch.zeros_like, tensors)])


@on("cpu")
@pytest.mark.parametrize(
    ("heads", "queries", "dtype"), [(1, 1500, torch.float32), (7, 300, torch.float16), (8, 40, torch.float32)]
)
def test_threads_change_nothing(backend, heads, queries, dtype):
    shapes = [(30, 31), (9, 8)]
    value, *points = attention_inputs(shapes, (2, 4), 1, queries, heads, 32)
    assert_threads_change_nothing(
        lambda: with_gradients(attention(shapes=shapes), [value.to(dtype), *points])
    )


@on("emulated", "cuda")
def test_the_deterministic_backward_pass_repeats(device, deterministic):
    tensors = attention_inputs(queries=100, channels=8)
    assert_same(*(with_gradients(attention(), tensors, device) for _ in range(2)))


def _points(*shape):
    return {"locations": normal(2, 5, 2, *shape, 2), "weights": normal(2, 5, 2, *shape)}


@each_refusal(
    [
        ({"value": None}, TypeError, "value must be a tensor"),
        ({"value": normal(2, 50, 6)}, ValueError, r"value must be \[B, S, M, D\]"),
        ({"value": normal(2, 50, 2, 3).long()}, TypeError, "value must be float16"),
        ({"value": normal(2, 49, 2, 3)}, ValueError, "spatial_shapes must add up to the 49 cells"),
        ({"shapes": [5, 7]}, TypeError, "spatial_shapes must be a tensor or pairs"),
        ({"shapes": [(5.0, 7), (1, 3), (6, 2)]}, TypeError, "spatial_shapes must be an integer"),
        ({"shapes": torch.tensor(SHAPES).float()}, TypeError, "spatial_shapes must hold integers"),
        ({"shapes": torch.ones(3, 3).long()}, ValueError, r"spatial_shapes must be \[L, 2\]"),
        ({"shapes": []}, ValueError, "spatial_shapes must have 1 to 32 levels, got 0"),
        ({"shapes": [(1, 1)] * 33}, ValueError, "spatial_shapes must have 1 to 32 levels, got 33"),
        ({"shapes": [(-5, -7), (1, 3), (6, 2)]}, ValueError, "spatial_shapes must have sides of 1 to"),
        (_points(2, 2), ValueError, r"locations must be \[2, Q, 2, 3, P, 2\]"),
        ({"locations": normal(2, 5, 2, 3, 2, 2).int()}, TypeError, "locations must be float16"),
        ({"weights": normal(2, 5, 2, 6)}, ValueError, r"weights must be \[2, 5, 2, 3, 2\]"),
        ({"weights": normal(2, 5, 2, 3, 2).to("meta")}, ValueError, "weights must be on the device of value"),
        (_points(7), ValueError, "points_per_level must be 3 counts that add up to 7"),
        (_points(3, 1366), ValueError, "points of a query and head must be at most 4,096"),
        ({"points": [3, 3]}, ValueError, "points_per_level must be 3 counts that add up to 6"),
        (_points(6) | {"points": [4, 3, -1]}, ValueError, r"points_per_level .* got \[4, 3, -1\]"),
        ({"points": [1, 2, 3]}, ValueError, r"points_per_level must be \[2, 2, 2\]"),
        ({"points": 2}, TypeError, "points_per_level must be a list"),
        ({"discrete": "no"}, TypeError, "discrete must be True or False"),
    ]
)
def test_refusals(changes, error, message):
    valid = {
        "value": normal(2, 50, 2, 3),
        "shapes": SHAPES,
        **_points(3, 2),
        "points": None,
        "discrete": False,
    }
    assert_refuses(roiops.ms_deform_attn, valid, changes, error, message)
