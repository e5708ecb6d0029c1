"""On the CPU no result depends on the threads. Inputs are large enough to be shared among five."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import roiops
from roiops._samples import samples
from tests.ops.helpers import (
    assert_same,
    assert_threads_change_nothing,
    normal,
    on,
    random_boxes,
    random_rois,
    with_gradient,
)
from tests.ops.tables import each_fixed_shape_stage, each_function, each_pooling_op, large_sample


@on("cpu")
@each_pooling_op
@pytest.mark.parametrize(
    ("shape", "count", "side"),
    [((1, 8, 20, 24), 1200, None), ((3, 70, 20, 24), 60, None), ((2, 3, 300, 300), 1300, 3)],
    ids=["one_channel_block_split", "many_channel_blocks", "many_tiles"],
)
def test_pooling(backend, op, shape, count, side):
    features, rois, grad = normal(*shape), random_rois(count, shape, side), normal(count, shape[1], 7, 7)
    assert_threads_change_nothing(lambda: with_gradient(op.public, features, rois, 7, 1.0, grad=grad))


BOXES, OTHERS, SCORES = random_boxes(8000, field=300), random_boxes(8000, seed=1), normal(8000)


@pytest.fixture(scope="module")
def large_calls():
    return samples(count=8000)


@on("cpu", fixture="device_backend")
@each_function
def test_every_op(device_backend, large_calls, name):
    op, (arguments, *_) = large_calls[name]
    assert_threads_change_nothing(lambda: op(*arguments))


@on("cpu", fixture="device_backend")
@each_fixed_shape_stage
def test_fixed_shape_stages(device_backend, name):
    arguments = large_sample(name)
    assert_threads_change_nothing(lambda: getattr(roiops, name)(*arguments))


# Forks once before roiops is imported, and once after it has used the threads. The alarm ends a hung child.
FORKING = """
import os, signal, sys, torch

torch.set_num_threads(2)
torch.ones(1_000_000).exp()
calls = torch.load(sys.argv[1] + "/calls")

def run(file):
    import roiops
    assert torch.get_num_threads() == 2
    results = {}
    for name, (arguments, grad) in calls.items():
        print(file, name, flush=True)
        out = getattr(roiops, name)(*arguments)
        results[name] = out if grad is None else (out, *torch.autograd.grad(out, arguments[0], grad))
    torch.save(results, sys.argv[1] + "/" + file)

def run_in_child(file):
    if os.fork() == 0:
        signal.alarm(30)
        run(file)
        os._exit(0)
    assert os.wait()[1] == 0

run_in_child("imported_in_child")
run("parent")
run_in_child("imported_in_parent")
"""


def test_ops_return_in_a_child_forked_after_threads_ran(tmp_path):
    shape = (2, 70, 24, 26)
    pooling = (normal(*shape).requires_grad_(), random_rois(60, shape), 7, 1.0), normal(60, 70, 7, 7)
    calls = {
        "batched_nms": ((BOXES[:3000], SCORES[:3000], torch.arange(3000) % 10, 0.3), None),
        "box_iou": ((BOXES[:403], OTHERS[:1100]), None),
        "encode_boxes": ((BOXES, OTHERS), None),
        "decode_boxes": ((normal(8000, 8), OTHERS), None),
        "grid_anchors": ((BOXES[:9], (103, 120), 16), None),
        **{name: (large_sample(name), None) for name in ("padded_nms", "propose", "match_boxes")},
        "roi_pool": pooling,
        "roi_align": pooling,
    }
    torch.save(calls, tmp_path / "calls")
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", FORKING, tmp_path], cwd=root, check=True, timeout=120)
    expected = torch.load(tmp_path / "parent")
    assert expected.keys() == calls.keys()
    for file in ("imported_in_child", "imported_in_parent"):
        assert_same(torch.load(tmp_path / file), expected)
