"""Runs that are stopped and resumed, or spread over processes."""

import csv
import re
import shlex
import shutil
import signal
import socket
import sys
from datetime import timedelta

import pytest
import timm
import torch
from safetensors.torch import load_file

from detector import selective_search
from detector.demo.scenes import write_scenes
from detector.model.config import DEFAULT_MODEL, PAPER_MODEL
from detector.model.file import load_model
from detector.training import recipe as recipes
from detector.training.run_folder import claimed, load_run

QUICK = ["--trunk", "test_resnet", "--min-size", 48, "--steps", 8, "--checkpoint-every", 3]
SCRATCH = [*QUICK, "--from-scratch"]


class Killed(BaseException):
    """Ends a run with no chance to save."""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("few")
    write_scenes(root, {"train": 3, "val": 3, "test": 1})
    return root


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    """A grid for selective search, and random weights for ImageNet's."""
    corners = torch.cartesian_prod(torch.arange(0.0, 150, 15), torch.arange(0.0, 100, 15))
    create = timm.create_model
    monkeypatch.setattr(selective_search, "search", lambda _: torch.cat([corners, corners + 44], dim=1))
    monkeypatch.setattr(selective_search, "search_all", lambda *_: None)
    monkeypatch.setattr(timm, "create_model", lambda name, _=False, **options: create(name, **options))


def status_of(process):
    process.join(timeout=300)
    return process.exitcode


def kill():
    raise Killed


def assert_same_run(a, b):
    torch.testing.assert_close(*(load_file(run / "model.safetensors") for run in (a, b)), rtol=0, atol=0)
    logs = [{path.name: path.read_text() for path in run.glob("*.csv")} for run in (a, b)]
    assert logs[0] == logs[1]
    assert load_model(a).chosen_on == load_model(b).chosen_on


@pytest.mark.parametrize(
    "options",
    [
        ["--batch-size", 2, "--pooler", "align"],
        ["--method", "alternating", "--from-scratch"],
        ["--method", "fast", "--from-scratch"],
        ["--preset", "paper", "--amp"],
    ],
    ids=["joint", "alternating", "fast", "sgd"],
)
def test_a_resumed_run_ends_as_an_unbroken_one(rcnn, data, tmp_path, stops, options, monkeypatch):
    narrow = {"rpn_width": 8, "head_width": 8}
    for module in ("model.config", "training.recipe"):
        monkeypatch.setattr(f"detector.{module}.PAPER_MODEL", PAPER_MODEL | narrow)
    monkeypatch.setattr("detector.model.config.DEFAULT_MODEL", DEFAULT_MODEL | narrow)
    monkeypatch.setitem(recipes.DEFAULT_TRAINING, "averaging", 0.9)
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert rcnn("train", data, "--out", whole, *QUICK, *options)[0] == 0
    stops[1] = kill
    with pytest.raises(Killed):
        rcnn("train", data, "--out", broken, *QUICK, *options)
    # Ctrl-C lets the next step finish. Alternating training's stages end after steps 2, 4 and 6.
    stops.update({1: stops.ctrl_c, 4: stops.ctrl_c, 7: kill})
    for step in (2, 5):
        status, _, err = rcnn("train", "--out", broken, "--resume")
        assert (status, f"step {step} is saved" in err) == (130, True)
    with pytest.raises(Killed):
        rcnn("train", data, "--out", broken, "--resume", *QUICK, *options)
    assert rcnn("train", "--out", broken, "--resume")[0] == 0
    assert_same_run(whole, broken)
    assert rcnn("eval", broken, data)[0] == 0


