"""A run's losses and scores, as CSV files and as a plot."""

import io
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np

from detector.atomic import write_atomically

LOG_NAME, SCORES_NAME, PLOT_NAME = "losses.csv", "scores.csv", "losses.png"
LOSSES = ("loss_objectness", "loss_rpn_box_reg", "loss_classifier", "loss_box_reg")
SCORES = {"map50": "mAP50", "coco_ap": "COCO AP", "score": "score"}
COLUMNS = {LOG_NAME: ("step", "stage", "learning_rate", *LOSSES), SCORES_NAME: ("step", *SCORES)}
ROW = re.compile(rb"(?m)^(\d+),.*\n")  # not the heading, nor a row that a crash cut short


def rewind_logs(folder: Path, step: int, has_scores: bool) -> None:
    """Start the logs, or drop the rows after `step`, which a resumed run will write again."""
    if not has_scores:
        (folder / SCORES_NAME).unlink(missing_ok=True)  # an overwritten run's
    for name in COLUMNS if has_scores else [LOG_NAME]:
        old = (folder / name).read_bytes() if step and (folder / name).exists() else b""
        rows = [row[0] for row in ROW.finditer(old) if int(row[1]) <= step]
        write_atomically(folder / name, b"".join([",".join(COLUMNS[name]).encode(), b"\n", *rows]))


def append_row(path: Path, row: Mapping[str, float]) -> None:
    """Add one step to a log. A figure that it does not have is left empty."""
    cells = (row.get(name, "") for name in COLUMNS[path.name])
    with path.open("a", newline="") as file:
        file.write(",".join(f"{cell:.6g}" if isinstance(cell, float) else str(cell) for cell in cells) + "\n")


def plot_logs(folder: Path) -> None:
    """Draw each loss of each stage, averaged over a fiftieth of the stage at a time, and any scores."""
    from matplotlib.figure import Figure

    read = partial(np.genfromtxt, delimiter=",", names=True, ndmin=1)
    log, panels = read(folder / LOG_NAME), 1 + (folder / SCORES_NAME).exists()
    figure = Figure(figsize=(8, 2 + 2.5 * panels), layout="constrained")
    axes, *below = figure.subplots(panels, sharex=True, squeeze=False)[:, 0]
    lines = {}
    for stage in np.unique(log["stage"]):
        rows = log[log["stage"] == stage]
        parts = np.array_split(rows, min(len(rows), 50))
        for colour, name in enumerate(LOSSES):
            if not np.isnan(rows[name]).all():
                steps, means = ([part[column].mean() for part in parts] for column in ("step", name))
                (lines[name],) = axes.plot(steps, means, ".-", color=f"C{colour}")
    axes.set(xlabel="step", ylabel="loss", ylim=(0, None))
    axes.legend(lines.values(), lines.keys())
    for axes in below:
        log = read(folder / SCORES_NAME)
        for name, label in SCORES.items():
            axes.plot(log["step"], log[name], "o-", label=label)
        axes.set(xlabel="step", ylabel="on held-out images", ylim=(0, 1.02))
        axes.legend()
    content = io.BytesIO()
    figure.savefig(content, format="png")
    write_atomically(folder / PLOT_NAME, content.getvalue())
