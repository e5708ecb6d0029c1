"""The arguments of `rcnn train`. Nothing heavy is imported here."""

from argparse import ArgumentParser
from pathlib import Path

from detector.arguments import DATA_HELP, number
from detector.config import ModelConfig, TrainConfig


def train_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `rcnn train`, except `--device`."""
    add = parser.add_argument
    add("data", metavar="DATA", type=Path, help=DATA_HELP)
    add("--out", metavar="RUN", type=Path, required=True, help="the folder for model.safetensors")
    add("--overwrite", action="store_true", help="replace a model that is already in RUN")
    add("--split", help="a list in ImageSets/Main, or 'all' (default: train, else trainval)")
    for flag, kind, default, text in (
        ("--steps", number(int, 1, 10**9), TrainConfig.steps, "the length of the whole schedule"),
        ("--batch-size", number(int, 1, 4096), TrainConfig.batch_size, "crops per step"),
        ("--learning-rate", number(float, 1e-9, 1e9), TrainConfig.learning_rate, "AdamW's peak rate"),
        ("--seed", number(int, 0, 2**32 - 1), TrainConfig.seed, "the source of all randomness"),
    ):
        add(flag, metavar="N", type=kind, default=default, help=f"{text} (default: {default})")
    add("--min-size", metavar="N", type=number(int, 32, 4096), help="an image's short side (default: fitted)")
    add("--trunk", metavar="NAME", default=ModelConfig.trunk, help="a timm model (default: %(default)s)")
    add("--from-scratch", action="store_true", help="start from random weights, and download none")
