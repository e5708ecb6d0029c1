"""Putting the patch on and taking it off."""

import inspect
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torchvision.models.detection._utils import BoxCoder
from torchvision.ops import batched_nms, nms, roi_align

from roiops import patch, patch_torchvision
from roiops._adapters import TORCHVISION_DETECTORS
from tests.patch.helpers import libraries, profiled, random_boxes
from tests.patch.replacing import outcomes


def is_patched():
    boxes, scores = random_boxes(5), torch.rand(5)
    with profiled() as ran:
        batched_nms(boxes, scores, torch.arange(5), 0.5)
        torch.ops.torchvision.nms(boxes, scores, 0.5)
    (library,) = libraries(ran)  # never half of each
    return library == "roiops"


def test_a_block_undoes_itself_even_on_an_exception():
    code, attributes = nms.__code__, dict(vars(nms))
    with pytest.raises(KeyError), patch_torchvision():
        assert is_patched()
        raise KeyError
    assert not is_patched()
    assert nms.__code__ is code and vars(nms) == attributes


def test_a_block_restores_the_state_before_it():
    handle = patch_torchvision()
    with patch_torchvision(), patch_torchvision():
        assert is_patched()
    patch_torchvision().undo()
    assert is_patched()
    handle.undo()
    assert not is_patched()
    with patch_torchvision():
        patch_torchvision()
        handle.undo()
        assert is_patched()
    assert not is_patched()
    with handle:
        assert is_patched()
    assert not is_patched()


def test_functions_keep_their_signature_and_source():
    before = inspect.signature(roi_align), inspect.getsource(roi_align), roi_align.__doc__
    with patch_torchvision():
        assert (inspect.signature(roi_align), inspect.getsource(roi_align), roi_align.__doc__) == before


def test_a_fresh_process_imports_torchvision_late_and_says_nothing():
    script = """
import gc, sys, warnings, torch, roiops
assert "torchvision" not in sys.modules
import torchvision
warnings.simplefilter("error")
roiops.patch_torchvision()
gc.collect()
assert torch.ops.torchvision.nms(torch.ones(2, 4), torch.tensor([torch.nan, 1]), 0.5).tolist() == [1, 0]
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_patch_imports_no_library_and_reaches_those_imported_later():
    script = """
import sys, torch, roiops
modules = set(sys.modules)
patch = roiops.patch()
assert {name.partition(".")[0] for name in set(sys.modules) - modules} <= {"roiops"}
from torchvision.models.detection._utils import BoxCoder
from torchvision.ops import nms
def ops_run():
    boxes = torch.tensor([[0.0, 0, 9, 9]])
    with torch.autograd.profiler.profile() as profile:
        nms(boxes, boxes[:, 0], 0.5), BoxCoder((1, 1, 1, 1)).decode_single(boxes, boxes)
    return {event.name for event in profile.function_events if event.name.startswith("roiops")}
assert ops_run() == {"roiops::nms", "roiops::decode_boxes"}
import importlib, torchvision.ops.boxes
nms = importlib.reload(torchvision.ops.boxes).nms
assert "DETOURS" in nms.__code__.co_names
patch.undo()
assert ops_run() == set() and not [each for each in sys.meta_path if "_adapters" in str(each)]
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_each_handle_undoes_only_what_it_turned_on():
    def rows_that_serve():
        with outcomes() as found:
            BoxCoder((1, 1, 1, 1)).decode_single(boxes := random_boxes(2), boxes)
            nms(boxes, torch.rand(2), 0.5)
        return found.served

    ops_alone = patch_torchvision(detectors=False)
    assert rows_that_serve() == {"nms"}
    with patch():
        assert rows_that_serve() == {"nms", "BoxCoder.decode_single"}
    everything = patch()
    everything.undo()
    assert rows_that_serve() == {"nms"}
    ops_alone.undo()
    assert rows_that_serve() == set()


def test_an_op_with_another_schema_is_left_alone(monkeypatch):
    theirs = torch.ops.torchvision.roi_pool
    monkeypatch.setattr(torch.ops.torchvision, "roi_pool", torch.ops.torchvision.ps_roi_align)
    with patch_torchvision(), profiled() as ran:
        theirs(torch.ones(1, 1, 4, 4), torch.zeros(1, 5), 1.0, 2, 2)
    assert libraries(ran) == {"torchvision"}


def test_a_failure_on_the_way_is_rolled_back(monkeypatch):
    code = nms.__code__
    monkeypatch.setattr(TORCHVISION_DETECTORS, "table", mock.Mock(side_effect=KeyError))
    with pytest.raises(KeyError):
        patch_torchvision()
    assert not is_patched() and nms.__code__ is code


def test_blocks_that_overlap_in_two_threads_last_until_the_later_one_ends():
    entered, first_left, seen = threading.Event(), threading.Event(), []

    def second():
        with patch_torchvision():
            entered.set()
            first_left.wait()
            seen.append(is_patched())

    thread = threading.Thread(target=second)
    with patch_torchvision():
        thread.start()
        entered.wait()
    first_left.set()
    thread.join()
    assert seen == [True] and not is_patched()


def test_a_call_outlasts_a_block_in_another_thread():
    with patch_torchvision(), ThreadPoolExecutor(1) as pool:
        handle = pool.submit(patch_torchvision).result()
    assert is_patched()
    handle.undo()
    assert not is_patched()


def test_threads_may_script_and_call_while_the_patch_goes_on_and_off():
    script = """
import sys, torch, roiops
from concurrent.futures import ThreadPoolExecutor
from torchvision import ops
boxes, scores = torch.tensor([[0.0, 0, 9, 9], [1, 1, 9, 9], [20, 20, 30, 30]]), torch.arange(3.0)
def call():
    for _ in range(1500):
        assert torch.jit.script(ops.nms)(boxes, scores, 0.5).tolist() == [2, 1]
        assert ops.roi_align(torch.ones(1, 1, 9, 9), [boxes[:1]], 1).item() == 1
sys.setswitchinterval(1e-5)
with ThreadPoolExecutor(3) as pool:
    calls = [pool.submit(call) for _ in range(3)]
    while not all(each.done() for each in calls):
        roiops.patch_torchvision().undo()
    [each.result() for each in calls]
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
