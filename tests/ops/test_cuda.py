"""What only a real GPU can show: streams, devices, waits, asserts, races and very large outputs."""

import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

import roiops
from roiops._runtime import native
from tests.ops.helpers import (
    FLOATS,
    LAYOUTS,
    assert_near,
    assert_same,
    each_dtype,
    moved,
    normal,
    random_boxes,
    random_rois,
    require_gpu_memory,
    whole_numbers,
    with_gradient,
)
from tests.ops.tables import (
    POOLING_OPS,
    SAMPLES,
    each_fixed_shape_stage,
    each_pooling_op,
    each_registered_op,
    large_sample,
    run_sample,
)


def assert_near_to_cpu(found, name):
    assert_near(found, run_sample(name, moved(SAMPLES[name][0], "cpu")), rtol=1e-5, atol=1e-4)


def waits_in(call):
    """How often `call` makes the host wait for the device."""
    call()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


@each_registered_op
def test_runs_on_the_current_stream(cuda, name):
    real, late = moved(SAMPLES[name][0], cuda), moved(SAMPLES[name][0], cuda)
    pairs = [
        pair for pair in zip(tree_leaves(late), tree_leaves(real), strict=True) if torch.is_tensor(pair[0])
    ]
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        run_sample(name, late)  # loading a kernel or growing the allocator's pool would wait for the device
        for tensor, _ in pairs:
            tensor.detach().zero_()
        torch.cuda._sleep(100_000_000)  # a kernel on any other stream now reads zeros
        for tensor, values in pairs:
            tensor.detach().copy_(values.detach())
        found = run_sample(name, late)
    stream.synchronize()
    assert_near_to_cpu(found, name)


@each_registered_op
def test_runs_on_the_tensors_device_and_restores_the_current_one(cuda, name):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    other = torch.device("cuda", (cuda.index + 1) % torch.cuda.device_count())
    found = run_sample(name, moved(SAMPLES[name][0], other))
    assert {tensor.device for tensor in found} == {other}
    assert torch.cuda.current_device() == cuda.index
    assert_near_to_cpu(found, name)


@each_registered_op
def test_runs_from_a_new_thread(cuda, name):
    with ThreadPoolExecutor(1) as pool:
        assert_near_to_cpu(pool.submit(run_sample, name, moved(SAMPLES[name][0], cuda)).result(), name)


@each_registered_op
def test_only_an_output_of_unknown_length_waits_and_only_once(cuda, name):
    allowed = int(torch.Tag.dynamic_output_shape in getattr(torch.ops.roiops, name).default.tags)
    for arguments in moved(SAMPLES[name], cuda):
        assert waits_in(lambda arguments=arguments: run_sample(name, arguments)) == allowed


def test_nms_over_many_chunks_waits_once(cuda):
    boxes, scores = random_boxes(9000, field=900).to(cuda), normal(9000).to(cuda)
    assert waits_in(lambda: roiops.nms(boxes, scores, 0.5)) == 1


def refill(arguments, values):
    for argument, value in zip(arguments, values, strict=True):
        if torch.is_tensor(argument):
            argument.copy_(value)


@each_fixed_shape_stage
def test_a_fixed_shape_stage_never_waits(cuda, name):
    arguments = moved(large_sample(name), cuda)
    expected = run_sample(name, arguments)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = getattr(roiops, name)(*arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(tree_leaves(found), expected)


@each_fixed_shape_stage
def test_a_captured_stage_replays_on_new_data(cuda, name):
    arguments, graph = moved(large_sample(name), cuda), torch.cuda.CUDAGraph()
    first = run_sample(name, arguments)  # also loads the kernels
    with torch.cuda.graph(graph):
        found = tree_leaves(getattr(roiops, name)(*arguments))
    for seed in (1, 2, 0):
        fresh = moved(large_sample(name, seed), cuda)
        refill(arguments, fresh)
        graph.replay()
        assert_same(found, run_sample(name, fresh))
        assert torch.equal(found[0], first[0]) == (seed == 0)


@each_fixed_shape_stage
def test_every_launch_of_a_large_stage_is_on_a_side_stream(cuda, name):
    arguments, fresh = moved([large_sample(name), large_sample(name, 1)], cuda)
    expected, stream = run_sample(name, fresh), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        run_sample(name, arguments)  # growing the allocator's pool would wait for the device
        torch.cuda._sleep(100_000_000)  # a kernel on any other stream now reads the old data
        refill(arguments, fresh)
        found = run_sample(name, arguments)
    stream.synchronize()
    assert_same(found, expected)


@each_fixed_shape_stage
def test_a_fixed_shape_stage_repeats_and_equals_the_cpus(cuda, name):
    sample = large_sample(name)
    if name == "propose":
        sample[2][..., 2:] = 0  # the devices round `exp` differently
    expected, arguments = run_sample(name, sample), moved(sample, cuda)
    for _ in range(30):
        assert_same(run_sample(name, arguments), expected)


@each_pooling_op
def test_box_lists_do_not_wait(cuda, op):
    features, boxes = normal(2, 64, 9, 9).to(cuda), [random_boxes(5, field=5).to(cuda)] * 2
    grad = torch.ones(10, 64, 7, 7, device=cuda)
    assert waits_in(lambda: with_gradient(op.public, features, boxes, 7, 1.0, grad=grad)) == 0


def test_an_anchor_generator_does_not_wait(cuda):
    generator, features = roiops.AnchorGenerator([32], [1], 16).to(cuda), torch.empty(1, 1, 4, 4, device=cuda)
    assert waits_in(lambda: generator(features)) == 0


@each_registered_op
def test_a_cpu_build_says_how_to_get_cuda(cuda, name):
    with (
        mock.patch.object(native.core, "cuda", None),
        mock.patch.object(native, "_gpu_problems", {}),
        pytest.raises(RuntimeError, match="ROIOPS_CUDA=1"),
    ):
        run_sample(name, moved(SAMPLES[name][0], cuda))


@each_pooling_op
def test_boxes_left_on_the_cpu_are_refused(cuda, op):
    with pytest.raises(ValueError, match=r"boxes.*cuda.*got cpu"):
        op.public(torch.ones(1, 1, 4, 4, device=cuda), torch.zeros(1, 5), 2, 1.0)


BAD_INDEX = """
import sys, torch
from tests.ops.tables import POOLING_OPS
rois = torch.tensor([[float(sys.argv[2]), 0, 0, 3, 3]], device="cuda")
POOLING_OPS[sys.argv[1]].public(torch.ones(1, 2, 4, 4, device="cuda"), rois, 2, 1.0)
torch.cuda.synchronize()
"""


@pytest.mark.parametrize("name", POOLING_OPS)
@pytest.mark.parametrize("image", ["1", "0.9"])
def test_a_bad_image_index_trips_a_device_side_assert(cuda, name, image):
    command = [sys.executable, "-c", BAD_INDEX, name, image]  # the assert kills the CUDA context
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=120)
    assert done.returncode != 0
    assert "device-side assert" in done.stderr
    assert "image index is not" in done.stdout + done.stderr


