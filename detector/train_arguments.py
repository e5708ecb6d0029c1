"""The arguments of `rcnn train` and `rcnn compress`. Nothing heavy is imported here."""

from argparse import ArgumentParser
from pathlib import Path

from detector.arguments import DATA_HELP, number
from detector.config import METHODS, POOLERS, ModelConfig, TrainConfig


def train_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `rcnn train`. One that is left out is None, for a preset or checkpoint to set."""
    add = parser.add_argument
    add("data", metavar="DATA", type=Path, nargs="?", help=DATA_HELP)
    add("--out", metavar="RUN", type=Path, required=True, help="the folder for the model, checkpoint and log")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--overwrite", action="store_true", help="replace a run that is already in RUN")
    either(
        "--resume", action="store_true", help="go on with the run in RUN; DATA and options can be left out"
    )
    add("--split", help="the split to train on, or 'all' (default: train, else trainval)")
    add("--method", choices=METHODS, help="Faster R-CNN in one stage or four, or Fast R-CNN (default: joint)")
    add("--preset", choices=("default", "paper"), help="paper: VGG16 with the published settings")
    for flag, kind, text in (
        ("--steps", number(int, 1, 10**9), "the length of the whole schedule"),
        ("--batch-size", number(int, 1, 4096), "images per step and process"),
        ("--learning-rate", number(float, 1e-9, 1e9), "the peak rate"),
        ("--seed", number(int, 0, 2**32 - 1), "the source of all randomness"),
        ("--checkpoint-every", number(int, 1, 10**9), "steps between checkpoints"),
    ):
        default = getattr(TrainConfig, flag[2:].replace("-", "_"))
        add(flag, metavar="N", type=kind, help=f"{text} (usually {default})")
    add("--min-size", metavar="N", type=number(int, 32, 4096), help="an image's short side (default: fitted)")
    add("--trunk", metavar="NAME", help=f"a timm model with a stride-16 stage (default: {ModelConfig.trunk})")
    add("--pooler", choices=POOLERS, help="RoI max pooling or RoIAlign (default: max)")
    add(
        "--from-scratch",
        action="store_true",
        default=None,
        help="start from random weights, and download none",
    )
    add("--amp", action="store_true", default=None, help="mixed precision, with boxes and losses in float32")


def compress_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `rcnn compress`, except `--device`."""
    add = parser.add_argument
    add("model", metavar="MODEL", type=Path, help="a model file, or its run folder")
    add(
        "--out",
        metavar="SMALLER",
        type=Path,
        required=True,
        help="the model file to write, or a folder for it",
    )
    text = "the ranks to keep (default: those that halve each layer, and at most the paper's 1024 and 256)"
    add("--ranks", metavar=("FC6", "FC7"), nargs=2, type=number(int, 1, 10**6), help=text)
    add("--overwrite", action="store_true", help="replace SMALLER if it exists")
