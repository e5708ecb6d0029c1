import json
import math
import re
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest import mock
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
import torchvision
from matplotlib.figure import Figure

from benchmarks import cases, chart, engines, inputs, memory, models, report, timing
from benchmarks.__main__ import main
from benchmarks.deformable.ms_deform_attn import PEER
from benchmarks.run import measure
from benchmarks.work import ATOMIC, FEWER_BOXES, FILL, FLOOR, OURS, TORCHVISION
from tests.patch import detectors


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.delenv("ROIOPS_DATA", raising=False)
    monkeypatch.setattr(timing, "bandwidth", lambda device, clock: 1e10)
    monkeypatch.setattr(timing, "ROUNDS", 2)
    threads = torch.get_num_threads()
    yield lambda *more: main(["--device", "cpu", "--seconds", "0", "--out", str(tmp_path), *more])
    torch.set_num_threads(threads)


def _rows(markdown):
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in markdown.splitlines()]


def _timed(ours, theirs):
    rounds = {OURS: ours, TORCHVISION: theirs}
    sides = {name: {"round_seconds": times, "disagreement": None} for name, times in rounds.items()}
    return {"name": "op", "size": "big", "headline": True, "sides": sides}


def test_a_run_writes_its_json_and_chart(command, tmp_path, capsys):
    assert command("--only", "anchors", "decode_boxes") == 0
    printed = capsys.readouterr().out
    run = json.loads((tmp_path / "benchmarks.json").read_text())
    assert run["input"] == "Generated proposals" and "Generated proposals" in printed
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


def test_a_gpu_run_is_timed_by_events_and_reported(tmp_path, monkeypatch, capsys):
    answers = {
        "get_device_properties": SimpleNamespace(L2_cache_size=8),
        "get_device_name": "Some GPU",
        "get_device_capability": (9, 0),
        "Event": mock.Mock(spec=torch.cuda.Event, **{"elapsed_time.return_value": 2.0}),
        "memory_allocated": 1_000_000,
        "max_memory_allocated": 4_000_000,
        **dict.fromkeys(["synchronize", "empty_cache", "reset_peak_memory_stats"]),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, mock.Mock(return_value=answer))
    monkeypatch.setattr(timing, "bandwidth", lambda device, clock: 1e10)
    monkeypatch.setattr(timing, "ROUNDS", 1)
    monkeypatch.setattr(inputs, "MAP", (1, 1, 38, 50))
    chosen = [case for case in cases.cases("cuda") if case.name == "roi_pool deterministic backward"]
    run = json.loads(json.dumps(measure({"cpu:0": chosen}, 0)))  # any name but "cpu" is taken for a GPU
    assert f"{ATOMIC} 2 ms" in capsys.readouterr().err
    cells = [cell.strip() for cell in report.markdown(run).splitlines()[-1].split("|")]
    assert cells[3:8] == ["2 ms", "2 ms", "1× (1–1)", "0.7×", "3.0 / 3.0"]
    chart.draw(run, tmp_path / "chart.svg")
    assert "Some GPU" in (tmp_path / "chart.svg").read_text()


def test_a_disagreeing_peer_fails_the_run(command, monkeypatch, capsys):
    right = torchvision.ops.box_iou
    monkeypatch.setattr(torchvision.ops, "box_iou", lambda *boxes, **options: right(*boxes, **options) + 1e-4)
    monkeypatch.setattr("benchmarks.boxes.box_iou_rotated.cases", lambda _: [])  # "box_iou" matches these too
    assert command("--only", "box_iou") == 1
    printed = capsys.readouterr()
    assert "RESULTS DIFFER" in printed.out
    assert "cpu box_iou, 128×12,000: torchvision disagrees" in printed.err


def test_the_sweep_lists_slow_and_wrong_cases(command, tmp_path, monkeypatch, capsys):
    times = iter([1, 4, 2, 1, 1, 9])  # ours and theirs in each case
    right = torchvision.ops.batched_nms

    def alternate(sides, *_):
        return {name: [next(times)] for name in sides}

    def wrong_for_20_classes(boxes, scores, idxs, threshold):
        return right(boxes, scores, idxs % 2 if idxs.max() == 19 else idxs, threshold)

    monkeypatch.setattr(timing, "alternate", alternate)
    monkeypatch.setattr(torchvision.ops, "batched_nms", wrong_for_20_classes)
    assert command("--sweep", "--only", "classes: 20", "classes: 80", "corners: 80 classes with no") == 1
    printed = capsys.readouterr().out
    rows = _rows(printed)
    assert ["classes", "0.5–4×"] in rows and ["corners", "9×"] in rows
    assert [(row[1], *row[-2:]) for row in rows if row[0] == "batched_nms"] == [
        ("classes: 20", "RESULTS DIFFER", ""),
        ("classes: 80", "0.5× (0.5–0.5)", "1× (missed)"),
    ]
    assert command("--table", str(tmp_path / "sweep.json")) == 0
    assert capsys.readouterr().out == printed


