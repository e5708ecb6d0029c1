"""The arguments of `rcnn inspect`."""

from argparse import ArgumentParser
from pathlib import Path

from detector.cli.arguments import DATA_HELP, add_encoding


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", type=Path, help=DATA_HELP)
    add_encoding(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--preview",
        metavar="DIR",
        type=Path,
        help="draw some images with their boxes, as the model will see them",
    )
