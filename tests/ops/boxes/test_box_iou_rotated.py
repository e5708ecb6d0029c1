import math
from functools import cache

import pytest
import torch

from roiops import box_iou, box_iou_rotated, reference
from roiops._samples import results
from tests.ops.helpers import (
    FLOATS,
    INF,
    NAN,
    WORKING,
    allocations,
    assert_near,
    assert_refuses,
    assert_same,
    each_dtype,
    each_refusal,
    natively,
    normal,
    on,
    random_boxes,
    threads,
)
from tests.ops.rotated_boxes import corners_of, jittered, random_rotated, shifted, true_overlaps, uniform

each_divisor = pytest.mark.parametrize("over", ["union", "first"])
IMPROPER = [
    *([*[1, 1, 4, 2, 30][:i], bad, *[1, 1, 4, 2, 30][i + 1 :]] for i in range(5) for bad in (NAN, INF, -INF)),
    *([1, 1, width, height, 30] for width, height in ((0, 2), (4, 0), (0, 0), (-4, 2), (4, -2), (-4, -2))),
]


def paired(first, second, device, over="union"):
    return box_iou_rotated(first.to(device), second.to(device), True, over).cpu()


def gradients(function, first, second, *options):
    return results(function, (first, second, *options))[1:]


EXACT = [
    ([0, 0, 100, 100, 17], [0, 0, 10, 10, 17], 0.01),
    ([0, 0, 4, 4, 0], [0, 0, 4, 2, 0], 0.5),
    ([5, 7, 4, 4, 33], [5, 7, 4, 2, 33], 0.5),
    ([0, 0, 4, 2, 0], [0, 0, 4, 2, 90], 1 / 3),
    ([0, 0, 4, 2, 0], [1, 0, 2, 4, -270], 0.6),
    ([0, 0, 4, 2, 0], [4, 0, 4, 2, 0], 0),
    ([0, 0, 4, 2, 90], [2, 1, 4, 2, 270], 0),
    ([0, 0, 4, 2, 180], [4, 2, 4, 2, 0], 0),
    ([30000, 30000, 2, 2, 31], [30000, 30000, 2, 2, 31], 1),
    ([0, 0, 8, 2, 1e6], [0, 0, 8, 2, 280], 1),
    ([0, 0, 8, 2, -(2.0**100)], [0, 0, 8, 2, -(2**100 % 360)], 1),
    ([0, 0, 2.0**100, 2.0**90, 20], [0, 0, 2.0**99, 2.0**90, 20], 0.5),
    ([0, 0, 2.0**-100, 2.0**-90, 20], [0, 0, 2.0**-101, 2.0**-90, 20], 0.5),
    ([0, 0, 2.0**40, 2.0**-40, 20], [0, 0, 2.0**40, 2.0**-40, 20], 1),
    ([3e38, 3e38, 3e38, 3e38, 0], [-3e38, -3e38, 3e38, 3e38, 10], 0),
]


@each_dtype(WORKING)
def test_exact_cases(device, dtype):
    first, second, expected = (torch.tensor(column, dtype=dtype) for column in zip(*EXACT, strict=True))
    assert_same(paired(first, second, device), expected)
    assert_same(box_iou_rotated(second.to(device), first.to(device)).diagonal(), expected)


def test_angles_count_counter_clockwise_on_the_screen(device):
    bar, square = torch.tensor([[0.0, 0, 20, 2, 45]]), torch.tensor([[0.0, 0, 2, 2, 45]])
    others = torch.tensor([[5.0, -5, 1, 1, 0], [5, 5, 1, 1, 0], [0, 0, 2, 2, 0]])
    assert_near(
        box_iou_rotated(others[:2].to(device), bar.to(device), over="first"), torch.tensor([[1.0], [0]])
    )
    assert_near(paired(square, others[2:], device), torch.tensor([1 / math.sqrt(2)]))  # an octagon is shared


@each_dtype(WORKING)
def test_other_ways_to_write_the_same_box(device, dtype):
    boxes = random_rotated(500, 1000, (1, 200)).to(dtype)
    assert_same(paired(boxes, boxes, device), torch.ones(500, dtype=dtype))
    quarter = torch.tensor([0, 0, 0, 0, 90])
    nudged = boxes.nextafter(uniform(500, 5, seed=1).to(dtype) * INF)
    for same, error in (
        (boxes[:, [0, 1, 3, 2, 4]] + quarter, 1e-4),
        (boxes + 2 * quarter, 1e-4),
        (nudged, 1e-3),
    ):
        found = paired(boxes, same, device)
        assert found.min() > 1 - error and found.max() <= 1


