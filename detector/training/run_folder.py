"""A run's folder: its lock and its checkpoint."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import safe_open
from torch import Tensor

from detector.atomic import remove_partial_files
from detector.data import Dataset
from detector.errors import DetectorError
from detector.model.file import EXTRA, load_model, parse_config, save_model
from detector.model.rcnn import RCNN
from detector.training.config import TrainConfig

CHECKPOINT_NAME = "checkpoint.safetensors"


@dataclass
class Run:
    """Where a run is kept and how far it has come. Its checkpoint is a model file that also holds this."""

    folder: Path
    settings: dict[str, Any] = field(default_factory=dict)  # what a resumed run must agree with
    step: int = 0  # the steps done
    state: dict[str, Tensor] = field(default_factory=dict)  # from the checkpoint, until training takes it

    def save(self, model: RCNN, config: TrainConfig, step: int, state: dict[str, Tensor]) -> None:
        """Replace the checkpoint, atomically."""
        notes = {
            "step": str(step),
            "training": json.dumps(asdict(config)),
            "settings": json.dumps(self.settings),
        }
        save_model(model, self.folder / CHECKPOINT_NAME, state, **notes)
        self.step = step


def load_run(folder: Path) -> tuple[Run, RCNN, TrainConfig]:
    """Open the folder's checkpoint. Needs no network and runs no stored code."""
    path = folder / CHECKPOINT_NAME
    model = load_model(path)
    try:
        with safe_open(path, framework="pt") as file:
            header, names = file.metadata(), file.keys()
            state = {
                name.removeprefix(EXTRA): file.get_tensor(name) for name in names if name.startswith(EXTRA)
            }
        run = Run(folder, json.loads(header["settings"]), int(header["step"]), state)
        return run, model, parse_config(TrainConfig, header["training"])
    except (KeyError, ValueError) as error:
        raise DetectorError(f"{path}: not a checkpoint of `rcnn train`, or a damaged one: {error}") from error


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Keep other runs out of the folder. The system frees the lock however this process ends."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout as error:
        raise DetectorError(f"{folder}: another `rcnn train` is using this folder") from error
    with lock:
        remove_partial_files(folder)
        yield


def data_digest(dataset: Dataset) -> str:
    """A digest of the images and their boxes, in order. It does not depend on where the files are."""
    digest = hashlib.sha256()
    for sample in dataset.samples:
        digest.update(sample.path.read_bytes())
        digest.update(json.dumps([sample.boxes.tolist(), sample.names, sample.ignored.tolist()]).encode())
    return digest.hexdigest()
