"""What a run leaves behind: a log, and a summary in Markdown that is short and names no private folder."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path

from tools.gpu_check.plugin import TALLY
from tools.gpu_check.steps import PASSED, Result

SUMMARY, LOG = "summary.txt", "log.txt"
_LOGGED_CHARACTERS, _QUOTED_CHARACTERS, _LAST_LINES = 1_000_000, 25_000, 12  # of each step
# An absolute path, also after a compiler's -I or -L, or one that leaves the checkout.
_PATH = re.compile(r"""(?:(?<![\w.>)\]])|(?<=-[IL]))(?:\.\.)?/[\w.][^\s:;,'"()\[\]]*""")


def without_private_paths(text: str) -> str:
    """Paths in the checkout become relative. Of any other, at most the name of a source or library stays."""

    def hide(path: re.Match[str]) -> str:
        file = re.search(r"/[^/]+\.(py|cu|cuh|cpp|h|so[.\d]*)$", path[0])
        return f"<path>{file[0] if file else ''}"

    text = text.replace(f"{Path.cwd()}/", "")
    for folder in (Path.cwd(), Path(sys.prefix), Path.home()):  # their names may hold spaces
        if folder.name:
            text = re.sub(rf"{re.escape(str(folder))}\b", "/folder", text)
    return _PATH.sub(hide, text)


def _shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]}\n[...]\n{text[-most // 2 :]}"


def _block(lines: Sequence[str]) -> str:
    return "\n".join(["```", *(line[:400] for line in lines), "```"]) if lines else ""


def tally(output: str) -> str:
    """The counts of a test run, the tests that went wrong, and the first device faults."""
    counts = output.partition(TALLY)[2].partition(TALLY)[0].strip().splitlines()
    return _block([*counts, *re.findall(r"^DEVICE FAULT.*", output, re.M)[:5]])


def sanitizer_reports(output: str) -> str:
    """The first reports, and their count."""
    lines = re.findall(r"^=========\s+(?!COMPUTE-SANITIZER)(\S.*)", output.replace("=========\n", ""), re.M)
    return _block([*lines[:-1][:15], *lines[-1:]])


def timings(output: str) -> str:
    """A benchmark's tables or, if it ended before them, the cases that it had timed."""
    if tables := re.search(r"^\*\*.*?(?=^Wrote )", output, re.M | re.S):
        return tables[0].strip()
    cases = re.findall(r"^(?:cuda|cpu) (?:\d+/\d+: )?(.*?)(?:\n    |: )(roiops .*)", output, re.M)
    return _block([f"{case}: {times}" for case, times in cases])


def verdict(result: Result) -> str:
    line = f"- {result.step.name}: {result.verdict}{f', {result.seconds:.0f} s' * bool(result.seconds)}"
    return line if result.verdict == PASSED else f"{line} (stage `{result.stage.name}`)"


def _details(result: Result) -> str:
    parts = [_shortened(result.step.quote(result.output), _QUOTED_CHARACTERS)]
    if result.verdict != PASSED and result.output.strip() and TALLY not in result.output:
        lines = result.output.strip().splitlines()
        errors = [line for line in lines[:-_LAST_LINES] if re.search(r"\berror\b ?[:#]", line)]
        parts.append(_block([*errors[:5], *lines[-_LAST_LINES:]]))
    return "\n\n".join(filter(None, [f"### {result.step.name}", *parts])) if any(parts) else ""


def write(out: Path, machine: str, results: Sequence[Result]) -> None:
    parts = ["## make gpu-check", machine, "\n".join(map(verdict, results)), *map(_details, results)]
    (out / SUMMARY).write_text(without_private_paths("\n\n".join(filter(None, parts))) + "\n", "utf-8")
    logs = (
        f"===== {each.step.name} =====\n{_shortened(each.output, _LOGGED_CHARACTERS)}\n" for each in results
    )
    (out / LOG).write_text("".join(logs), "utf-8")
