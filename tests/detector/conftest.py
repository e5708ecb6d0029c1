import multiprocessing
import os
import signal
import tempfile

import pytest
import torch

from detector.cli import main
from detector.demo.scenes import write_scenes
from detector.model.config import ModelConfig
from detector.model.rcnn import FasterRCNN
from detector.training import loss_log

# Set on import, because matplotlib writes its font cache while the tests are collected.
CACHES = tempfile.TemporaryDirectory(prefix="roiops-tests-")
os.environ.update({name: f"{CACHES.name}/{name}" for name in ("ROIOPS_CACHE", "MPLCONFIGDIR", "HF_HOME")})


def pytest_unconfigure():
    CACHES.cleanup()


@pytest.fixture(autouse=True)
def no_loss_plot(monkeypatch):
    """Drawing takes longer than a short run's training. A test that wants the plot undoes this."""
    monkeypatch.setattr("detector.cli.train.plot_logs", lambda *_: None)


@pytest.fixture(autouse=True)
def threads_restored():
    """Resuming a run sets torch's thread count for the whole process."""
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def model():
    """A small untrained detector."""
    torch.manual_seed(0)
    config = ModelConfig(
        ("cross", "disc", "triangle"),
        trunk="test_resnet",
        min_size=96,
        max_size=160,
        anchor_sizes=(16.0, 32.0),
        aspect_ratios=(0.5, 1.0),
        rpn_width=16,
        head_width=16,
    )
    return FasterRCNN(config)


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    root = tmp_path_factory.mktemp("scenes")
    write_scenes(root, {"train": 100, "test": 12})
    return root


@pytest.fixture
def rcnn(capsys):
    def run(*words):
        capsys.readouterr()
        return main([str(word) for word in words]), *capsys.readouterr()

    return run


class Stops(dict):
    """Maps a step to what happens, once, when it has been logged."""

    @staticmethod
    def ctrl_c():
        signal.raise_signal(signal.SIGINT)


@pytest.fixture
def stops(monkeypatch):
    planned = Stops()

    def append(path, row):
        loss_log.append_row(path, row)
        planned.pop(row["step"], lambda: None)()

    monkeypatch.setattr("detector.training.loop.append_row", append)
    return planned


@pytest.fixture
def start():
    """Starts a script in a new process. These fork from one server, which imports torch only once."""
    context, processes = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(["detector.cli.train"])

    def run(script, **names):
        processes.append(context.Process(target=exec, args=(script, names)))
        processes[-1].start()
        return processes[-1]

    yield run
    for process in processes:
        process.kill()