def test_a_run_survives_sigkill_while_it_writes_a_checkpoint(rcnn, data, tmp_path, monkeypatch, start):
    script = """
import os, torch
from detector.cli import main
writes = iter([False] * 5 + [True])
os.fsync = lambda _: next(writes) and os.kill(os.getpid(), 9)
torch.set_num_threads(threads)
main(words)
"""
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    options = [*SCRATCH, "--method", "alternating"]
    words = list(map(str, ["train", data, "--out", broken, *options]))
    assert status_of(start(script, words=words, threads=torch.get_num_threads())) == -signal.SIGKILL
    assert (load_run(broken)[0].step, len(list(broken.glob(".*.partial")))) == (3, 1)
    assert rcnn("train", data, "--out", whole, *options)[0] == 0
    monkeypatch.undo()
    assert rcnn("train", "--out", broken, "--resume")[0] == 0
    assert_same_run(whole, broken)
    assert not list(broken.glob(".*.partial"))
    assert (broken / "losses.png").read_bytes().startswith(b"\x89PNG")


def test_an_unfinished_run_is_kept_from_mistakes(rcnn, data, tmp_path, stops):
    out, moved = tmp_path / "run", shutil.copytree(data, tmp_path / "moved")
    stops[2] = stops.ctrl_c
    rcnn("train", data, "--out", out, *SCRATCH)
    saved = (out / "checkpoint.safetensors").read_bytes()

    def refused(*words, out=out):
        status, _, err = rcnn("train", "--out", out, *words)
        assert status == 1
        return err

    assert "--resume" in refused(data, *SCRATCH)
    assert "--steps 8, not 9" in refused("--resume", "--steps", 9)
    assert "started without --amp; without --no-flips" in refused("--resume", "--amp", "--no-flips")
    assert "started with --probe none, not resnet18" in refused("--resume", "--probe", "resnet18")
    assert "have changed" in refused("--resume", "--split", "test")
    assert "nothing to resume" in refused(data, "--resume", out=tmp_path / "typo")
    with claimed(out):
        assert "is using this folder" in refused("--resume")
        assert "is using this folder" in refused(data, *SCRATCH, "--overwrite")
    for name in ("JPEGImages/train_000{}.jpg", "Annotations/train_000{}.xml"):
        shutil.copy(data / name.format(1), moved / name.format(0))
        assert "have changed" in refused(moved, "--resume")
        shutil.copy(data / name.format(0), moved / name.format(0))
    shutil.copy(data / "JPEGImages/val_0001.jpg", moved / "JPEGImages/val_0000.jpg")
    assert "which choose its weights, have changed" in refused(moved, "--resume")
    shutil.copy(data / "JPEGImages/val_0000.jpg", moved / "JPEGImages")
    assert (out / "checkpoint.safetensors").read_bytes() == saved
    assert rcnn("train", moved, "--out", out, "--resume")[0] == 0


