"""Stages of commands that share one deadline."""

import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib.util import find_spec
from itertools import repeat
from pathlib import Path

from tools.gpu_check.processes import run_until

PASSED = "passed"


@dataclass(frozen=True)
class Step:
    name: str
    words: Sequence[str]
    variables: Mapping[str, str] = field(default_factory=dict)
    quote: Callable[[str], str] = lambda output: ""  # picks the part of the output that the summary shows
    modules: Sequence[str] = ()  # that it needs


@dataclass(frozen=True)
class Stage:
    """Steps that run side by side.

    Of the time that is left when it starts, a stage may take its share among the stages to come. So each gets
    its turn, and one that ends early leaves its time to the others. A stage without a share is needed by all
    later ones, and may take all the time.
    """

    name: str
    share: float | None
    steps: Sequence[Step]


@dataclass(frozen=True)
class Result:
    stage: Stage
    step: Step
    verdict: str
    seconds: float = 0
    output: str = ""


def run_stages(stages: Sequence[Stage], deadline: float) -> Iterator[Result]:
    obstacle = ""
    for index, stage in enumerate(stages):
        now = time.monotonic()
        if obstacle := obstacle or ("no time was left" if now >= deadline else ""):
            yield from (Result(stage, step, f"NOT RUN, as {obstacle}") for step in stage.steps)
            continue
        part = stage.share / sum(later.share or 0 for later in stages[index:]) if stage.share else 1
        with ThreadPoolExecutor(len(stage.steps)) as pool:
            for result in pool.map(_run, repeat(stage), stage.steps, repeat(now + (deadline - now) * part)):
                if stage.share is None and result.verdict != PASSED:
                    obstacle = f"{result.step.name} did not pass"
                yield result


def _run(stage: Stage, step: Step, deadline: float) -> Result:
    missing = [name for name in step.modules if not find_spec(name)]
    missing += [] if shutil.which(step.words[0]) else [step.words[0]]
    if missing:
        return Result(stage, step, f"NOT RUN, as it needs {', '.join(missing)}")
    start = time.monotonic()
    with tempfile.NamedTemporaryFile() as log:
        status = run_until(deadline, step.words, Path(log.name), step.variables)
        output = log.read().decode(errors="replace")
    verdict = {0: PASSED, None: "OUT OF TIME"}.get(status, f"FAILED with exit status {status}")
    return Result(stage, step, verdict, time.monotonic() - start, output)
