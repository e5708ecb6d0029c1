import re

from detector.data import read_split
from detector.evaluate import evaluate
from detector.model_file import load_model
from detector.scenes import write_scenes

QUICK = ["--from-scratch", "--trunk", "test_resnet", "--min-size", 64, "--steps", 2]


def test_a_run_is_replaced_only_on_request(rcnn, scenes, tmp_path):
    path = tmp_path / "model.safetensors"
    path.write_text("precious")
    status, _, err = rcnn("train", scenes, "--out", tmp_path, *QUICK)
    assert (status, path.read_text()) == (1, "precious")
    assert "--overwrite" in err
    assert rcnn("train", scenes, "--out", tmp_path, *QUICK, "--overwrite")[0] == 0
    assert load_model(path).config.classes == ("cross", "disc", "triangle")


def test_training_checks_and_scores_a_val_list(rcnn, tmp_path):
    write_scenes(tmp_path, {"train": 3, "val": 2})
    path = tmp_path / "Annotations/val_0001.xml"
    path.write_text(re.sub(r"<(xm..)>\d+", r"<\1>7", path.read_text()))
    _, out, err = rcnn("train", tmp_path, "--out", tmp_path / "a", *QUICK)
    assert "val_0001.xml: skipped" in err
    assert out.endswith(rcnn("eval", tmp_path / "a", tmp_path, "--split", "val")[1])
    (tmp_path / "ImageSets/Main/val.txt").write_text("\n")
    status, out, _ = rcnn("train", tmp_path, "--out", tmp_path / "b", *QUICK)
    assert (status, "mAP50" in out) == (0, False)


def test_mistakes_get_a_message(rcnn, trained, scenes, tmp_path):
    out = tmp_path / "out"
    for words, message in (
        (["train", scenes, "--out", trained, *QUICK], "model.safetensors: File exists"),
        (["train", scenes, "--out", out, *QUICK, "--trunk", "nonesuch"], "trunk nonesuch"),
        (["train", scenes, "--out", out, *QUICK, "--steps", 30, "--learning-rate", 1e9], "diverged"),
    ):
        status, printed, err = rcnn(*words)
        assert (status, printed) == (1, "")
        assert message in err
    assert not (out / "model.safetensors").exists()
    assert load_model(out / "checkpoint.safetensors").config.trunk == "test_resnet"


def test_compress_halves_the_layers_and_keeps_the_accuracy(rcnn, trained, scenes, tmp_path):
    path = tmp_path / "new/small.safetensors"
    status, out, _ = rcnn("compress", trained.parent, "--out", path)
    assert status == 0
    assert re.search(r"before .* MB .* ms\nafter .* MB .* ms", out)
    whole, small = load_model(trained), load_model(path)
    for name in ("fc6", "fc7"):
        counts = [sum(w.numel() for w in getattr(m.head, name).parameters()) for m in (whole, small)]
        assert counts[1] <= counts[0] / 2
    dataset = read_split(scenes, "test")
    assert evaluate(small, dataset).map50 >= evaluate(whole, dataset).map50 - 0.01
    for words, message in (
        ([path], "--overwrite"),
        ([trained, "--overwrite"], "is the model to compress"),
        ([tmp_path / "b", "--ranks", 8, 257], "fc7 must be from 1 to 256"),
    ):
        status, _, err = rcnn("compress", trained, "--out", *words)
        assert status == 1
        assert message in err
