"""Train four small models and print the papers' tables for them, as Markdown.

Finished models in --out are reused and unfinished ones resumed, so use a new folder for other settings.
"""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

import torch

from benchmarks.papers.tables import Row, measure
from benchmarks.report import markdown_table
from detector import cli
from detector.data import read_split
from detector.errors import DetectorError
from detector.model.file import MODEL_NAME, load_model

WEAKER_TRUNK = "mobilenetv3_small_100.lamb_in1k"


def _runs(steps: int) -> dict[str, list[str]]:
    """Every head trains on as many crops: Fast R-CNN takes two a step, and half the stages are heads."""
    runs = {
        "joint": ["--steps", str(steps)],
        "weaker": ["--steps", str(steps), "--trunk", WEAKER_TRUNK],
        "alternating": ["--steps", str(2 * steps), "--method", "alternating"],
        "fast": ["--steps", str(steps // 2), "--method", "fast"],
    }
    return {name: [*words, "--probe", "none"] for name, words in runs.items()}  # the papers have none


def _cell(column: str, value: str | float) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if column.endswith(" ms") else f"{value:.3f}"
    return value if isinstance(value, str) else f"{value:,}"


def markdown(title: str, rows: Sequence[Row]) -> str:
    lines = [list(rows[0]), *([_cell(*item) for item in row.items()] for row in rows)]
    return f"### {title}\n\n{markdown_table(lines, 1)}\n"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.papers", description=__doc__)
    add = parser.add_argument
    add("data", type=Path, nargs="?", help="a data set with a test split (default: $ROIOPS_DATA/bccd)")
    add("--out", type=Path, default=Path("results/papers"), help="for the models and tables.json")
    add("--steps", type=int, default=500, help="of the joint model (default: %(default)s)")
    options = parser.parse_args(argv)
    if options.data is None and "ROIOPS_DATA" not in os.environ:
        parser.error("name a data set, or set ROIOPS_DATA to a folder that holds bccd")
    data = options.data or Path(os.environ["ROIOPS_DATA"]) / "bccd"
    try:
        dataset = read_split(data, "test")
        models = {}
        for name, arguments in _runs(options.steps).items():
            run = options.out / name
            if not (run / MODEL_NAME).exists():
                resume = ["--resume"] if run.exists() else []
                with redirect_stdout(sys.stderr):
                    if status := cli.main(["train", str(data), "--out", str(run), *arguments, *resume]):
                        return status
            models[name] = load_model(run)
        tables = measure(models, dataset)
    except DetectorError as error:
        parser.exit(1, f"{error}\n")
    (options.out / "tables.json").write_text(json.dumps(tables, indent=1) + "\n")
    images, threads = len(dataset.samples), torch.get_num_threads()
    print(f"{images} test images. Times are medians for one image, on {threads} threads.\n")
    print("\n".join(markdown(*table) for table in tables.items()))
    return 0


if __name__ == "__main__":
    sys.exit(main())
