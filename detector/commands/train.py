"""`rcnn train`."""

import tempfile
from argparse import Namespace
from collections import Counter
from dataclasses import replace

import torch

from detector.commands import say, say_notes
from detector.config import ModelConfig, TrainConfig
from detector.data import read_training_data
from detector.devices import pick_device
from detector.errors import DetectorError
from detector.evaluate import evaluate
from detector.model import FasterRCNN
from detector.model_file import MODEL_NAME, save_model
from detector.sizing import fit_sizes
from detector.train import train


def run(args: Namespace) -> None:
    """Train on a VOC folder, write the model file, and score it on the `val` list if that was held out."""
    path = args.out / MODEL_NAME
    if path.exists() and not args.overwrite:
        raise DetectorError(f"{path}: already exists; choose another --out folder, or pass --overwrite")
    device = pick_device(args.device)
    dataset, validation = read_training_data(args.data, args.split)
    say_notes(dataset)
    if validation:
        say_notes(validation)
    split = dataset.split
    sizes = fit_sizes(dataset, args.min_size)
    try:
        config = ModelConfig(dataset.classes, trunk=args.trunk, **sizes)
    except ValueError as error:
        raise DetectorError(str(error)) from error
    counts = Counter(name for sample in dataset.samples for name in sample.names)
    say(
        f"{len(dataset.samples)} images in '{split}': {', '.join(f'{counts[c]} {c}' for c in config.classes)}"
    )
    anchors = ", ".join(f"{size:g}" for size in config.anchor_sizes)
    say(f"{config.trunk} on {device}, short side {config.min_size}, anchors {anchors}")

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
