import pytest
import torch
from torch.utils._pytree import tree_leaves

from benchmarks import cases, inputs, sweep
from benchmarks.nms import _crowds
from benchmarks.work import FLOOR, ONNXRUNTIME, OPENVINO, OURS, TORCHVISION, UNCHECKED

CASES = {(case.name, case.size): case for device in ("cuda", "cpu") for case in cases.cases(device)}
SWEPT = [
    case
    for case in sweep.cases("cpu")
    if (case.axis in ("dtype", "layout") and "backward" not in case.name)
    or case.size in ("8×8", "1 RoI on 3×7×7", "D-FINE", "discrete", "32 of each")
]


@pytest.fixture(scope="module")
def data():
    full = inputs.load()
    return inputs.Proposals("few", full.boxes[:600], full.scores[:600], full.rois_test, full.rois_test)


@pytest.mark.parametrize("case", [*CASES.values(), *SWEPT], ids=lambda case: f"{case.label}, {case.size}")
def test_each_side_agrees_and_one_wrong_value_is_noticed(case, data, monkeypatch):
    monkeypatch.setattr(inputs, "MAP", (1, 2, 38, 50))
    monkeypatch.setattr(inputs, "PYRAMID", (2, 2, 800, 1344))
    monkeypatch.setattr(inputs, "NMS_BOXES", 600)
    monkeypatch.setattr(inputs, "DETR_IMAGE", (24, 40))
    threads = torch.get_num_threads()
    work = case.build(data, "cpu")
    assert {*case.targets, *case.limits} <= {*work.sides, FLOOR, OPENVINO, ONNXRUNTIME}
    ours = work.sides[OURS].result()
    for name in work.sides.keys() - {OURS, *UNCHECKED}:
        theirs = work.expected() if name == TORCHVISION and work.expected else work.sides[name].result()
        work.check(ours, theirs)
        last = tree_leaves(theirs)[-1]
        last[(0,) * last.dim()] -= 1
        with pytest.raises(AssertionError):
            work.check(ours, theirs)
    assert not torch.are_deterministic_algorithms_enabled() and torch.get_num_threads() == threads


@pytest.mark.parametrize(("kind", "threshold"), [("long", 0), ("equal", 1)])
def test_a_crowd_is_checked_beyond_the_boxes_that_torchvision_gets(kind, threshold):
    work = _crowds.beside_best_tenth(kind, 4000, threshold, None, "cpu")
    ours, theirs = (work.sides[name].result() for name in (OURS, TORCHVISION))
    work.check(ours, theirs)
    with pytest.raises(AssertionError, match="wrongly kept or dropped"):
        work.check(ours[: int((work.reads[1][ours] >= 0.5).sum())], theirs)


def test_the_sweep_moves_only_sides_that_torchvision_bins_wrongly():
    boxes = torch.tensor([[0.0, 0, 56 * 4, 55 * 4], [8, 8, 20, 8 + 113 * 4]])
    assert (boxes - inputs.with_exact_bins(boxes, 7, 4)).tolist() == [[0, 0, 4, 0], [0, 0, 0, 4]]


def test_the_sweep_runs_from_one_cluster_to_no_overlap():
    def kept(overlap):
        (case,) = (case for case in sweep.cases("cpu") if case.label == f"nms, overlap: {overlap}")
        return len(case.build(None, "cpu").sides[OURS].result())

    assert (kept("one dense cluster"), kept("none")) == (1, 2000)
