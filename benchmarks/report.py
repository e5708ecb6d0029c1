"""A run's JSON as Markdown tables. The JSON holds measurements; ratios are worked out here.

"Faster" is a peer's time over ours within one round: the median over rounds, then the lowest and highest.
"Over floor" is our time over the time to move the case's compulsory bytes at the measured bandwidth.
"""

from collections.abc import Callable, Sequence
from operator import sub
from statistics import median
from typing import Any

from benchmarks.work import FEWER_BOXES, FILL, FLOOR, OURS, PLAIN, TORCHVISION, UPRIGHT, WITHOUT

Record = dict[str, Any]
_YARDSTICKS = (FILL, FEWER_BOXES, WITHOUT, UPRIGHT, PLAIN)


def seconds(case: Record, side: str) -> float:
    return median(case["sides"][side]["round_seconds"])


def speedup(case: Record, peer: str) -> float:
    """Sides are compared within a round, because the machine's speed drifts from one to the next."""
    return median(ratios(case, peer))


def over_floor(case: Record, bandwidth: float) -> float:
    return seconds(case, OURS) / (case["compulsory_bytes"] / bandwidth)


def _peers(case: Record) -> list[str]:
    return [name for name in case["sides"] if name not in (OURS, *_YARDSTICKS)]


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def duration(value: float) -> str:
    return f"{_figure(value * 1e3)} ms" if value >= 1e-3 else f"{_figure(value * 1e6)} µs"


def _megabytes(count: int | None) -> str:
    return "not measured" if count is None else f"{count / 1e6:,.1f}"


def one_line(case: Record) -> str:
    """Each side's time."""
    return ", ".join(
        f"{name} {duration(seconds(case, name))}{' (differs)' * bool(side['disagreement'])}"
        for name, side in case["sides"].items()
    )


def title(device: Record) -> str:
    if device["device"] != "cpu":
        return device["hardware"]
    threads = f"{device['threads']} thread{'s' * (device['threads'] > 1)}"
    return f"{device['hardware']}, {device['instruction_set']}, {threads}"


def caption(run: Record) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items() if version)
    if "model" in run:
        sizes = " and ".join(f"{height}×{width}" for height, width in run["images"])
        return f"Random weights, a batch of images of {sizes}, float32. {versions}."
    if "sweep" in run:
        return f"Generated input. {versions}."
    return f"{run['input']}, float32. {versions}."


def ratios(case: Record, peer: str) -> list[float]:
    """The speedup within each round."""
    ours, theirs = (case["sides"][side]["round_seconds"] for side in (OURS, peer))
    return [slow / fast for slow, fast in zip(theirs, ours, strict=True)]


def _with_range(value: float, values: Sequence[float]) -> str:
    return f"{_figure(value)}× ({_figure(min(values))}–{_figure(max(values))})"


def faster(case: Record, peer: str) -> str:
    if case["sides"][peer]["disagreement"]:
        return "RESULTS DIFFER"
    return _with_range(speedup(case, peer), ratios(case, peer))


def counted(case: Record, key: str) -> str:
    """A model's "ops" or "syncs" outside its network, without the patch and with it."""
    return " → ".join(f"{case['sides'][side][key]:,}" for side in (TORCHVISION, OURS))


def _comparison(case: Record, peer: str) -> list[str]:
    """Both times, their ratio and its target."""
    target = None if case["sides"][peer]["disagreement"] else case["targets"].get(peer)
    goal = f"{target:g}×{' (missed)' * (speedup(case, peer) < target)}" if target else ""
    return [duration(seconds(case, OURS)), duration(seconds(case, peer)), faster(case, peer), goal]


def _verdict(ratio: float, limit: float | None) -> list[str]:
    return [f"{_figure(ratio)}×", f"{limit:g}×{' (missed)' * (ratio > limit)}" if limit else ""]


def _row(case: Record, peer: str, bandwidth: float) -> list[str]:
    ours, theirs = case["sides"][OURS], case["sides"][peer]
    return [
        case["name"],
        case["size"],
        *_comparison(case, peer),
        f"{_megabytes(ours['peak_bytes'])} / {_megabytes(theirs['peak_bytes'])}",
        f"{_figure(over_floor(case, bandwidth))}×",
    ]


def _limit_rows(case: Record, bandwidth: float) -> list[list[str]]:
    """How many times the time of each yardstick ours takes. More boxes answer for their memory as well."""

    def row(yardstick: str, ours: float, theirs: float, show: Callable[[Any], str]) -> list[str]:
        verdict = _verdict(ours / theirs, case["limits"].get(yardstick))
        if case["sides"].get(yardstick, {}).get("disagreement"):
            verdict = ["RESULTS DIFFER", ""]
        return [case["name"], case["size"], yardstick, show(ours), show(theirs), *verdict]

    sides, ours = case["sides"], seconds(case, OURS)
    rows = [row(name, ours, seconds(case, name), duration) for name in _YARDSTICKS if name in sides]
    if FLOOR in case["limits"]:
        rows.append(row(FLOOR, ours, case["compulsory_bytes"] / bandwidth, duration))
    if FEWER_BOXES in sides and sides[FEWER_BOXES]["peak_bytes"]:
        many, few = (sides[name]["peak_bytes"] for name in (OURS, FEWER_BOXES))
        rows.append(row(FEWER_BOXES, many, few, lambda count: f"{_megabytes(count)} MB"))
    return rows


