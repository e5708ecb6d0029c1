"""The corners of the CUDA pooling kernels, against the CPU's."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import roiops
from benchmarks.inputs import HEADS, PYRAMID, PYRAMID_STRIDES
from tests import backends, emulator
from tests.ops.helpers import (
    INF,
    LAYOUTS,
    NAN,
    as_rotated,
    assert_near,
    assert_same,
    each_dtype,
    normal,
    on,
    random_rois,
    whole_numbers,
    with_gradient,
)
from tests.ops.pooling.test_pooling_variants import ONE_OF_EACH, Variant, each_op, each_variant
from tests.ops.tables import POOLING_OPS, each_pooling_op

on_cuda = on("emulated", "cuda", fixture="device_backend")

# Shape, RoIs, their longest side, bins.
CORNERS = {
    "most_tiles_empty": ((2, 40, 50, 70), 3, 6, (3, 3)),
    "rois_across_tiles": ((1, 8, 45, 80), 12, 50, (7, 7)),
    "several_batches_of_pairs": ((1, 8, 9, 9), 70, None, (9, 9)),
    "more_rois_than_one_listing": ((1, 1, 18, 70), 4300, 2, (1, 1)),
    "more_images_than_sets": ((40, 8, 3, 3), 140, None, (1, 1)),
    "more_columns_of_tiles_than_sets": ((1, 8, 2, 1100), 30, 40, (1, 7)),
    "more_rows_of_tiles_than_sets": ((1, 1, 700, 33), 30, 40, (5, 1)),
    "small_map": ((2, 16, 6, 7), 30, None, (4, 4)),
    "bins_of_several_runs": ((1, 20, 30, 90), 4, None, (2, 3)),
    "bins_wider_than_the_table": ((1, 20, 3, 200), 4, 400, (1, 2)),
    "transposed_first": ((2, 72, 9, 11), 30, None, (4, 4)),
}
# The kernel that a corner is there to reach, beside the usual two, when it is pooled in blocks.
EXTRA_KERNELS = {
    "most_tiles_empty": "pooling_backward_plan",
    "more_rois_than_one_listing": "pooling_backward_plan",
    "more_images_than_sets": "pooling_backward_plan",
    "more_columns_of_tiles_than_sets": "pooling_backward_plan",
    "more_rows_of_tiles_than_sets": "pooling_backward_plan",
    "transposed_first": "pooling_forward_transpose",
}


def kernels_of(op, path):
    """The forward and backward kernels of roi_pool or roi_align on a path."""
    pools = op.public is roiops.roi_pool
    if path == "blocks":
        return ["pooling_forward_patches", "roi_pool_backward_tiles" if pools else "roi_align_backward_tiles"]
    return ["pooling_forward_elements", "roi_pool_backward_atomic" if pools else "pooling_backward_elements"]


def kernels_of_variant(op):
    """The forward and backward kernels of a variant that pools in blocks."""
    return [
        "pooling_forward_patches" if op.rotated else "pooling_forward_elements",
        "pooling_backward_gather",
    ]


def on_the_cpu(op, features, rois, bins, grad=None):
    with backends.natively():
        return with_gradient(op.public, features, rois, bins, 1.0, grad=grad)


@on_cuda
@each_pooling_op
@pytest.mark.parametrize("path", ["chosen", "blocks", "elements"])
@pytest.mark.parametrize(
    ("layout", "dtype"), [("contiguous", torch.float32), ("channels_last", torch.float16)], ids=str
)
@pytest.mark.parametrize("corner", CORNERS)
def test_corners(op, each_device, corner, layout, dtype, path):
    shape, count, side, bins = CORNERS[corner]
    features, rois = whole_numbers(*shape, reach=9, dtype=dtype), random_rois(count, shape, side)
    kernels = [] if path == "chosen" else kernels_of(op, path)
    if (
        path == "blocks"
        and corner in EXTRA_KERNELS
        and (corner, layout) != ("transposed_first", "channels_last")
    ):
        kernels.append(EXTRA_KERNELS[corner])
    with backends.pooling_path(path):
        found = emulator.taking(
            kernels,
            with_gradient,
            op.public,
            LAYOUTS[layout](features.to(each_device)),
            rois.to(each_device),
            bins,
            1.0,
        )
    assert_near(found, on_the_cpu(op, features, rois, bins), rtol=1e-5 + torch.finfo(dtype).eps, atol=2e-4)


@on_cuda
@each_pooling_op
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("side", [5, 30])
def test_values_that_are_not_finite_stay_where_they_belong(op, each_device, either_backward, side, layout):
    shape, special = (1, 40, 20, 36), torch.tensor([NAN, INF, -INF])
    features, rois, grad = normal(*shape), random_rois(5, shape, side).round(), normal(5, 40, 4, 4)
    features.view(-1)[::991], grad.view(-1)[::109] = special.repeat(10), special.repeat(10)
    arguments = LAYOUTS[layout](features.to(each_device)), rois.to(each_device), 4, 1.0
    found = emulator.taking(kernels_of(op, "blocks"), with_gradient, op.public, *arguments, grad=grad)
    assert_near(found, on_the_cpu(op, features, rois, 4, grad))


@on("emulated", fixture="device_backend")
@each_pooling_op
@each_dtype([torch.bfloat16, torch.float32])
@pytest.mark.parametrize("corner", ["rois_across_tiles", "small_map"])
def test_the_deterministic_backward_ignores_the_order_of_threads(
    op, device_backend, deterministic, corner, dtype
):
    shape, count, side, bins = CORNERS[corner]
    features, rois, runs = normal(*shape, dtype=dtype), random_rois(count, shape, side), []
    tiles = kernels_of(op, "blocks")[1:]
    for order in emulator.ORDERS:
        with emulator.emulated(order), backends.pooling_path("elements"):  # which determinism overrules
            grad = normal(count, shape[1], *bins) * 100
            runs.append(
                emulator.taking(tiles, with_gradient, op.public, features, rois, bins, 1.0, grad=grad)
            )
    assert_same(runs[1:], runs[:-1])


@on("emulated", fixture="device_backend")
@each_pooling_op
@each_dtype([torch.float16, torch.float32])
def test_a_pyramid_takes_one_launch_forward_and_two_backward(op, device_backend, dtype):
    levels = [normal(2, 32, 64 >> i, 80 >> i, dtype=dtype).requires_grad_() for i in range(4)]
    rois, outputs = random_rois(40, (2, 32, 256, 320)), []
    pool = roiops.pyramid_roi_pool if op.public is roiops.roi_pool else roiops.pyramid_roi_align
    with backends.pooling_path("chosen"):
        scales = [1 / 4, 1 / 8, 1 / 16, 1 / 32]
        forward, backward = kernels_of(op, "blocks")
        assert emulator.paths_in(lambda: outputs.append(pool(levels, rois, 7, scales))) == [forward]
        assert emulator.paths_in(lambda: outputs[0].sum().backward()) == [
            "pooling_backward_plan",
            backward,
        ]


def assert_blocks_match_the_cpu(op, device, features, rois, bins, layout="contiguous", grad=None):
    with backends.pooling_path("blocks"):
        arguments = LAYOUTS[layout](features.to(device)), rois.to(device), bins
        found = emulator.taking(kernels_of_variant(op), with_gradient, op.public, *arguments, grad=grad)
    expected = on_the_cpu(op, features, rois, bins, grad)
    assert_near(found, expected, rtol=1e-5 + torch.finfo(features.dtype).eps, atol=2e-4)


@on_cuda
@each_variant
@pytest.mark.parametrize("corner", CORNERS)
def test_corners_of_the_variants(op, each_device, corner):
    (images, channels, *sides), count, side, bins = CORNERS[corner]
    bins = bins if op.rotated else (min(bins[0], 2), min(bins[1], 2))  # each has blocks of its own
    shape = op.shape((images, channels, *sides), bins)
    rois = op.rois(random_rois(count, shape, side))
    assert_blocks_match_the_cpu(op, each_device, whole_numbers(*shape, reach=9), rois, bins)


# The map's height and width, a box in its middle as (w, h, angle), bins, sampling ratio.
FOOTPRINTS = {
    "fills_the_slots": ((32, 28), (27.9, 31.9, 0), (7, 7), 5),
    "one_row_more_than_the_slots": ((33, 28), (27.9, 32.9, 0), (7, 7), 5),
    "few_threads_with_several_slots": ((20, 30), (24, 12, 10), (2, 8), 2),
    "samples_far_apart": ((60, 60), (50, 50, 30), (7, 7), 2),
    "rows_share_an_entry": ((90, 3), (2, 88, 1), (7, 7), 2),
    "rows_are_skipped": ((60, 9), (3, 58, 5), (7, 7), 1),
    "over_every_edge": ((9, 9), (14, 14, 40), (7, 7), 2),
    "many_samples_on_a_cell": ((9, 9), (3, 2, 100), (3, 3), 11),
    "more_samples_than_a_pooler_takes": ((9, 9), (140, 6, 20), (2, 2), -1),
    "backwards": ((20, 20), (-12, -9, 70), (7, 7), 3),
    "a_line": ((20, 20), (0, 15, 70), (7, 7), 2),
    "a_point": ((20, 20), (1e-7, 1e-40, 70), (3, 3), 3),
    "several_patches": ((30, 30), (25, 20, -50), (14, 9), 2),
}


@on_cuda
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("case", FOOTPRINTS)
def test_rotated_footprints(each_device, case, layout):
    (height, width), box, bins, ratio = FOOTPRINTS[case]
    op, rois = Variant("roi_align_rotated", (ratio,)), torch.tensor([[0, width / 2, height / 2, *box]])
    assert_blocks_match_the_cpu(op, each_device, normal(1, 44, height, width), rois, bins, layout)


@on_cuda
@each_variant
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_the_variants_keep_values_that_are_not_finite_where_they_belong(op, each_device, layout):
    count = 36
    shape, special = op.shape((1, 40, 20, 36), (2, 2)), torch.tensor([NAN, INF, -INF])
    features, grad, rois = (
        normal(*shape),
        normal(count, 40, 2, 2),
        (random_rois(count, shape, 16) / 4).floor() * 4,
    )
    for values, step in ((features, 97), (grad, 31)):
        chosen = values.view(-1)[::step]
        chosen.copy_(special[torch.arange(len(chosen)) % 3])
    rois = as_rotated(rois, [0, 90, 180, 270, 30, 45] * (count // 6)) if op.rotated else rois
    assert_blocks_match_the_cpu(op, each_device, features, rois, (2, 2), layout, grad)


@on("emulated", fixture="device_backend")
@each_op
def test_the_variants_deterministic_backward_ignores_the_order_of_threads(op, device_backend, deterministic):
    count = 200
    shape, runs = op.shape((1, 3, 10, 20), (2, 3)), []
    features, rois = normal(*shape), op.rois(random_rois(count, shape))
    gather, grad = kernels_of_variant(op)[1:], normal(count, 3, 2, 3)
    for order in emulator.ORDERS:
        with emulator.emulated(order), backends.pooling_path("elements"):  # which determinism overrules
            runs.append(emulator.taking(gather, with_gradient, op.public, features, rois, (2, 3), grad=grad))
    assert_same(runs[1:], runs[:-1])


class PlanMade(Exception):
    pass


@contextmanager
def scratch_of_the_backward(stop_at_the_plan=False):
    """Yields a list for what the launcher allocates: its plan and then, after making it, the parts' sums."""
    blocks, allocate = [], torch.Tensor.new_empty

    def new_empty(tensor, *shape, **options):
        block = allocate(tensor, *shape, **options)
        if block.dtype == torch.uint8:
            blocks.append(block)
            if stop_at_the_plan and len(blocks) == 2:
                raise PlanMade
        return block

    with mock.patch.object(torch.Tensor, "new_empty", new_empty):
        yield blocks


