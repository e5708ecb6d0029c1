"""The arguments of `rcnn detect`."""

from argparse import ArgumentParser
from pathlib import Path

from detector.cli.arguments import add_encoding, number


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", type=Path, help="a model file, or its run folder")
    add("images", metavar="IMAGE", type=Path, nargs="+", help="image files, or folders of them")
    add("--out", metavar="DIR", type=Path, required=True, help="the folder to add the results to")
    text = "leave out detections that score less (default: the model's threshold for each class)"
    add("--min-score", metavar="S", type=number(float, 0, 1), help=text)
    add("--coco", metavar="FILE", type=Path, help="a COCO JSON file to take image and category ids from")
    add_encoding(parser)
    text = (
        "the factor that brings objects to their size in the training images: 1 for a wider field, 0.5 for a "
        "picture twice as sharp, or 'fit' to bring each image to their size (default: found for each image)"
    )
    add("--scale", metavar="S", type=scale, help=text)


def scale(text: str) -> float | str:
    """An argparse type for `--scale`."""
    return text if text == "fit" else number(float, 0.001, 32)(text)
