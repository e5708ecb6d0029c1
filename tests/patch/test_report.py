"""What `report()` says of each call."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torchvision import ops
from torchvision.models.detection._utils import BoxCoder

import roiops
from tests.patch.helpers import random_boxes
from tests.patch.replacing import edited

NMS = "torchvision.ops.boxes.nms"
BOXES, SCORES = random_boxes(5), torch.rand(5)


def nms(boxes=BOXES, scores=SCORES, threshold=0.5):
    return ops.nms(boxes, scores, threshold)


def test_it_counts_the_calls_of_its_own_time_and_libraries():
    with roiops.patch():
        nms()
    with roiops.patch() as patch, roiops.patch_torchvision(detectors=False) as narrow:
        assert str(patch.report()).startswith("No function that roiops replaces was called")
        nms(), nms(), nms(threshold=-1.0)
        BoxCoder((1, 1, 1, 1)).decode_single(BOXES, BOXES)
    with roiops.patch():
        nms()
    assert set(narrow.report()) == {NMS, "torch.ops.torchvision.nms"} < set(patch.report())
    assert [" ".join(line.split()) for line in str(narrow.report()).splitlines()[-2:]] == [
        f"2 1 {NMS}",
        "1 because the IoU threshold is negative or NaN",
    ]
    with patch:
        nms()
    assert patch.report()[NMS].served == 3


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: torch.jit.trace(nms, (BOXES, SCORES), check_trace=False), "it was being traced"),
        (lambda: ops.roi_align(torch.ones(1, 1, 4, 4, device="meta"), [BOXES.to("meta")], 2), "device meta"),
        (lambda: BoxCoder((1, 1, 1, 1)).decode_single(BOXES.half(), BOXES), "torch.float16"),
        (lambda: ops.box_iou(BOXES, BOXES), "only the rotated formats"),
    ],
)
def test_the_reason_is_the_real_one(call, reason):
    with roiops.patch() as patch:
        call()
    found = [each for calls in patch.report().values() for each in calls.passed]
    assert found and all(reason in each for each in found), found


@pytest.mark.filterwarnings("ignore:roiops does not know")
def test_it_names_code_that_was_edited_or_could_not_be_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(ops.boxes, "batched_nms", lambda: None)
    edit = edited(ops.nms, "nms(boxes, scores, iou_threshold)", "nms(boxes, scores, 0.1)", tmp_path)
    with edit, roiops.patch(), roiops.patch() as patch:
        nms()
    report = patch.report()
    assert report[NMS].passed == {"torchvision.ops.boxes:nms was edited, or is of another version": 1}
    assert report["torch.ops.torchvision.nms"].served == 1
    assert report["torchvision.ops.boxes.batched_nms"].notes[0].startswith("not replaced")


def test_no_call_is_lost_among_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with roiops.patch() as patch, ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: [nms() for _ in range(300)], range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert patch.report()[NMS].served == 1200


def test_counting_neither_breaks_a_graph_nor_recompiles_it():
    graphs = []
    compiled = torch.compile(
        lambda x: ops.roi_align(x, [BOXES], 2),
        backend=lambda graph, _: graphs.append(graph) or graph,
        fullgraph=True,
    )
    with roiops.patch() as patch:
        for _ in range(3):
            compiled(torch.ones(1, 1, 4, 4))
            ops.roi_align(torch.ones(1, 1, 4, 4), [BOXES], 2)
    calls = patch.report()["torchvision.ops.roi_align.roi_align"]
    assert len(graphs) == 1 and calls.served == 3 and "torch.compile" in calls.notes[0]