@each_pooling_op
@each_dtype(FLOATS)
@pytest.mark.parametrize(("channels", "layout"), [(256, "channels_last"), (67, "contiguous")])
def test_pooling_repeats_bit_for_bit(cuda, deterministic, op, channels, layout, dtype):
    shape = (2, channels, 38, 50)
    features, rois = LAYOUTS[layout](normal(*shape, dtype=dtype).to(cuda)), random_rois(300, shape).to(cuda)
    grad = normal(300, channels, 7, 7, dtype=dtype).to(cuda)
    first = with_gradient(op.public, features, rois, 7, 1.0, grad=grad)
    for _ in range(30):
        assert all(map(torch.equal, with_gradient(op.public, features, rois, 7, 1.0, grad=grad), first))


@each_pooling_op
@pytest.mark.parametrize("count", [2, 20, 1000])
def test_no_gradient_is_lost_to_a_race(cuda, op, count):
    shape = (1, 128, 38, 50)
    features, rois = normal(*shape).double(), random_rois(count, shape)
    grad = whole_numbers(count, 128, 7, 7, reach=4).double()
    expected = moved(with_gradient(op.public, features, rois, 7, 1.0, grad=grad), cuda)
    features, rois, grad = moved([features, rois, grad], cuda)
    for _ in range(30):
        assert_near(with_gradient(op.public, features, rois, 7, 1.0, grad=grad), expected)


@pytest.mark.parametrize("limit", [None, 1500])
@pytest.mark.parametrize("field", [300, 3000], ids=["few_kept", "most_kept"])
def test_nms_repeats_and_equals_the_cpus(cuda, field, limit):
    inputs = [
        random_boxes(20_000, field, (20, 60)),
        whole_numbers(20_000, reach=999),
        torch.arange(20_000) % 2,
    ]
    expected, inputs = roiops.batched_nms(*inputs, 0.5, limit), moved(inputs, cuda)
    for _ in range(50):
        assert_same(roiops.batched_nms(*inputs, 0.5, limit), expected)


@each_pooling_op
@pytest.mark.parametrize("channels", [256, 255], ids=["channel_last", "planar"])
def test_pooled_output_past_2_to_the_31(cuda, op, channels):
    require_gpu_memory(cuda, 24)
    features = whole_numbers(1, channels, 9, 9, reach=50, dtype=torch.float16).to(cuda)
    rois = torch.tensor([[0.0, 1, 1, 7, 8]], device=cuda)
    grad = torch.zeros(172_000, channels, 7, 7, dtype=torch.float16, device=cuda)
    grad[-1] = 1
    out, gradient = with_gradient(op.public, features, rois.expand(172_000, 5), 7, 1.0, grad=grad)
    assert_near((out[-1:], gradient), with_gradient(op.public, features, rois, 7, 1.0, grad=grad[-1:]))


def test_an_iou_matrix_past_2_to_the_31(cuda):
    require_gpu_memory(cuda, 10)
    boxes = random_boxes(46_400)
    assert_same(roiops.box_iou(boxes.to(cuda), boxes.to(cuda))[-2:], roiops.box_iou(boxes[-2:], boxes))


def test_anchors_past_2_to_the_31(cuda):
    require_gpu_memory(cuda, 10)
    anchors = roiops.grid_anchors(torch.tensor([[-1.0, -1, 1, 1]], device=cuda), (2**14 + 1, 2**15), 2)
    assert anchors[-1].tolist() == [65533, 32767, 65535, 32769]
