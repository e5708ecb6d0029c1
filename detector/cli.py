"""The `rcnn` command's arguments. Nothing heavy is imported until they are parsed."""

import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from detector.arguments import number
from detector.config import MIN_SHOWN_SCORE
from detector.errors import DetectorError
from detector.train_arguments import train_arguments


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    args = build_parser().parse_args(argv)
    try:
        module = "evaluate" if args.command == "eval" else args.command
        import_module(f"detector.commands.{module}").run(args)
    except ModuleNotFoundError as error:
        return _fail(f"{error}; install the detector's libraries with: pip install 'roiops[detector]'")
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except DetectorError as error:
        return _fail(str(error))
    except KeyboardInterrupt:
        return _fail("interrupted", status=130)
    return 0


def build_parser() -> ArgumentParser:
    """The parser of all commands."""
    parser = ArgumentParser(prog="rcnn", description="Train, score and run a Faster R-CNN.")
    commands = parser.add_subparsers(dest="command", required=True)
    for add_arguments, name, summary in (
        (train_arguments, "train", "train a model on a PASCAL VOC folder"),
        (_eval_arguments, "eval", "print a model's AP per class and their mean, at IoU 0.5"),
        (_detect_arguments, "detect", "draw the objects found in images, and list them as JSON"),
    ):
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        add_arguments(command)
        command.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    return parser


def _eval_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", type=Path, help="a model file, or its run folder")
    add("data", metavar="DATA", type=Path, help="a folder with Annotations and JPEGImages")
    add("--split", default="test", help="a list in ImageSets/Main, or 'all' (default: %(default)s)")
    add("--json", action="store_true", help="print JSON, with the mean as map50")


def _detect_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", type=Path, help="a model file, or its run folder")
    add("images", metavar="IMAGE", type=Path, nargs="+", help="image files")
    add("--out", metavar="DIR", type=Path, required=True, help="the folder for drawings and detections.json")
    text = "leave out detections that score less (default: %(default)s)"
    add("--min-score", metavar="S", type=number(float, 0, 1), default=MIN_SHOWN_SCORE, help=text)


def _fail(message: str, status: int = 1) -> int:
    print(f"rcnn: {message}", file=sys.stderr)
    return status
