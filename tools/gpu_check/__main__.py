"""Build, test, sanitize and time the CUDA kernels, within ten minutes. Run it in the checkout's root."""

import argparse
import os
import signal
import sys
import sysconfig
import time
from collections.abc import Sequence
from pathlib import Path

from tools.gpu_check import machine, plan, summary
from tools.gpu_check.processes import abandon
from tools.gpu_check.steps import PASSED, run_stages


def main(argv: Sequence[str] | None = None) -> int:
    deadline = time.monotonic() + plan.SECONDS
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_check", description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for the results")
    parser.add_argument(
        "--stage", nargs="+", choices=plan.SHARES, default=plan.SHARES, help="run only these, after the build"
    )
    options = parser.parse_args(argv)
    folders = [sysconfig.get_path("scripts"), os.environ["PATH"], "/usr/local/cuda/bin"]
    os.environ["PATH"] = os.pathsep.join(folders)
    if (found := machine.describe()) is None:
        parser.error(f"this needs a GPU that the torch of {sys.executable} can use; PYTHON chooses another")
    (architecture, description), out = found, options.out
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"the results need a folder: {error}")
    for name in options.stage:
        for file in plan.MEASUREMENTS.get(name, ()):
            (out / file).unlink(missing_ok=True)
    stages = plan.stages(architecture, len(os.sched_getaffinity(0)), out)
    chosen = [stage for stage in stages if stage.share is None or stage.name in options.stage]
    print(description, flush=True)
    results = []
    for result in run_stages(chosen, deadline):
        results.append(result)
        summary.write(out, description, results)
        print(summary.verdict(result), flush=True)
    print(f"Paste {out / summary.SUMMARY} into a report. The whole output is in {out / summary.LOG}.")
    return int(any(result.verdict != PASSED for result in results))


if __name__ == "__main__":
    signal.signal(signal.SIGINT, abandon)
    signal.signal(signal.SIGTERM, abandon)
    sys.exit(main())
