"""Model files: safetensors weights, with the format version and the configuration in the header."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TypeVar

import msgspec
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from detector.atomic import write_atomically
from detector.errors import DetectorError
from detector.migrations.models import was_pretrained
from detector.model.config import ModelConfig
from detector.model.rcnn import RCNN, build_model

MODEL_NAME = "model.safetensors"
FORMAT = "roiops-detector"
FORMAT_VERSION = 3
EXTRA = "extra/"  # starts the names of tensors that are not the model's, such as a checkpoint's optimiser

Config = TypeVar("Config")


def model_path(path: str | Path) -> Path:
    """The model file that a path to it, or to its folder, means."""
    return Path(path, MODEL_NAME) if Path(path).is_dir() else Path(path)


def save_model(model: RCNN, path: str | Path, extra: dict[str, Tensor] | None = None, **notes: str) -> None:
    """Write `model` to `path`, replacing any file there only once the new one is complete.

    `extra` tensors and the header's `notes` are stored with it, and `load_model` passes over them.
    """
    tensors = model.state_dict() | {EXTRA + name: value for name, value in (extra or {}).items()}
    weights = {name: value.cpu().contiguous() for name, value in tensors.items()}
    header = notes | {
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "config": json.dumps(asdict(model.config)),
        "trained_on": " ".join(sorted(model.trained_on)),
        "chosen_on": " ".join(sorted(model.chosen_on)),
        "pretrained": json.dumps(model.pretrained),
    }
    write_atomically(Path(path), safetensors.torch.save(weights, header))


@torch.inference_mode(False)  # freezing asks autograd
def load_model(path: str | Path, device: str | torch.device = "cpu") -> RCNN:
    """Open a model file or a run folder, in eval mode. Needs no network and runs no stored code."""
    path = model_path(path)
    if not path.is_file():
        raise DetectorError(f"{path}: no such file")
    try:
        with safe_open(path, framework="pt") as file:
            header = file.metadata() or {}
            _check_version(path, header)
            names = file.keys()
            weights = {name: file.get_tensor(name) for name in names if not name.startswith(EXTRA)}
    except (SafetensorError, OSError) as error:
        raise DetectorError(f"{path}: not a readable safetensors file: {error}") from error
    try:
        model = _build(parse_config(ModelConfig, header.get("config", "")), weights)
        pretrained = msgspec.json.decode(header.get("pretrained", "null"), type=bool | None)
        model.pretrained = was_pretrained(header, model.trunk) if pretrained is None else pretrained
        model.freeze_as_trained()
    except (ValueError, TypeError, RuntimeError, DetectorError) as error:
        raise DetectorError(f"{path}: damaged model file: {error}") from error
    model.trained_on = frozenset(header.get("trained_on", "").split())
    model.chosen_on = frozenset(header.get("chosen_on", "").split())
    return model.to(device).eval()


def _check_version(path: Path, header: dict[str, str]) -> None:
    if header.get("format") != FORMAT:
        raise DetectorError(f"{path}: not a model written by `rcnn train`")
    version = header.get("format_version")
    if version not in [str(known) for known in range(1, FORMAT_VERSION + 1)]:
        raise DetectorError(
            f"{path}: has format version {version}, but this roiops reads up to version {FORMAT_VERSION}; "
            "a newer file needs a newer roiops"
        )


def parse_config(config: type[Config], text: str) -> Config:
    """Settings from the JSON that they were stored as. One that is missing takes its default."""
    settings = json.loads(text)  # unlike msgspec's parser, this takes `Infinity`
    parsed = msgspec.convert(settings, config)
    if unknown := sorted(set(settings) - set(vars(parsed))):
        raise ValueError(f"unknown settings: {', '.join(unknown)}")
    return parsed


def _build(config: ModelConfig, weights: dict[str, Tensor]) -> RCNN:
    model = build_model(config)
    for name, needed in model.state_dict().items():
        if name not in weights or weights[name].shape != needed.shape:
            raise ValueError(f"the weight {name} is missing or is not {list(needed.shape)}")
        if not weights[name].isfinite().all():
            raise ValueError(f"the weight {name} is not finite")
    model.load_state_dict(weights)
    return model
