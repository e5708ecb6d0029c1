"""A run's headline cases as bars, each with a whisker from its lowest ratio within a round to its highest."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import report
from benchmarks.report import Record
from benchmarks.work import ONNXRUNTIME, OPENVINO, OURS, TORCHVISION, TRANSFORMERS

_COLOURS = {TORCHVISION: "#6ba3d6", OPENVINO: "#eda55d", ONNXRUNTIME: "#6fbf96", TRANSFORMERS: "#c9a0dc"}


class _Bar(NamedTuple):
    label: str
    case: Record
    peer: str
    note: str


def _op_bars(device: Record) -> list[_Bar]:
    """The headline cases, or all if the run has none: each against its library and the faster engine."""
    bars = []
    for case in [case for case in device["cases"] if case["headline"]] or device["cases"]:
        seconds = partial(report.seconds, case)
        engines = sorted((name for name in (OPENVINO, ONNXRUNTIME) if name in case["sides"]), key=seconds)
        for peer in [name for name in (TORCHVISION, TRANSFORMERS) if name in case["sides"]] + engines[:1]:
            times = " vs ".join(report.duration(seconds(side)) for side in (OURS, peer))
            bars.append(_Bar(f"{case['name']}  ·  {case['size']}", case, peer, times))
    return bars


def _model_bars(model: Record, device: Record) -> list[_Bar]:
    return [
        _Bar(f"whole {case['name']}  ·  inference", case, TORCHVISION, f"ops {report.counted(case, 'ops')}")
        for other in model["devices"]
        if report.title(other) == report.title(device)
        for case in other["cases"]
        if case["size"] == "inference"
    ]


def _panel(axes: Axes, title: str, bars: Sequence[_Bar]) -> None:
    ends = [1.0]
    for row, (_, case, peer, note) in enumerate(bars):
        end = 1.0
        if not case["sides"][peer]["disagreement"]:
            ratios = report.ratios(case, peer)
            span = [min(ratios), max(ratios)]
            axes.barh(row, report.speedup(case, peer) - 1, 0.68, left=1, color=_COLOURS[peer])
            axes.plot(span, [row, row], "|-", color="black", linewidth=1, markersize=6)
            ends, end = ends + span, max(span[1], 1)
        text = f"{report.faster(case, peer)} {peer}; {note}"
        axes.annotate(text, (end, row), (6, 0), textcoords="offset points", va="center", fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(bars)), [bar.label for bar in bars])
    low, high = 0.95 * min(ends), max(2, *ends)
    axes.set(
        xscale="log", xlim=(low, low * (high / low) ** 2), ylim=(max(len(bars), 1) - 0.4, -0.6), xticks=[]
    )
    axes.minorticks_off()
    axes.tick_params(length=0, pad=6, labelsize=9)
    axes.spines[:].set_visible(False)
    heading = "Times faster than each peer, with the range over rounds (log scale)"
    axes.set_title(f"{heading}\n{title}", loc="left", fontsize=11)


def draw(run: Record, path: Path, model: Record | None = None) -> None:
    """A panel for each device, in the format that `path` ends in. `model` is a run of `--model`."""
    bars = {
        report.title(device): _op_bars(device) + (_model_bars(model, device) if model else [])
        for device in run["devices"]
    }
    heights = [2.5 + len(each) for each in bars.values()]
    figure = Figure(figsize=(10.5, 0.32 * sum(heights) + 0.6), layout="constrained")
    panels = figure.subplots(len(heights), squeeze=False, height_ratios=heights)
    for axes, title in zip(panels.flat, bars, strict=True):
        _panel(axes, title, bars[title])
    caption = report.caption(run).replace("`", "").replace("float32. ", "float32.\n")
    figure.supxlabel(caption, fontsize=8, color="#555555", parse_math=False)
    with matplotlib.rc_context({"svg.hashsalt": OURS}):  # the same run gives the same file
        figure.savefig(path, metadata={"Date": None})