def test_a_loss_that_is_not_finite_leaves_the_last_good_checkpoint(rcnn, data, tmp_path, stops, monkeypatch):
    stops[4] = lambda: monkeypatch.setattr("detector.model.losses.IOU_WEIGHT", float("inf"))
    status, _, err = rcnn("train", data, "--out", tmp_path, *SCRATCH)
    assert (status, "not finite at step 5" in err) == (1, True)
    assert load_run(tmp_path)[0].step == 3
    assert not (tmp_path / "model.safetensors").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_processes_train_one_model_on_different_images(data, tmp_path, start):
    script = """
import os, signal, torch
from safetensors.torch import save_file
from detector.training import batches, loop as train
from detector.cli import main
from detector.cli import train as command
from detector.evaluate import validator as validation

os.environ.update(variables)
torch.set_num_threads(1)
rank, seen, detected = os.environ["RANK"], [], []
def detect(model, path, inner=validation.detect):
    detected.append(path.stem[-1])
    return inner(model, path)
validation.detect = detect
def fetch(self, number, inner=batches.Batches.__getitem__):
    seen.append(number)
    if number == 5:  # only the second process is told to stop
        signal.raise_signal(signal.SIGTERM)
    return inner(self, number)
def leave(self, inner=train.StagedModel.leave):
    inner(self)
    self.model.trunk.body.bn1.running_mean += int(rank)  # as each one's last batch moves it
train.StagedModel.leave = leave
def keep(model, *rest):
    train.train(model, *rest)
    save_file({n: w.detach().contiguous() for n, w in model.state_dict().items()}, f"{out}/weights{rank}")
batches.Batches.__getitem__, command.train, command.plot_logs = fetch, keep, lambda *_: None
assert main(words) == 130
os.environ["MASTER_PORT"] = os.environ["SECOND_PORT"]
assert main([*words, "--resume"]) == 0
assert seen == list(range(int(rank), 16, 2)), seen
assert detected == {"0": ["0", "2"], "1": ["1"]}[rank], detected  # the thresholds reuse the last round
"""
    # torchrun's part: its variables, and its store, which here listens on loopback alone.
    stores = []
    for _ in range(2):
        listener = socket.create_server(("127.0.0.1", 0))
        address, timeout = listener.getsockname(), timedelta(minutes=5)
        stores.append(
            torch.distributed.TCPStore(
                *address, is_master=True, timeout=timeout, master_listen_fd=listener.detach()
            )
        )
    variables = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(stores[0].port),
        "SECOND_PORT": str(stores[1].port),
        "WORLD_SIZE": "2",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    out = tmp_path / "run"
    words = ["train", data, "--out", out, *SCRATCH, "--method", "alternating", "--device", "cpu"]
    processes = [
        start(script, words=list(map(str, words)), out=tmp_path, variables=variables | {"RANK": rank})
        for rank in "01"
    ]
    assert list(map(status_of, processes)) == [0, 0]
    torch.testing.assert_close(
        load_file(tmp_path / "weights0"), load_file(tmp_path / "weights1"), rtol=0, atol=0
    )
    rows = csv.DictReader((out / "losses.csv").read_text().splitlines())
    assert [(row["step"], row["stage"]) for row in rows] == list(zip("12345678", "11223344", strict=True))
    assert [row[0] for row in (out / "scores.csv").read_text().splitlines()[1:]] == ["8"]
    assert len(load_model(out).config.thresholds) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="loader workers are for Linux")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_the_whole_group_spares_the_loader_workers(data, tmp_path, start, number):
    script = """
import multiprocessing, os, sys
from detector.cli import main
from detector.training import loop

os.setsid()  # a group of its own, with only its workers in it
multiprocessing.set_start_method("fork", force=True)
def append(path, row, inner=loop.append_row):
    inner(path, row)
    if row["step"] == 1:
        os.killpg(os.getpid(), number)
        for worker in multiprocessing.active_children():
            worker.join(0.1)
        assert len(multiprocessing.active_children()) == 2
loop.append_row, loop._loader_workers = append, lambda _: 2
sys.exit(main(words))
"""
    words = list(map(str, ["train", data, "--out", tmp_path, *SCRATCH, "--device", "cpu"]))
    assert status_of(start(script, words=words, number=number)) == 130
    assert load_run(tmp_path)[0].step == 2


@pytest.mark.skipif(sys.platform != "linux", reason="loader workers are for Linux")
def test_loader_workers_end_with_a_process_that_never_closed_them(start):
    script = """
import multiprocessing
from detector.training.processes import loading

multiprocessing.set_start_method("fork", force=True)
with loading(list(range(100)), range(100), workers=1) as loader:
    multiprocessing.left_open = iter(loader)
    assert next(multiprocessing.left_open) == 0
"""
    assert status_of(start(script)) == 0


@pytest.mark.parametrize("name", ["my run", "it's $HOME; (a)", "-dash"])
def test_the_hint_to_resume_can_be_pasted(rcnn, data, tmp_path, stops, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    stops[1] = stops.ctrl_c
    err = rcnn("train", data, f"--out={name}", *SCRATCH, "--steps", 3, "--device", "cpu")[2]
    command, *words = shlex.split(re.search("to go on: (.*)", err)[1])
    assert (command, rcnn(*words)[0], words[-2:]) == ("rcnn", 0, ["--device", "cpu"])
    assert (tmp_path / name / "model.safetensors").exists()