def markdown_table(rows: Sequence[Sequence[str]], texts: int = 2) -> str:
    """A header and its rows. The first `texts` columns are text, and the rest are figures."""
    from tabulate import tabulate  # not at the top: measuring does without it

    return tabulate(
        rows, "firstrow", "pipe", disable_numparse=True, stralign="right", colalign=["left"] * texts
    )


def _all_peers(device: Record) -> list[str]:
    return list(dict.fromkeys(peer for case in device["cases"] for peer in _peers(case)))


def _outside(case: Record) -> str:
    sides = (case["sides"][side] for side in (TORCHVISION, OURS))
    return " → ".join(
        duration(median(map(sub, side["round_seconds"], side["network_seconds"]))) for side in sides
    )


def _model_tables(cases: Sequence[Record]) -> list[str]:
    """One for inference and one for training, without the columns that would be empty."""
    tables = []
    for step in dict.fromkeys(case["size"] for case in cases):
        rows = [
            [
                step.capitalize(),
                "Ops",
                "Syncs",
                "Outside the network",
                "Patched",
                "Unpatched",
                "Faster",
                "Target",
            ]
        ]
        for case in (case for case in cases if case["size"] == step):
            counts = [counted(case, key) for key in ("ops", "syncs")]
            outside = _outside(case) if case["sides"][OURS]["network_seconds"] else ""
            rows.append([f"`{case['name']}`", *counts, outside, *_comparison(case, TORCHVISION)])
        columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
        tables.append(markdown_table(list(zip(*columns, strict=True)), 1))
    return tables


def _sweep_list(cases: Sequence[Record], peer: str) -> str:
    rows = [[case["name"], f"{case['axis']}: {case['size']}", *_comparison(case, peer)] for case in cases]
    return markdown_table([["Case", "Where", OURS, peer, "Faster", "Target"], *rows])


def _memory_row(case: Record, peer: str) -> list[str] | None:
    ours, theirs = (case["sides"][side].get("peak_bytes") for side in (OURS, peer))
    if not (ours and theirs):
        return None
    sizes = [f"{_megabytes(count)} MB" for count in (ours, theirs)]
    return [case["name"], case["size"], *sizes, *_verdict(ours / theirs, case["memory_limit"])]


def _sweep_tables(cases: Sequence[Record], peer: str) -> list[str]:
    """The range of the ratios along each axis, the hard inputs, and each case that is slower or wrong."""

    def span(name: str, axis: str) -> str:
        ratios = [speedup(case, peer) for case in cases if (case["name"], case["axis"]) == (name, axis)]
        return "–".join(dict.fromkeys(_figure(end(ratios)) for end in (min, max))) + "×" if ratios else ""

    names, axes = (list(dict.fromkeys(case[key] for case in cases)) for key in ("name", "axis"))
    summary = [["Axis", *names], *([axis, *(span(name, axis) for name in names)] for axis in axes)]
    behind = [case for case in cases if speedup(case, peer) < 1 or case["sides"][peer]["disagreement"]]
    parts = [
        f"Times faster than {peer}, lowest to highest, in {len(cases)} cases:",
        markdown_table(summary, 1),
    ]
    if hard := [case for case in cases if case["headline"]]:
        parts += ["Hard inputs:", _sweep_list(hard, peer)]
    if rows := [row for case in cases if (row := _memory_row(case, peer))]:
        parts.append(markdown_table([["Peak memory", "Where", OURS, peer, "Ratio", "At most"], *rows]))
    if not behind:
        return [*parts, f"No case is slower than {peer}."]
    return [*parts, f"Slower than {peer}, or different:", _sweep_list(behind, peer)]


def markdown(run: Record) -> str:
    """A table for each device and peer, and one for the limits."""
    parts = [caption(run)]
    for device in run["devices"]:
        if "model" in run:
            heading = f"**{title(device)}.** `min_size={device['min_size']}`, except in SSD."
            parts += [heading, *_model_tables(device["cases"])]
            continue
        if "sweep" in run:
            parts.append(f"**{title(device)}.**")
            for peer in _all_peers(device):
                parts += _sweep_tables([case for case in device["cases"] if peer in case["sides"]], peer)
            continue
        bandwidth = device["bytes_per_second"]
        parts.append(f"**{title(device)}.** Measured memory bandwidth: {_figure(bandwidth / 1e9)} GB/s.")
        for peer in _all_peers(device):
            header = ["Case", "Size", OURS, peer, "Faster", "Target", "Peak MB, ours / theirs", "Over floor"]
            rows = [_row(case, peer, bandwidth) for case in device["cases"] if peer in case["sides"]]
            parts.append(markdown_table([header, *rows]))
        if alone := [case for case in device["cases"] if len(case["sides"]) == 1]:
            rows = [[case["name"], case["size"], duration(seconds(case, OURS))] for case in alone]
            parts.append(markdown_table([["Case with no peer installed", "Size", OURS], *rows]))
        if rows := [row for case in device["cases"] for row in _limit_rows(case, bandwidth)]:
            parts.append(
                markdown_table([["Case", "Size", "Against", OURS, "That", "Ratio", "At most"], *rows], 3)
            )
    return "\n\n".join([*parts, *run.get("notes", [])])


def fill_in(page: str, name: str, run: Record) -> str:
    """`page` with the run's tables between `<!-- name -->` and the next `<!-- end -->`."""
    before, opening, rest = page.partition(f"<!-- {name} -->")
    _, closing, after = rest.partition("<!-- end -->")
    if not closing:
        raise ValueError(f"the page needs <!-- {name} --> and then <!-- end -->")
    return f"{before}{opening}\n\n{markdown(run)}\n\n{closing}{after}"
