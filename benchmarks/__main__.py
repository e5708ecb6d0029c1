"""Time each op beside its peers, and exit with 1 if any results differ.

`python -m benchmarks.proposals` makes real proposals, which replace the generated ones.
The targets are for real proposals, on one CPU thread or an H100. Missing one does not fail the run.
"""

import argparse
import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from zipfile import BadZipFile

import torch

from benchmarks import cases, chart, inputs, report, run, sweep
from roiops._runtime import native


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], help="default: the CPU, and CUDA where present")
    add("--threads", type=int, default=1, help="CPU threads for every side (default: 1)")
    what = parser.add_mutually_exclusive_group().add_argument
    what("--sweep", action="store_true", help="vary sizes, dtypes and layouts, beside torchvision")
    what("--model", action="store_true", help="time whole torchvision detectors, patched and unpatched")
    what("--table", type=Path, metavar="JSON", help="print an earlier run as Markdown, and time nothing")
    what("--publish", type=Path, metavar="PAGE", help="put the runs in --out into PAGE and a chart beside it")
    add("--proposals", type=Path, metavar="NPZ", help="default: those in --out, or else in $ROIOPS_DATA")
    add("--only", nargs="+", default=[""], metavar="TEXT", help="run the cases whose names hold any TEXT")
    add("--seconds", type=float, help="time for each side of a case (default: 0.4, sweep 0.09)")
    add("--out", type=Path, default=Path("results"), help="where the JSON and chart go (default: results)")
    return parser


def _devices(parser: argparse.ArgumentParser, asked: str | None) -> list[str]:
    if asked == "cpu" or (asked is None and not torch.cuda.is_available()):
        return ["cpu"]
    if not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch sees none")
    if native.core.cuda is None:
        parser.error("roiops was built without CUDA: reinstall it with ROIOPS_CUDA=1, or pass --device cpu")
    return [asked] if asked else ["cpu", "cuda"]


def _publish(folder: Path, page: Path) -> None:
    runs = {
        name: json.loads((folder / f"{name}.json").read_bytes()) for name in ("benchmarks", "sweep", "model")
    }
    text = page.read_text("utf-8")
    for name, results in runs.items():
        text = report.fill_in(text, f"{name}.json", results)
    chart.draw(runs["benchmarks"], picture := page.with_suffix(".svg"), runs["model"])
    page.write_text(text, "utf-8")
    print(f"Wrote {page} and {picture}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    if options.table or options.publish:
        try:
            if options.table:
                print(report.markdown(json.loads(options.table.read_bytes())))
            else:
                _publish(options.out, options.publish)
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(f"cannot report the runs in {options.table or options.out}: {error}")
        return 0
    if options.threads < 1:
        parser.error(f"--threads must be 1 or more, got {options.threads}")
    if options.seconds is not None and not 0 <= options.seconds < math.inf:
        parser.error(f"--seconds must be finite and not negative, got {options.seconds}")
    if options.model and options.only != [""]:
        parser.error("--only cannot narrow --model")
    devices = _devices(parser, options.device)
    table = sweep.cases if options.sweep else cases.cases
    chosen = {
        device: matches
        for device in devices
        if (matches := [case for case in table(device) if any(text in case.label for text in options.only)])
    }
    if not chosen:
        parser.error(f"--only matches none of: {'; '.join(case.label for case in table(devices[-1]))}")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out must be a folder: {error}")

    torch.set_num_threads(options.threads)
    if options.model:
        name, results = "model", run.measure_model(devices, options.seconds)
    elif options.sweep:
        name, results = "sweep", run.measure_sweep(chosen, options.seconds)
    else:
        path = options.proposals or inputs.find(options.out)
        try:
            print(inputs.load(path).source, file=sys.stderr)
        except (OSError, ValueError, KeyError, TypeError, EOFError, BadZipFile) as error:
            parser.error(f"cannot read {path} as a file of proposals: {error}")
        name, results = "benchmarks", run.measure(chosen, options.seconds, path)
    print(report.markdown(results))
    data = options.out / f"{name}.json"
    data.write_text(json.dumps(results, indent=1) + "\n")
    print(f"Wrote {data}", file=sys.stderr)
    if name == "benchmarks":
        chart.draw(results, picture := data.with_suffix(".svg"))
        print(f"Wrote {picture}", file=sys.stderr)
    failures = [
        f"{device['device']} {case['name']}, {case['size']}: {name} disagrees. {side['disagreement']}"
        for device in results["devices"]
        for case in device["cases"]
        for name, side in case["sides"].items()
        if side["disagreement"]
    ]
    for failure in failures:
        print(failure, file=sys.stderr)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
