"""The `rcnn` command's arguments. Nothing heavy is imported until they are parsed."""

import io
import os
import sys
import warnings
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from detector.arguments import DATA_HELP, number
from detector.config import MIN_SHOWN_SCORE
from detector.errors import DetectorError
from detector.text import printable_lines
from detector.train_arguments import compress_arguments, train_arguments

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    args = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a class name may not fit the output's encoding
    # Pillow warns of images well below the limit that `detector.images` enforces.
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")
    try:
        module = "evaluate" if args.command == "eval" else args.command
        import_module(f"detector.commands.{module}").run(args)
        sys.stdout.flush()
    except ModuleNotFoundError as error:
        return _fail(f"{error}; install the detector's libraries with: pip install 'roiops[detector]'")
    except BrokenPipeError:  # as in `rcnn inspect DATA | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except DetectorError as error:
        return _fail(str(error))
    except KeyboardInterrupt:
        return _fail("interrupted", status=130)
    return 0


def build_parser() -> ArgumentParser:
    """The parser of all commands."""
    parser = ArgumentParser(prog="rcnn", description="Train, score and run a Fast or Faster R-CNN.")
    commands = parser.add_subparsers(dest="command", required=True)
    for add_arguments, name, summary in (
        (_inspect_arguments, "inspect", "show what a data set holds, and each problem in it"),
        (train_arguments, "train", "train a model on PASCAL VOC, COCO or YOLO data"),
        (_eval_arguments, "eval", "print a model's VOC and COCO AP, per class and as means"),
        (_detect_arguments, "detect", "draw the objects found in images, and list them as COCO results"),
        (compress_arguments, "compress", "shrink a model's fully connected layers by truncated SVD"),
    ):
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        add_arguments(command)
        if name != "inspect":
            command.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    return parser


def _inspect_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", type=Path, help=DATA_HELP)
    parser.add_argument("--json", action="store_true", help="print JSON")


def _eval_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", type=Path, help="a model file, or its run folder")
    add("data", metavar="DATA", type=Path, help=DATA_HELP)
    add("--split", help="such as test, val or all (default: the best one that is held out from training)")
    add("--json", action="store_true", help="print JSON, with the mean VOC AP as map50")
    add("--plot", metavar="FILE", type=_plot_file, help="draw precision against recall, as PNG, SVG or PDF")


def _detect_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", type=Path, help="a model file, or its run folder")
    add("images", metavar="IMAGE", type=Path, nargs="+", help="image files, or folders of them")
    add("--out", metavar="DIR", type=Path, required=True, help="the folder for drawings and detections.json")
    text = "leave out detections that score less (default: %(default)s)"
    add("--min-score", metavar="S", type=number(float, 0, 1), default=MIN_SHOWN_SCORE, help=text)
    add("--coco", metavar="FILE", type=Path, help="a COCO JSON file to take image and category ids from")


def _plot_file(text: str) -> Path:
    if Path(text).suffix.lower() not in PLOT_SUFFIXES:
        raise ArgumentTypeError(f"must end in {', '.join(PLOT_SUFFIXES)}, got {text!r}")
    return Path(text)


def _fail(message: str, status: int = 1) -> int:
    print(f"rcnn: {printable_lines(message)}", file=sys.stderr)
    return status
