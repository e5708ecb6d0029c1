"""What each `rcnn` command does. Results go to stdout; progress and notes go to stderr."""

import json
import sys
import tempfile
from argparse import Namespace
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path

import torch

from detector.config import ModelConfig, TrainConfig
from detector.data import Dataset
from detector.devices import pick_device
from detector.errors import DetectorError
from detector.evaluate import evaluate
from detector.model import FasterRCNN
from detector.model_file import MODEL_NAME, load_model, save_model
from detector.report import JSON_NAME, write_report
from detector.sizing import fit_sizes
from detector.train import train
from detector.voc import ALL, list_splits, read_list, read_voc


def run_train(args: Namespace) -> None:
    """Train on a VOC folder, write the model file, and score it on the `val` list if that was held out."""
    path = args.out / MODEL_NAME
    if path.exists() and not args.overwrite:
        raise DetectorError(f"{path}: already exists; choose another --out folder, or pass --overwrite")
    device = pick_device(args.device)
    split = args.split or _training_split(args.data)
    dataset = _read(args.data, split)
    validation = _read(args.data, "val") if split == "train" and _has_validation(args.data) else None
    sizes = fit_sizes(dataset, args.min_size)
    try:
        config = ModelConfig(dataset.classes, trunk=args.trunk, **sizes)
    except ValueError as error:
        raise DetectorError(str(error)) from error
    counts = Counter(name for sample in dataset.samples for name in sample.names)
    _say(
        f"{len(dataset.samples)} images in '{split}': {', '.join(f'{counts[c]} {c}' for c in config.classes)}"
    )
    anchors = ", ".join(f"{size:g}" for size in config.anchor_sizes)
    _say(f"{config.trunk} on {device}, short side {config.min_size}, anchors {anchors}")

    args.out.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=args.out).close()  # a folder that cannot be written fails before training
    schedule = TrainConfig(args.steps, args.batch_size, args.learning_rate, seed=args.seed)
    torch.manual_seed(schedule.seed)
    model = FasterRCNN(config, pretrained=not args.from_scratch).to(device)
    train(model, dataset, replace(schedule, trunk_rate=1.0) if args.from_scratch else schedule)
    save_model(model, path)
    print(f"wrote {path}")
    if validation and validation.has_objects:
        print(f"AP on 'val':\n{evaluate(model, validation).table()}")


def run_eval(args: Namespace) -> None:
    """Print AP per class and the mean."""
    model = load_model(args.model, pick_device(args.device))
    dataset = _read(args.data, args.split)
    if unknown := [name for name in dataset.classes if name not in model.config.classes]:
        _say(f"the model was not trained on these classes, which score 0: {', '.join(unknown)}")
    result = evaluate(model, dataset)
    print(json.dumps({"split": args.split, **asdict(result)}, indent=2) if args.json else result.table())


def run_detect(args: Namespace) -> None:
    """Draw the detections of each image, and list them all as JSON."""
    model = load_model(args.model, pick_device(args.device))
    model.config = replace(model.config, score_threshold=min(model.config.score_threshold, args.min_score))
    failures = write_report(model, args.images, args.out, args.min_score)
    if len(failures) < len(set(args.images)):
        print(f"wrote the drawings and {JSON_NAME} to {args.out}")
    if failures:
        raise DetectorError("\n  ".join(["these images were left out:", *failures]))


def _training_split(root: Path) -> str:
    """`train` or `trainval`; everything if the folder has no lists at all."""
    splits = list_splits(root)
    return next((name for name in ("train", "trainval") if name in splits), "train" if splits else ALL)


def _has_validation(root: Path) -> bool:
    return "val" in list_splits(root) and bool(read_list(root, "val"))


def _read(root: Path, split: str) -> Dataset:
    dataset = read_voc(root, split)
    for note in dataset.notes:
        _say(note)
    return dataset


def _say(text: str) -> None:
    print(text, file=sys.stderr)
