"""Each command's arguments, apart from its work, so that `--help` imports nothing heavy."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable

DATA_HELP = "a folder with VOC, COCO, YOLO, LabelMe, CVAT, Label Studio or CSV labels, or the file of them"


def add_encoding(parser: ArgumentParser, default: str | None = "utf-8") -> None:
    """Add `--encoding`, which every command that reads labels takes."""
    text = "the encoding of label files that declare none, such as cp1252 or gbk (default: utf-8)"
    parser.add_argument("--encoding", metavar="NAME", type=_encoding, default=default, help=text)


def _encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, ValueError) as error:
        raise ArgumentTypeError(f"must be such as cp1252, cp1251, gbk or shift_jis, got {name!r}") from error
    return name


def number(kind: type[int] | type[float], low: float, high: float) -> Callable[[str], float]:
    """An argparse type for a number from `low` to `high`."""

    def parse(text: str) -> float:
        if not low <= (value := kind(text)) <= high:
            raise ArgumentTypeError(f"must be from {low} to {high}, got {text}")
        return value

    parse.__name__ = kind.__name__  # argparse says "invalid int value"
    return parse