def test_the_sweep_has_a_summary_for_each_peer(command, capsys):
    assert command("--sweep", "--only", "corners: 1 point on 2×2", "corners: 1 channel on 3×3") == 0
    printed = capsys.readouterr().out
    for peer in (PEER, "torchvision"):
        assert f"Times faster than {peer}, lowest to highest, in 2 cases" in printed


def test_absent_engines_are_noted(command, monkeypatch, capsys):
    monkeypatch.setattr(engines, "find_spec", lambda name: None)
    assert engines.nms(torch.zeros(1, 4), torch.zeros(1), 0.5) == {}
    assert command("--only", "anchors") == 0
    assert "OpenVINO is not installed" in capsys.readouterr().out


def test_a_case_whose_only_peer_is_absent_is_timed_alone(command, monkeypatch, capsys):
    monkeypatch.setattr("benchmarks.nms.soft_nms.opencv_version", lambda: None)
    monkeypatch.setattr("benchmarks.boxes.box_iou_rotated.has_peer", lambda: False)
    assert command("--only", "soft_nms, linear", "box_iou_rotated, few") == 0
    table = capsys.readouterr().out.partition("Case with no peer installed")[2]
    assert "soft_nms, linear" in table and "box_iou_rotated, few boxes" in table


def test_telemetry_is_off_before_an_engine_is_imported(monkeypatch):
    names = ("OPENVINO_TELEMETRY_OPTOUT", "ORT_DISABLE_TELEMETRY")
    monkeypatch.setattr(engines, "os", SimpleNamespace(environ=(environment := dict.fromkeys(names, "0"))))
    monkeypatch.setattr(engines, "importlib", SimpleNamespace(import_module=lambda _: dict(environment)))
    assert engines._load("engine") == dict.fromkeys(names, "1")


def test_limits_are_shown_beside_their_ratios():
    def side(seconds, peak):
        return {"round_seconds": [seconds], "peak_bytes": peak, "disagreement": None}

    sides = {OURS: side(0.012, 20e6), FILL: side(0.003, 0), FEWER_BOXES: side(0.001, 1e6)}
    limits = {FILL: 3, FEWER_BOXES: 16, FLOOR: 2}
    case = {"name": "op", "size": "big", "limits": limits, "compulsory_bytes": 8e7, "sides": sides}
    assert [row[2:] for row in report._limit_rows(case, 1e10)] == [
        [FILL, "12 ms", "3 ms", "4×", "3× (missed)"],
        [FEWER_BOXES, "12 ms", "1 ms", "12×", "16×"],
        [FLOOR, "12 ms", "8 ms", "1.5×", "2×"],
        [FEWER_BOXES, "20.0 MB", "1.0 MB", "20×", "16× (missed)"],
    ]


def test_a_sample_of_many_calls_is_their_mean():
    calls = []

    def clock(call):
        call()
        return 2.0 * len(calls)

    assert timing.repeating(clock, 50)(lambda: calls.append(1)) == 2 and len(calls) == 50


