"""Each command's arguments, apart from its work, so that `--help` imports nothing heavy."""

from argparse import Action, ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from pathlib import Path
from typing import Any

from detector.model.config import DEFAULT_PROBE, POOLERS, ModelConfig
from detector.training.config import DEFAULT_TRAINING, METHODS, TrainConfig

MODEL_HELP = "a model file, or its run folder"
DATA_HELP = "a folder with VOC, COCO, YOLO, LabelMe, CVAT, Label Studio or CSV labels, or the file of them"
PLOT_SUFFIXES = (".png", ".svg", ".pdf")

Add = Callable[..., object]  # a parser's `add_argument`


class _Version(Action):
    def __call__(self, parser: ArgumentParser, *_: Any, **__: Any) -> None:
        from roiops import __version__  # here, because it imports torch

        print(f"rcnn, of roiops {__version__}")
        parser.exit()


def build_parser() -> ArgumentParser:
    """The parser of all commands. It sets `module` to the name of the one that does the work."""
    parser = ArgumentParser(prog="rcnn", description="Train, score and run a Fast or Faster R-CNN.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True)
    for module, (arguments, summary) in COMMANDS.items():
        name = "eval" if module == "evaluate" else module
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        command.set_defaults(module=module)
        arguments(command.add_argument)
        if name == "train":
            either = command.add_mutually_exclusive_group().add_argument
            either("--overwrite", action="store_true", help="replace a run that is already in RUN")
            either(
                "--resume", action="store_true", help="go on with the run in RUN, with its DATA and options"
            )
        if name != "export":
            # `train` leaves it to a checkpoint, if there is one.
            default = None if name == "train" else "utf-8"
            text = "the encoding of label files that declare none, such as cp1252 or gbk (default: utf-8)"
            command.add_argument("--encoding", metavar="NAME", type=_encoding, default=default, help=text)
        if name not in ("inspect", "export"):
            command.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    return parser


def _inspect(add: Add) -> None:
    add("data", metavar="DATA", type=Path, help=DATA_HELP)
    add("--json", action="store_true", help="print JSON")
    text = "draw some images with their boxes, as the model will see them"
    add("--preview", metavar="DIR", type=Path, help=text)


def _train(add: Add) -> None:
    """An option that is left out is None, for a preset or a checkpoint to set."""
    add("data", metavar="DATA", type=Path, nargs="?", help=DATA_HELP)
    add("--out", metavar="RUN", type=Path, required=True, help="the folder for the model, checkpoint and log")
    add("--init", metavar="MODEL", type=Path, help="continue from a trained model, with DATA's classes")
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
        name = flag[2:].replace("-", "_")
        default = DEFAULT_TRAINING.get(name, getattr(TrainConfig, name))
        add(flag, metavar="N", type=kind, help=f"{text} (usually {default})")
    add("--min-size", metavar="N", type=number(int, 32, 4096), help="the short side (default: fitted)")
    add("--trunk", metavar="NAME", help=f"a timm model with a stride-16 stage (default: {ModelConfig.trunk})")
    text = f"the frozen timm model that helps to tell classes apart, or 'none' (default: {DEFAULT_PROBE})"
    add("--probe", metavar="NAME", type=lambda name: "" if name == "none" else name, help=text)
    add("--no-flips", dest="flips", action="store_false", default=None, help="never mirror a training image")
    add("--pooler", choices=POOLERS, help="RoI max pooling or RoIAlign (default: align; max in paper)")
    for flag, text in (
        ("--from-scratch", "start from random weights, and download none"),
        ("--amp", "mixed precision, with boxes and losses in float32"),
        ("--no-hold-out", "with no val split, train on every image, and fit less exact thresholds on those"),
    ):
        add(flag, action="store_true", default=None, help=text)


def _evaluate(add: Add) -> None:
    add("model", metavar="MODEL", type=Path, help=f"{MODEL_HELP}, or a COCO results file (.json)")
    add("data", metavar="DATA", type=Path, help=DATA_HELP)
    add("--split", help="such as test, val or all (default: the best one that is held out from training)")
    add("--min-score", metavar="S", type=number(float, 0, 1), help="for the counts, as in `rcnn detect`")
    add("--json", action="store_true", help="print JSON, with the mean VOC AP as map50")
    add("--plot", metavar="FILE", type=_plot_file, help="draw precision against recall, as PNG, SVG or PDF")
    add("--f1-plot", metavar="FILE", type=_plot_file, help="draw precision, recall and F1 against the score")
    text = "draw which classes are taken for which, at the best threshold"
    add("--confusion-matrix", "--confusion", metavar="FILE", type=_plot_file, help=text)
    add("--scale", metavar="S", type=scale, help="as in `rcnn detect`")


def _calibrate(add: Add) -> None:
    add("model", metavar="MODEL", type=Path, help=MODEL_HELP)
    add("data", metavar="DATA", type=Path, help=DATA_HELP)
    add("--split", help="the split to fit on (default: the images outside test that are new to the model)")
    add("--out", metavar="FILE", type=Path, help="the model file to write (default: MODEL, with --overwrite)")
    add("--overwrite", action="store_true", help="replace FILE if it exists")


def _detect(add: Add) -> None:
    add("model", metavar="MODEL", type=Path, help=MODEL_HELP)
    add("images", metavar="IMAGE", type=Path, nargs="+", help="image files, or folders of them")
    add("--out", metavar="DIR", type=Path, required=True, help="the folder to add the results to")
    text = (
        "leave out detections that score less (default: the model's threshold for each class); "
        "0.01 or less is for AP, and also keeps every class that claims a box"
    )
    add("--min-score", metavar="S", type=number(float, 0, 1), help=text)
    add("--coco", metavar="FILE", type=Path, help="a COCO JSON file to take image and category ids from")
    text = (
        "the factor that brings objects to their size in the training images: 1 for a wider field, 0.5 for a "
        "picture twice as sharp, or 'fit' to bring each image to their size (default: found for each image)"
    )
    add("--scale", metavar="S", type=scale, help=text)


def _compress(add: Add) -> None:
    add("model", metavar="MODEL", type=Path, help=MODEL_HELP)
    add("--out", metavar="SMALLER", type=Path, required=True, help="the model file to write, or its folder")
    text = "the ranks to keep (default: those that halve each layer, and at most the paper's 1024 and 256)"
    add("--ranks", metavar=("FC6", "FC7"), nargs=2, type=number(int, 1, 10**6), help=text)
    add("--data", type=Path, help="labelled images to fit the thresholds on anew (default: the run's)")
    add("--overwrite", action="store_true", help="replace SMALLER if it exists")


def _export(add: Add) -> None:
    add("model", metavar="MODEL", type=Path, help=MODEL_HELP)
    add("--out", metavar="FILE.onnx", type=Path, required=True, help="the file to write")
    text = "as in `rcnn detect`, for every image (default: resize as in training)"
    add("--scale", metavar="S", type=scale, help=text)
    text = "the most regions of a crowded image to look at; an object takes several (default: %(default)s)"
    add("--max-proposals", metavar="N", type=number(int, 1, 10**6), default=10_000, help=text)


# Each command's module, its arguments, and what it does.
COMMANDS = {
    "inspect": (_inspect, "show what a data set holds, and each problem in it"),
    "train": (_train, "train a model on labelled images"),
    "evaluate": (_evaluate, "print the AP, F1 and count error of a model or a COCO results file"),
    "calibrate": (_calibrate, "fit a model's score thresholds to labelled images, without training it"),
    "detect": (_detect, "draw the objects found in images, and list them as COCO results"),
    "compress": (_compress, "shrink a model's fully connected layers by truncated SVD"),
    "export": (_export, "write a model as one ONNX file, from the image to its boxes"),
}


def number(kind: type[int] | type[float], low: float, high: float) -> Callable[[str], float]:
    """An argparse type for a number from `low` to `high`."""

    def parse(text: str) -> float:
        if not low <= (value := kind(text)) <= high:
            raise ArgumentTypeError(f"must be from {low} to {high}, got {text}")
        return value

    parse.__name__ = kind.__name__  # argparse says "invalid int value"
    return parse


def scale(text: str) -> float | str:
    return text if text == "fit" else number(float, 0.001, 32)(text)


def _plot_file(text: str) -> Path:
    if Path(text).suffix.lower() not in PLOT_SUFFIXES:
        raise ArgumentTypeError(f"must end in {', '.join(PLOT_SUFFIXES)}, got {text!r}")
    return Path(text)


def _encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, ValueError) as error:
        raise ArgumentTypeError(f"must be such as cp1252, cp1251, gbk or shift_jis, got {name!r}") from error
    return name