def _with_sides(boxes, width, height):
    boxes[:, 2:4] *= torch.tensor([width, height], dtype=torch.float64)
    return boxes


def _tiny_on_an_edge(ratio):
    huge = _with_sides(random_rotated(300, 1, (1, 2)), 1000, 1000)
    tiny = _with_sides(
        shifted(huge, 0.5 + uniform(300, seed=1) / ratio, uniform(300, seed=2) / 2), 1 / ratio, 1 / ratio
    )
    tiny[:, 4] = uniform(300, seed=3) * 180
    origin = tiny * torch.tensor([1, 1, 0, 0, 0])
    return tiny - origin, huge - origin


def _near(boxes):
    return boxes, jittered(boxes)


FAMILIES = {
    "any": lambda: (random_rotated(600, 40), random_rotated(600, 40, seed=1)),
    "on a grid": lambda: [
        (random_rotated(600, 4, (1, 6), seed) / torch.tensor([1, 1, 1, 1, 45])).round()
        * torch.tensor([1, 1, 1, 1, 45])
        for seed in (0, 1)
    ],
    "nearly the same": lambda: (random_rotated(300), jittered(random_rotated(300), 1e-6)),
    **{
        f"{aspect}:1": lambda aspect=aspect: _near(_with_sides(random_rotated(300, 9, (1, 2)), aspect, 1))
        for aspect in (30, 100, 1000, 100_000)
    },
    "1:1000": lambda: _near(_with_sides(random_rotated(300, 9, (1, 2)), 1, 1000)),
    "thin, crossing": lambda: [
        _with_sides(random_rotated(300, 99, (1, 2), seed), 1000, 1) for seed in (0, 1)
    ],
    **{f"1 in {ratio}": lambda ratio=ratio: _tiny_on_an_edge(ratio) for ratio in (20, 1000, 1_000_000)},
    "far away": lambda: _near(random_rotated(300, 1e6, (1, 4))),
    "many turns": lambda: _near(random_rotated(300) * torch.tensor([1, 1, 1, 1, 10_000])),
    "minute": lambda: _near(random_rotated(300) * torch.tensor([1e-22] * 4 + [1])),
    "vast": lambda: _near(random_rotated(300) * torch.tensor([1e22] * 4 + [1])),
}


@cache
def family(name):
    """float32 pairs in both orders, and their true overlaps."""
    first, second = (boxes.float() for boxes in FAMILIES[name]())
    first, second = torch.cat([first, second]), torch.cat([second, first])
    return first, second, {over: true_overlaps(first, second, over) for over in ("union", "first")}


@pytest.mark.parametrize("name", FAMILIES)
def test_overlaps_are_shapelys(device, name):
    first, second, truth = family(name)
    assert (truth["union"] > 0).float().mean() > 0.3
    for over, expected in truth.items():
        for dtype, error in ((torch.float32, 2e-5), (torch.float64, 1e-8)):
            found = paired(first.to(dtype), second.to(dtype), device, over)
            assert_near(found.double(), expected, rtol=0, atol=error)
            assert found.min() >= 0 and found.max() <= 1 and not found[expected == 0].any()


@pytest.mark.parametrize("name", FAMILIES)
def test_the_reference_is_shapelys(name):
    first, second, truth = family(name)
    for over, expected in truth.items():
        found = reference.box_iou_rotated(first.double(), second.double(), True, over)
        assert_near(found, expected, rtol=0, atol=1e-8)


@cache
def mixed_pairs():
    """Some of each family, shuffled so that neighbouring lanes differ in kind."""
    first, second = (torch.cat([make()[side][:12] for make in FAMILIES.values()]) for side in (0, 1))
    order = normal(len(first)).argsort()
    return first[order], second[order]


@pytest.fixture(scope="module")
def on_the_cpu():
    """Worked out before any back end is chosen."""
    first, second = mixed_pairs()
    return {
        (dtype, over): box_iou_rotated(first[:37].to(dtype), second.to(dtype), over=over)
        for dtype in WORKING
        for over in ("union", "first")
    }