@pytest.mark.parametrize(
    "arguments",
    [
        ("--only", "nothing"),
        ("--threads", "0"),
        ("--seconds", "nan"),
        ("--table", __file__),
        ("--proposals", __file__),
    ],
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
    case["limits"] = {}
    device = {"device": "cuda", "hardware": "GPU", "bytes_per_second": 1e10, "cases": [case]}
    row = report.markdown({"input": "real", "versions": {}, "devices": [device]}).splitlines()[-1]
    cells = [cell.strip() for cell in row.strip("|").split("|")]
    assert cells == ["op", "big", "2 ms", "22 ms", "11× (5–20)", shown, "1.5 / not measured", "4×"]


def test_pyramid_boxes_are_spread_over_the_levels():
    boxes = inputs.detector_boxes(20_000, (800, 1344))
    shares = torchvision.ops.poolers.LevelMapper(2, 5)([boxes]).bincount() / len(boxes)
    assert shares.tolist() == pytest.approx([0.55, 0.27, 0.14, 0.04], abs=0.015)
    assert (boxes >= 0).all() and (boxes[:, 2:] <= torch.tensor([1344.01, 800.01])).all()


def test_whole_models_are_counted_and_timed_with_and_without_the_patch(
    command, tmp_path, monkeypatch, capsys
):
    def patched():
        return torchvision.ops.nms.__code__ is not unpatched

    def clock(call):
        call()
        return 8.0 if patched() else 10.0

    def take(watch):
        presses.add(len(watch._marks))
        watch._marks.clear()
        return 7.5

    kinds = {"maskrcnn": "Mask", "retinanet": "RetinaNet", "fcos": "FCOS", "ssd": "SSD"}
    presses, unpatched = set(), torchvision.ops.nms.__code__
    monkeypatch.setattr(timing.Stopwatch, "take", take)
    monkeypatch.setattr(timing, "clock_for", lambda device: clock)
    monkeypatch.setattr(models, "get_model", lambda name, **_: detectors.build(kinds[name]))
    monkeypatch.setattr(models, "_balance_objectness", lambda *_: None)  # a map of one cell has no spread
    for name, value in {"MODELS": dict.fromkeys(kinds, 3), "_CANDIDATES": 20, "_OBJECTS": 3}.items():
        monkeypatch.setattr(models, name, value)
    assert command("--model") == 0
    printed = capsys.readouterr().out
    inference, training = (cells for cells in _rows(printed) if cells[0] == "`maskrcnn`")
    assert inference[3:] == ["2,500 ms → 500 ms", "8,000 ms", "10,000 ms", "1.25× (1.25–1.25)"]
    assert training[3:] == inference[4:]
    before, after = map(int, inference[2].split(" → "))
    assert before > 100 and after == 2
    assert presses == {0, 4, 12}  # in training; around a backbone and a head; around Mask R-CNN's six parts
    assert command("--table", str(tmp_path / "model.json")) == 0
    assert capsys.readouterr().out == printed

    found = {"boxes": torch.tensor([[0.0, 0, 9, 9]]), "labels": torch.tensor([1])}
    assert models._disagreement([found], [found | {"boxes": found["boxes"] + 1}])
    assert models._disagreement([found], [found | {"labels": found["labels"] + 1}])
    assert models._disagreement({"loss": torch.tensor(1.0)}, {"loss": torch.tensor(1.03)})


def test_a_machine_that_slows_between_two_turns_is_no_gain():
    assert report.speedup(_timed([1, 1, 2], [1, 2, 2]), TORCHVISION) == 1


def test_the_stopwatch_adds_up_its_stretches(monkeypatch):
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=iter([1, 3, 10, 15]).__next__))
    watch = timing.Stopwatch("cpu")
    for _ in range(4):
        watch.press()
    assert (watch.take(), watch.take()) == (7, 0)


@pytest.mark.parametrize(("seconds", "calls"), [(math.inf, 8), (0, 0)])
def test_a_side_is_warmed_up_as_far_as_time_allows(seconds, calls):
    call = mock.Mock()
    assert timing.warm_up(timing.Side(call), seconds) == call.call_count == calls


def test_a_bar_shows_its_ratio_and_range():
    axes = Figure().subplots()
    chart._panel(axes, "CPU", chart._op_bars({"cases": [_timed([1, 1, 1], [4, 9, 0.5])]}))
    (bar,), whisker = axes.patches, axes.lines[0]
    assert bar.get_x() + bar.get_width() == 4 and list(whisker.get_xdata()) == [0.5, 9]
    assert axes.get_xlim()[0] < 0.5 and axes.texts[0].get_text().startswith("4× (0.5–9)")


def test_publishing_rewrites_the_tables_of_the_docs_and_nothing_else(command, tmp_path, capsys):
    assert command("--only", "anchors") == 0
    printed = capsys.readouterr().out
    run = json.loads((tmp_path / "benchmarks.json").read_text())
    (tmp_path / "sweep.json").write_text(json.dumps(run | {"sweep": True, "devices": []}))
    page = Path(shutil.copy(Path(__file__).parents[2] / "docs/benchmarks.md", tmp_path / "page.md"))
    before = page.read_text("utf-8")
    with pytest.raises(SystemExit, match="2"):
        command("--publish", str(page))
    assert "model.json" in capsys.readouterr().err and page.read_text("utf-8") == before
    (tmp_path / "model.json").write_text(json.dumps(run | {"model": "m", "images": [[1, 1]], "devices": []}))
    assert command("--publish", str(page)) == 0
    tables, after = re.compile(r"json -->(.*?)<!-- end", re.DOTALL), page.read_text("utf-8")
    assert tables.sub("", after) == tables.sub("", before)
    assert tables.findall(after)[0].strip() == printed.strip()
    assert "anchors" in (tmp_path / "page.svg").read_text("utf-8")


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
    data = inputs.load(inputs.find())
    stored = np.load(data_folder / "rpn_proposals.npz")["a_scores"]
    assert data.source.startswith("Real") and not np.array_equal(data.scores, stored)
    assert np.array_equal(data.scores.sort(descending=True).values, stored)