def read_plan(block, tiles=0):
    """Given the number of tiles, it also reads their loads, and each slot as (tile, first, parts, padding).

    This follows `plan_tiles` in pooling_plan.cuh, where each array starts a line of 32 words.
    """
    words = block[-block.data_ptr() % 128 :].view(torch.int32).cpu()
    limit, used = words[2:4].tolist()
    slots = words[32 + tiles + -tiles % 32 :][: 4 * used].view(-1, 4) if tiles else None
    return SimpleNamespace(limit=limit, slots_used=used, loads=words[32:][:tiles], slots=slots)


TILED = {**{name: POOLING_OPS[name] for name in ("roi_pool", "roi_align")}, **ONE_OF_EACH}
each_tiled_op = pytest.mark.parametrize("op", TILED.values(), ids=TILED)


def crowded(op, count, channels, dtype):
    """Features, RoIs, bins and a gradient. Most RoIs lie about a place where the last image's tiles meet."""
    shape, bins = (2, channels, 20, 40), (5, 1) if op.public is roiops.roi_pool else (1, 2)
    rois = random_rois(count, shape, 9)
    rois[count // 8 :] = (
        torch.tensor([1, 9, 7, 16, 13]) + normal(count - count // 8, 5) * torch.arange(5).sign()
    )
    if isinstance(op, Variant):
        shape, rois = op.shape(shape, bins), op.rois(rois)
    return (
        normal(*shape, dtype=dtype),
        rois.to(torch.promote_types(dtype, torch.float32)),
        bins,
        normal(count, channels, *bins, dtype=dtype),
    )


def gradient_of_split_tiles(op, features, rois, bins, grad):
    features = features.detach().requires_grad_()
    with backends.pooling_path("blocks"):
        out = op.public(features, rois, bins, 1.0)
        with scratch_of_the_backward() as blocks:
            out.backward(grad)
    assert read_plan(blocks[0]).slots_used > 1
    return features.grad


@on_cuda
@each_tiled_op
@pytest.mark.parametrize(
    ("layout", "dtype", "count", "channels"),
    [
        ("contiguous", torch.float32, 1100, 40),
        ("channels_last", torch.float16, 1100, 8),
        ("contiguous", torch.float64, 4300, 1),  # more than one listing
    ],
    ids=str,
)
def test_crowded_tiles_are_split(op, each_device, layout, dtype, count, channels):
    channels = min(channels, 16) if op.public is roiops.roi_pool else channels  # two channel blocks
    features, rois, bins, grad = crowded(op, count, channels, dtype)
    grad[-1, 0, 0, 0] = INF
    on_device = LAYOUTS[layout](features.to(each_device)), rois.to(each_device), bins, grad.to(each_device)
    expected = on_the_cpu(op, features, rois, bins, grad)[1]
    assert_near(
        gradient_of_split_tiles(op, *on_device), expected, rtol=1e-5 + torch.finfo(dtype).eps, atol=5e-4
    )


@on("emulated", fixture="device_backend")
@each_tiled_op
def test_split_tiles_ignore_the_order_of_blocks(op, device_backend, deterministic):
    problem, runs = crowded(op, 1100, 2, torch.float32), []
    for order in emulator.ORDERS:
        with emulator.emulated(order):
            runs.append(gradient_of_split_tiles(op, *problem))
    assert_same(runs[1:], runs[:-1])


@on("emulated", fixture="device_backend")
@pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)
def test_no_block_of_a_training_step_has_more_than_32_pairs_on_an_h100(device_backend, head):
    images, channels, *image = PYRAMID
    sides = [[side // stride for side in image] for stride in PYRAMID_STRIDES]
    levels = [torch.empty(images, channels, *each, requires_grad=True) for each in sides]
    boxes = [head.boxes(tuple(image), seed) for seed in range(images)]
    with backends.natively():
        out = roiops.pyramid_roi_align(levels, boxes, head.bins, [1 / each for each in PYRAMID_STRIDES], 2)
    with (
        emulator.emulated("random", "h100"),
        scratch_of_the_backward(True) as blocks,
        pytest.raises(PlanMade),
    ):
        out.backward(torch.empty_like(out))

    plan = read_plan(blocks[0], images * sum(-(-height // 16) * -(-width // 16) for height, width in sides))
    parts = plan.slots[:, 0].bincount(minlength=len(plan.loads))
    assert torch.equal(parts > 0, plan.loads > plan.limit)
    assert torch.equal(parts[plan.slots[:, 0]], plan.slots[:, 2].long())
    assert plan.loads.max() > 64 and (plan.loads / parts.clamp(min=1)).max() <= 32
    assert blocks[1].numel() < 35e6
    print(
        plan.limit,
        plan.slots_used,
        plan.loads.max(),
        (plan.loads / parts.clamp(min=1)).max(),
        blocks[1].numel(),
    )