@each_divisor
@each_dtype(WORKING)
def test_a_pair_has_the_same_bits_in_any_call_on_any_device(on_the_cpu, device, dtype, over):
    first, second = (boxes.to(dtype) for boxes in mixed_pairs())
    rows, columns = first[:37].to(device), second.to(device)
    matrix = box_iou_rotated(rows, columns, over=over)
    every = paired(rows.repeat_interleave(len(columns), 0), columns.repeat(len(rows), 1), device, over)
    assert_same(matrix, every.view_as(matrix))
    assert_same(box_iou_rotated(rows, columns[:2], over=over), matrix[:, :2])
    if over == "union":
        assert_same(box_iou_rotated(columns, rows), matrix.T)
    assert_same(matrix, on_the_cpu[dtype, over])


@each_dtype(WORKING)
def test_boxes_that_touch_at_any_angle_share_nothing(device, dtype):
    boxes = random_rotated(500, 0).to(dtype)
    for along, across in ((1, uniform(500)), (uniform(500), -1), (1, 1)):
        assert not paired(boxes, shifted(boxes.double(), along, across).to(dtype), device).any()
    assert paired(boxes, shifted(boxes.double(), 0.999, 0).to(dtype), device).all()


@each_divisor
@each_dtype(WORKING)
def test_an_improper_box_overlaps_nothing_and_leaves_every_gradient_finite(device, dtype, over):
    boxes = torch.cat([torch.tensor(IMPROPER), random_rotated(5, 2)]).to(device, dtype)
    for function in (box_iou_rotated, reference.box_iou_rotated):
        matrix, *grads = results(function, (boxes, boxes * 1.1, False, over))
        assert matrix[-5:, -5:].all() and not matrix[:-5].any() and not matrix[:, :-5].any()
        for grad in grads:
            assert grad.isfinite().all() and grad[-5:].any() and not grad[:-5].any()


@each_dtype([*FLOATS, torch.int16, torch.int64])
def test_narrow_and_whole_numbers_are_read_exactly(each_device, dtype):
    boxes = random_rotated(30, 500, (200, 400)).to(each_device, dtype)
    wide = boxes.to(torch.promote_types(dtype, torch.float32))
    assert_same(box_iou_rotated(boxes, boxes), box_iou_rotated(wide, wide))
    assert box_iou_rotated(boxes, wide.double()).dtype == torch.float64


@each_divisor
@pytest.mark.parametrize("is_paired", [False, True])
def test_gradcheck(each_device, is_paired, over):
    boxes = [random_rotated(3, 9, (8, 30), seed).to(each_device).requires_grad_() for seed in (0, 1)]
    assert torch.autograd.gradcheck(box_iou_rotated, (*boxes, is_paired, over))


@natively
@each_divisor
@pytest.mark.parametrize("is_paired", [False, True])
def test_second_derivatives(each_device, is_paired, over):
    first, second = (random_rotated(4, 9, (8, 30), seed).to(each_device) for seed in (0, 1))
    boxes = first.view(2, 2, 5).requires_grad_(), second[:2].requires_grad_()
    assert torch.autograd.gradgradcheck(box_iou_rotated, (*boxes, is_paired, over), fast_mode=True)


@cache
def true_gradients(name, over):
    first, second = (boxes[::6].double() for boxes in family(name)[:2])
    return gradients(reference.box_iou_rotated, first, second, True, over)


@each_divisor
@pytest.mark.parametrize(
    "name", ["any", "30:1", "1000:1", "thin, crossing", "1 in 1000", "far away", "minute"]
)
def test_float32_gradients_are_the_references(device, name, over):
    first, second = (boxes[::6].to(device) for boxes in family(name)[:2])
    found = gradients(box_iou_rotated, first, second, True, over)
    for ours, expected in zip(found, true_gradients(name, over), strict=True):
        for part in (slice(4), 4):  # per pixel, and per degree
            assert_near(
                ours[:, part].double(), expected[:, part], rtol=0, atol=1e-3 * expected[:, part].abs().max()
            )


