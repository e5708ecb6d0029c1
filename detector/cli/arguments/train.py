"""The arguments of `rcnn train`."""

from argparse import ArgumentParser
from pathlib import Path

from detector.cli.arguments import DATA_HELP, add_encoding, number
from detector.model.config import POOLERS, ModelConfig
from detector.training.config import DEFAULT_TRAINING, METHODS, TrainConfig


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `rcnn train`. One that is left out is None, for a preset or checkpoint to set."""
    add = parser.add_argument
    add("data", metavar="DATA", type=Path, nargs="?", help=DATA_HELP)
    add_encoding(parser, default=None)
    add("--out", metavar="RUN", type=Path, required=True, help="the folder for the model, checkpoint and log")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--overwrite", action="store_true", help="replace a run that is already in RUN")
    either(
        "--resume", action="store_true", help="go on with the run in RUN; DATA and options can be left out"
    )
    add("--init", metavar="MODEL", type=Path, help="continue from a trained model, with DATA's classes")
    add("--split", help="the split to train on, or 'all' (default: train, else trainval)")
    text = "with no val split, train on every image, and fit the thresholds on those, which is less exact"
    add("--no-hold-out", action="store_true", default=None, help=text)
    add("--method", choices=METHODS, help="Faster R-CNN in one stage or four, or Fast R-CNN (default: joint)")
    add("--preset", choices=("default", "paper"), help="paper: VGG16 with the published settings")
    for flag, kind, text in (
        ("--steps", number(int, 1, 10**9), "the length of the whole schedule"),
        ("--batch-size", number(int, 1, 4096), "images per step and process"),
        ("--learning-rate", number(float, 1e-9, 1e9), "the peak rate"),
        ("--seed", number(int, 0, 2**32 - 1), "the source of all randomness"),
        ("--checkpoint-every", number(int, 1, 10**9), "steps between checkpoints"),
    ):
        name = flag[2:].replace("-", "_")
        default = DEFAULT_TRAINING.get(name, getattr(TrainConfig, name))
        add(flag, metavar="N", type=kind, help=f"{text} (usually {default})")
    add("--min-size", metavar="N", type=number(int, 32, 4096), help="an image's short side (default: fitted)")
    add("--trunk", metavar="NAME", help=f"a timm model with a stride-16 stage (default: {ModelConfig.trunk})")
    add(
        "--pooler",
        choices=POOLERS,
        help="RoI max pooling or RoIAlign (default: align, or max in the paper preset)",
    )
    add(
        "--from-scratch",
        action="store_true",
        default=None,
        help="start from random weights, and download none",
    )
    add("--amp", action="store_true", default=None, help="mixed precision, with boxes and losses in float32")
