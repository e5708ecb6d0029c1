"""The arguments of `rcnn eval`."""

from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path

from detector.cli.arguments import DATA_HELP, add_encoding
from detector.cli.arguments.detect import scale

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", type=Path, help="a model file, or its run folder")
    add("data", metavar="DATA", type=Path, help=DATA_HELP)
    add_encoding(parser)
    add("--split", help="such as test, val or all (default: the best one that is held out from training)")
    add("--json", action="store_true", help="print JSON, with the mean VOC AP as map50")
    add("--plot", metavar="FILE", type=_plot_file, help="draw precision against recall, as PNG, SVG or PDF")
    add("--f1-plot", metavar="FILE", type=_plot_file, help="draw precision, recall and F1 against the score")
    text = "draw which classes are taken for which, at the best threshold"
    add("--confusion-matrix", "--confusion", metavar="FILE", type=_plot_file, help=text)
    add("--scale", metavar="S", type=scale, help="as in `rcnn detect`")


def _plot_file(text: str) -> Path:
    if Path(text).suffix.lower() not in PLOT_SUFFIXES:
        raise ArgumentTypeError(f"must end in {', '.join(PLOT_SUFFIXES)}, got {text!r}")
    return Path(text)