@each_divisor
@each_dtype(WORKING)
def test_where_edges_coincide_the_gradient_is_the_mean_of_both_sides(device, dtype, over):
    first = torch.tensor([[3, 4, 8, 4, 17]] * 4 + [[0, 0, 8, 4, 0]] * 2, dtype=torch.float64)
    second = first.new_tensor(
        [
            [3, 4, 8, 4, 17],
            [3, 4, 4, 8, 107],
            [3, 4, 6, 4, 197],
            [3, 4, 8, 9, 17],
            [3, 0, 8, 4, 0],
            [1, 1, 2, 6, 90],
        ]
    )
    steps = 1e-6 * torch.eye(5, dtype=torch.float64)[:, None]
    ahead, behind = (reference.box_iou_rotated(first + step, second, True, over) for step in (steps, -steps))
    boxes = first.to(device, dtype).requires_grad_()
    box_iou_rotated(boxes, second.to(boxes), True, over).sum().backward()
    assert_near(boxes.grad.double(), (ahead - behind).T / 2e-6, rtol=0, atol=1e-5)
    assert over == "first" or not boxes.grad[:2].any()  # a loss rests at its minimum


@natively
def test_it_serves_as_a_loss(each_device):
    truth = random_rotated(50, sides=(10, 40)).float().to(each_device)
    boxes = jittered(truth.cpu().double()).to(truth).requires_grad_()
    optimizer = torch.optim.Adam([boxes], 1)
    for step in range(200):
        optimizer.param_groups[0]["lr"] = 1 - step / 200
        optimizer.zero_grad()
        (1 - box_iou_rotated(boxes, truth, paired=True)).sum().backward()
        optimizer.step()
    assert box_iou_rotated(boxes, truth, paired=True).min() > 0.99


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (1, 530), (530, 1), (530, 3), (17, 33), (40, 530)])
@each_dtype(WORKING)
def test_a_matrix_and_its_gradients_are_those_of_its_pairs(device, rows, columns, dtype):
    def by_pairs(first, second):
        every = first.repeat_interleave(columns, 0), second.repeat(rows, 1)
        return box_iou_rotated(*every, True, "first").view(rows, columns)

    boxes = [random_rotated(count, 70, seed=count).to(device, dtype) for count in (rows, columns + 1)]
    boxes[1] = boxes[1][1:]
    found = results(lambda *both: box_iou_rotated(*both, over="first"), boxes)
    assert_near(found, results(by_pairs, boxes), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("is_paired", [False, True])
@pytest.mark.parametrize(
    "shapes",
    [((3, 4), (3, 4)), ((2, 1, 4), (3, 4)), ((4,), (2, 4)), ((3, 1), (3, 1)), ((0, 4), (1, 4)), ((0,), (0,))],
    ids=str,
)
def test_leading_dimensions_broadcast(each_device, shapes, is_paired):
    first, second = (
        random_rotated(math.prod(shape), 20, seed=i).view(*shape, 5) for i, shape in enumerate(shapes)
    )
    found = results(box_iou_rotated, (first.to(each_device), second.to(each_device), is_paired))
    assert_near(found, results(reference.box_iou_rotated, (first, second, is_paired)))


@pytest.mark.parametrize(("rows", "columns"), [(0, 3), (3, 0)])
def test_no_boxes_on_one_side(each_device, rows, columns):
    boxes = [random_rotated(count).to(each_device) for count in (rows, columns)]
    matrix, *grads = results(box_iou_rotated, boxes)
    assert matrix.shape == (rows, columns)
    assert_same(grads, [torch.zeros_like(each) for each in boxes])


@on("cpu", fixture="device_backend")
@pytest.mark.parametrize(
    "shapes", [((700,), (600,)), ((20,), (5000,)), ((7, 90), (7, 100)), ((9000,), (9000,))], ids=str
)
def test_threads_change_no_bit(device_backend, shapes):
    boxes = [
        random_rotated(math.prod(shape), seed=i).float().view(*shape, 5) for i, shape in enumerate(shapes)
    ]
    found = []
    for count in (1, 3):
        with threads(count):
            found.append(results(box_iou_rotated, (*boxes, shapes[0] == shapes[1])))
    assert_same(*found)


@on("cpu", fixture="device_backend")
def test_only_the_results_are_allocated(device_backend):
    boxes, grad = random_rotated(100).float().requires_grad_(), torch.ones(100, 100)
    with allocations() as sizes:
        torch.autograd.grad(box_iou_rotated(boxes, boxes), boxes, grad)
    assert sizes[0] == grad.nbytes and max(sizes[1:]) == boxes.nbytes


def written_as(boxes, fmt):
    corners = corners_of(boxes).flatten(-2)
    return {
        "cxcywhr": boxes,
        "xywhr": torch.cat([corners[..., :2], boxes[..., 2:]], -1),
        "xyxyxyxy": corners,
    }[fmt]


each_format = pytest.mark.parametrize("fmt", ["cxcywhr", "xywhr", "xyxyxyxy"])


@each_format
def test_box_iou_reads_torchvisions_formats(each_device, fmt):
    torchvision = pytest.importorskip("torchvision")
    first, second = random_rotated(20, 30), random_rotated(30, 30, seed=1)
    expected = box_iou_rotated(first.to(each_device), second.to(each_device))
    first, second = (
        torchvision.ops.box_convert(boxes, "cxcywhr", fmt).to(each_device) for boxes in (first, second)
    )
    assert_near(box_iou(first, second, fmt), expected)
    assert_near(box_iou(first.float().view(2, 10, -1), second.float(), fmt), expected.float().view(2, 10, 30))
    assert_near(reference.box_iou(first, second, fmt), expected)
    if hasattr(torch.ops.torchvision, "box_iou_rotated"):  # 0.26 only converts these formats
        theirs = torchvision.ops.box_iou(first.cpu(), second.cpu(), fmt)
        assert_near(theirs.double(), expected, rtol=0, atol=1e-4)


@each_format
def test_every_format_has_a_gradient_even_beside_improper_boxes(fmt):
    first, second = (written_as(random_rotated(3, 9, (8, 30), seed), fmt).requires_grad_() for seed in (0, 1))
    assert torch.autograd.gradcheck(box_iou, (first, second, fmt))
    improper = written_as(torch.tensor(IMPROPER[:18], dtype=torch.float64), fmt)
    matrix, *grads = results(box_iou, (improper, second, fmt))
    assert not matrix.any() and not any(grad.any() for grad in grads)


def test_formats_round_nothing_on_the_way():
    # Small boxes far from the origin, whose centres float32 cannot hold, and whole numbers with odd sides.
    by_corner = written_as(random_rotated(50, 1, (1, 2)) + torch.tensor([3e4, 3e4, 0, 0, 0]), "xywhr").float()
    centred = shifted(by_corner.double(), 0.5, 0.5)
    assert_near(box_iou(by_corner, by_corner, "xywhr"), true_overlaps(centred[:, None], centred).float())
    corners = torch.tensor([[0, 0, 3, 0, 3, 1, 0, 1], [0, 0, 0, 1, 3, 1, 3, 0], [3, 0, 4, 0, 4, 1, 3, 1]])
    assert box_iou(corners[:1], corners, "xyxyxyxy").tolist() == [[1, 1, 0]]


def test_upright_boxes_have_their_upright_iou(device):
    boxes = random_boxes(60).to(device)
    centred = torch.cat([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2], 0 * boxes[:, :1]], 1)
    assert_near(box_iou_rotated(centred, centred), box_iou(boxes, boxes))


