import json
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
import torchvision
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN

from benchmarks import cases, inputs, memory, models, pooling, report, timing
from benchmarks.__main__ import main


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.delenv("ROIOPS_DATA", raising=False)
    monkeypatch.setattr(timing, "bandwidth", lambda device, clock: 1e10)
    monkeypatch.setattr(timing, "ROUNDS", 2)
    threads = torch.get_num_threads()
    yield lambda *more: main(["--device", "cpu", "--seconds", "0", "--out", str(tmp_path), *more])
    torch.set_num_threads(threads)


def test_a_run_writes_its_json_and_chart(command, tmp_path, capsys):
    assert command("--only", "anchors", "decode") == 0
    printed = capsys.readouterr().out
    run = json.loads((tmp_path / "benchmarks.json").read_text())
    assert run["input"] == "generated" and "Generated proposals" in printed
    assert run["versions"]["torch"] == torch.__version__
    (device,) = run["devices"]
    assert device["threads"] == 1
    assert {case["name"]: case["compulsory_bytes"] for case in device["cases"]} == {
        "anchors": (9 + 38 * 50 * 9) * 16,
        "decode_boxes": 3 * 12_000 * 16,
    }
    assert ElementTree.parse(tmp_path / "benchmarks.svg").getroot().tag.endswith("svg")
    assert command("--table", str(tmp_path / "benchmarks.json")) == 0
    assert capsys.readouterr().out == printed


def test_a_disagreeing_peer_fails_the_run(command, monkeypatch, capsys):
    right = torchvision.ops.box_iou
    monkeypatch.setattr(torchvision.ops, "box_iou", lambda *boxes: right(*boxes) + 1e-4)
    assert command("--only", "box_iou") == 1
    printed = capsys.readouterr()
    assert "RESULTS DIFFER" in printed.out
    assert "cpu box_iou, 128×12,000: torchvision disagrees" in printed.err


@pytest.mark.parametrize("case", cases.cases("cuda"), ids=lambda case: case.name)
def test_each_case_agrees_and_notices_one_wrong_value(case, monkeypatch):
    monkeypatch.setattr(pooling, "MAP", (1, 2, 38, 50))
    monkeypatch.setattr(pooling, "PYRAMID", (2, 2, 800, 1344))
    full = inputs.load()
    data = inputs.Proposals(False, full.boxes[:1500], full.scores[:1500], full.rois_test, full.rois_test)
    work = case.build(data, "cpu")
    ours, theirs = (work.sides[name].result() for name in ("roiops", "torchvision"))
    work.check(ours, theirs)
    assert not torch.are_deterministic_algorithms_enabled()
    last = theirs[-1] if isinstance(theirs, tuple) else theirs
    last[(0,) * last.dim()] -= 1
    with pytest.raises(AssertionError):
        work.check(ours, theirs)


@pytest.mark.parametrize(
    "arguments", [("--only", "nothing"), ("--threads", "0"), ("--seconds", "nan"), ("--table", __file__)]
)
def test_bad_arguments_get_a_message(command, arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        command(*arguments)
    assert "error: " in capsys.readouterr().err


@pytest.mark.parametrize(("target", "shown"), [(10, "10×"), (12, "12× (missed)")])
def test_the_arithmetic_of_a_row(target, shown):
    sides = {
        "roiops": {"round_seconds": [0.002, 0.001, 0.009], "peak_bytes": 1_500_000, "disagreement": None},
        "peer": {"round_seconds": [0.022, 0.020, 0.045], "peak_bytes": None, "disagreement": None},
    }
    case = {"name": "op", "size": "big", "targets": {"peer": target}, "compulsory_bytes": 5e6, "sides": sides}
    device = {"device": "cuda", "hardware": "GPU", "bytes_per_second": 1e10, "cases": [case]}
    row = report.markdown({"input": "real", "versions": {}, "devices": [device]}).splitlines()[-1]
    cells = [cell.strip() for cell in row.strip("|").split("|")]
    assert cells == ["op", "big", "2 ms", "22 ms", "11× (5–20)", shown, "1.5 / not measured", "4×"]


def test_pyramid_boxes_are_spread_over_the_levels():
    boxes = inputs.detector_boxes(20_000, (800, 1344))
    shares = torchvision.ops.poolers.LevelMapper(2, 5)([boxes]).bincount() / len(boxes)
    assert shares.tolist() == pytest.approx([0.55, 0.27, 0.14, 0.04], abs=0.015)
    assert (boxes >= 0).all() and (boxes[:, 2:] <= torch.tensor([1344.01, 800.01])).all()


def test_a_whole_model_is_timed_with_and_without_the_patch(command, tmp_path, monkeypatch, capsys):
    def small(min_size, **_):
        body = torch.nn.Sequential(*(torch.nn.Conv2d(3, 3, side, side) for side in (4, 2, 2, 2)))
        backbone = BackboneWithFPN(body, {name: name for name in "0123"}, [3] * 4, 4)
        anchors = AnchorGenerator([(32,)] * 5, [(1.0,)] * 5)
        return FasterRCNN(backbone, 91, min_size, rpn_anchor_generator=anchors)

    def clock(call):
        call()
        return 1.0 if hasattr(torchvision.ops.nms, "__wrapped__") else 3.0

    monkeypatch.setattr(models, "fasterrcnn_resnet50_fpn", small)
    monkeypatch.setattr(models, "SIZE", (128, 160))
    monkeypatch.setattr(models, "ROUNDS", {"cpu": 1})
    monkeypatch.setattr(timing, "clock_for", lambda device: clock)
    assert command("--model") == 0
    printed = capsys.readouterr().out
    assert printed.count("3× (3–3)") == 2 and printed.count("(100.0%)") == 4
    training, inference = json.loads((tmp_path / "model.json").read_text())["devices"][0]["cases"]
    assert len(training["nms_boxes"]) == 1 and inference["nms_boxes"][1] == pytest.approx(1000, abs=20)
    assert command("--table", str(tmp_path / "model.json")) == 0
    assert capsys.readouterr().out == printed
    assert models._disagreement([torch.ones(2)], [torch.tensor([1, 1.01])])


def test_sides_take_turns(monkeypatch):
    monkeypatch.setattr(timing, "ROUNDS", 3)
    ticks = iter(range(6))
    sides = {name: timing.Side(ticks.__next__) for name in "ab"}
    assert timing.alternate(sides, lambda call: call(), 0) == {"a": [0, 3, 4], "b": [1, 2, 5]}


@pytest.mark.skipif(not memory.measurable("cpu"), reason="needs Linux and glibc")
@pytest.mark.parametrize("size", [20_000_000, 80_000_000])
def test_peak_memory_sees_freed_scratch_outside_torch(size):
    side = timing.Side(lambda: np.ones(size, np.uint8).max())
    assert memory.peak_bytes(side, "cpu") == pytest.approx(size, rel=0.25)


def test_real_proposals_are_used_and_shuffled(data_folder):
    data = inputs.load()
    stored = np.load(data_folder / "rpn_proposals.npz")["a_scores"]
    assert data.real and not np.array_equal(data.scores, stored)
    assert np.array_equal(data.scores.sort(descending=True).values, stored)
