"""`rcnn export`. Exporting is slow, so one whole model is exported."""

import json
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from detector import FastRCNN, detect, load_model, save_model
from detector.cli import main
from detector.data.images.intensity import to_8_bits
from detector.model.compress import compress
from detector.model.inputs import InputConfig
from detector.model.probe import Probe
from detector.predict.counting import chosen, reaching, reported
from detector.predict.export_input import Preprocessing

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads it on import
onnx, onnxruntime = map(pytest.importorskip, ("onnx", "onnxruntime"))

STORED = Path(__file__).parent / "version_1"
SCENES = sorted((STORED / "scenes/JPEGImages").iterdir())
PROPOSALS, DETECTIONS = 6, 4


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A compressed model of version 1, made confident, with a probe and limits that its scenes exceed."""
    folder, model = tmp_path_factory.mktemp("export"), compress(load_model(STORED / "checkpoint.safetensors"))
    model.config = replace(model.config, test_proposals=(6000, PROPOSALS), max_detections=DETECTIONS)
    model.config = replace(model.config, thresholds=(0.1, 0.6, 0.2), cross_class_nms=0.5)
    torch.manual_seed(0)
    model.probe = Probe("test_resnet", False, 3)
    model.config = replace(model.config, probe="test_resnet", probe_zoom=2)
    with torch.no_grad():
        model.head.classes.weight *= 2
        model.head.classes.bias += torch.tensor([-4, 0, 1, 0])
        model.rpn.objectness.bias += 2
    save_model(model, folder / "model.safetensors")
    assert main(["export", str(folder), "--out", str(folder / "model.onnx")]) == 0
    return folder


def test_the_documented_example_prints_the_boxes_of_detect(folder, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs/export.md").read_text("utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert len(example.splitlines()) <= 11
    monkeypatch.chdir(folder)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(SCENES[0]).save("photo.jpg", exif=exif)
    capsys.readouterr()
    exec(example, {})
    printed = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert main(["detect", ".", "photo.jpg", "--out", "found"]) == 0
    found = json.loads(Path("found/detections.json").read_text())
    assert found and [row[0] for row in printed] == [one["category"] for one in found]
    for (_, *figures), one in zip(printed, found, strict=True):
        score, x1, y1, x2, y2 = map(float, figures)
        assert [score, x1, y1, x2 - x1, y2 - y1] == pytest.approx([one["score"], *one["bbox"]], abs=0.02)


def test_any_size_gives_the_detections_of_detect_beyond_the_limits(folder):
    session, model = onnxruntime.InferenceSession(folder / "model.onnx"), load_model(folder)
    sizes, counts = [(192, 144), (61, 47), (333, 517), (400, 95), (128, 96), (1, 1)], []
    claimed = 0
    for path, size, mode in zip(SCENES, sizes, ["RGB", "L"] * 3, strict=True):
        pixels = np.atleast_3d(Image.open(path).resize(size).convert(mode))
        if size == (1, 1):  # flat, so its scores tie
            assert session.run(["boxes"], {"image": pixels})[0].shape[1] == 4
            continue
        found, config = detect(model, pixels), model.config
        shared = reaching(found, config.min_scores) & ~reported(
            found, config.min_scores, config.cross_class_nms
        )
        found, claimed = chosen(found, ~shared), claimed + int(shared.sum())
        outputs = dict(
            zip(found, map(torch.tensor, session.run(list(found), {"image": pixels})), strict=True)
        )
        torch.testing.assert_close(outputs, found, rtol=0, atol=0.01)
        counts.append(int((found["scores"] >= 0.5).sum()))
    assert max(counts) > max(PROPOSALS, DETECTIONS) and claimed


def test_the_file_is_standard_and_says_how_to_use_it(folder):
    exported = onnx.load(folder / "model.onnx", load_external_data=False)
    onnx.checker.check_model(exported, full_check=True)
    assert {node.domain for node in exported.graph.node} == {""} and not exported.functions
    assert str(Path(__file__).parents[2]).encode() not in exported.SerializeToString()
    notes = {entry.key: entry.value for entry in exported.metadata_props}
    assert json.loads(notes["preprocessing"])["resize"] == {"min_size": 96, "max_size": 192}
    assert "no tiles" in notes["limits"]


def test_only_an_earlier_export_is_replaced(rcnn, folder, tmp_path, monkeypatch):
    exported = onnx.load(folder / "model.onnx")
    monkeypatch.setattr("detector.cli.export.to_onnx", lambda *_: exported)
    status, out, _ = rcnn("export", folder, "--out", shutil.copy(folder / "model.onnx", tmp_path))
    assert (status, "no tiles" in out) == (0, True)
    exported.doc_string = "another's"
    onnx.save(exported, tmp_path / "other.onnx")
    for path in (
        tmp_path / "other.onnx",
        folder / "model.safetensors",
        Path(shutil.copy(SCENES[0], tmp_path)),
    ):
        before = path.read_bytes()
        assert "would overwrite" in rcnn("export", folder, "--out", path)[2]
        assert path.read_bytes() == before


def test_a_fast_rcnn_is_refused(rcnn, model, tmp_path):
    save_model(FastRCNN(replace(model.config, has_rpn=False)), tmp_path / "model.safetensors")
    status, _, err = rcnn("export", tmp_path, "--out", tmp_path / "model.onnx")
    assert (status, "selective search" in err, (tmp_path / "model.onnx").exists()) == (1, True, False)


@pytest.mark.parametrize("levels", [(150.0, 420.0), None], ids=["fitted", "each its own"])
def test_deep_values_are_mapped_as_detect_maps_them(model, levels):
    inputs = InputConfig(levels, (20.0, 230.0), only_deep=True)
    module = Preprocessing(replace(model.config, inputs=inputs), 1.0).eval()
    examples, free = (torch.zeros(301, 403, 3), torch.zeros(1, 3, 9, 11)), torch.export.Dim.DYNAMIC
    program = torch.onnx.export(
        module, examples, dynamic_shapes=([free] * 3, {2: free, 3: free}), verbose=False
    )
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    rng = np.random.default_rng(0)
    for shape, contrast in (((50, 61, 1), 150), ((200, 31, 3), 150), ((140, 40, 1), 0)):
        values = rng.normal(180, 4, shape).astype(np.float32)
        values[10:20, 10:20] += contrast
        values[30, 20:22] = [[60000], [np.nan]]
        batch = session.run(None, {"image": values, "like": examples[1].numpy()})[0]
        errors = abs(batch[0].transpose(1, 2, 0) * 255 - np.asarray(to_8_bits(values, inputs)))
        assert errors.max() < 1.01 and errors.mean() < 0.01