@each_refusal(
    [
        ({"boxes1": torch.ones(2, 4)}, ValueError, r"boxes1 must be \[N, 5\].*got \[2, 4\]"),
        ({"boxes2": torch.ones(5)}, ValueError, r"boxes2 must be \[N, 5\]"),
        ({"boxes2": torch.ones(1, 5)}, ValueError, r"as many boxes to be paired, got \[2, 5\] and \[1, 5\]"),
        ({"boxes2": torch.ones(2, 5, dtype=torch.bool)}, TypeError, "boxes2 must hold floats or integers"),
        ({"boxes2": torch.ones(2, 5, device="meta")}, ValueError, "boxes2 must be on the device of boxes1"),
        ({"boxes1": [[1.0] * 5] * 2}, TypeError, "boxes1 must be a tensor"),
        ({"paired": "yes"}, TypeError, "paired must be True or False"),
        ({"over": "second"}, ValueError, "over must be 'union' or 'first', got 'second'"),
        ({"over": 1}, TypeError, "over must be a string"),
    ]
)
def test_bad_arguments_are_named(changes, error, message):
    arguments = {"boxes1": torch.ones(2, 5), "boxes2": torch.ones(2, 5), "paired": True, "over": "union"}
    assert_refuses(box_iou_rotated, arguments, changes, error, message)


@each_format
def test_a_format_needs_its_number_of_columns(fmt):
    with pytest.raises(ValueError, match=r"boxes1 must be \[N, [58]\].*got \[2, 4\]"):
        box_iou(torch.ones(2, 4), torch.ones(2, 4), fmt)
