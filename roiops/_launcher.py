"""`python -m roiops run`: becomes the Python command that follows, with `_startup` on its PYTHONPATH.

The process replaces itself with a new interpreter, so the script's arguments, `__main__`, tracebacks, exit
status and signals are Python's own. Its children inherit the environment, and with it the patch.
"""

import os
import sys
from collections.abc import Sequence
from itertools import takewhile
from typing import NoReturn

from roiops._startup import roiops_hook

SUMMARY = "run a script, and the Python processes that it starts, under roiops.patch()"


def take_over() -> None:
    """Python imports this package before its `__main__`, and torch with it, which the script would repeat."""
    if getattr(sys, "argv", [])[:2] != ["-m", "run"]:  # the first is "-m" while Python looks for the module
        return
    *flags, module = sys.orig_argv[1 : 1 - len(sys.argv)]
    if not module.startswith("-"):
        module = flags.pop() + module
    joined, _, name = module.partition("m")  # as in `-um roiops`
    if name == "roiops":
        run(sys.argv[2:], flags if joined == "-" else [*flags, joined])


def run(arguments: Sequence[str], flags: Sequence[str] = ()) -> NoReturn:
    """`arguments` are those after `run`, and `flags` are the interpreter's."""
    import argparse  # a plain `import roiops` needs neither
    import tempfile

    usage = "%(prog)s [--report] (script | -m module) [argument ...]"
    parser = argparse.ArgumentParser("python -m roiops run", usage, SUMMARY, allow_abbrev=False)
    parser.add_argument("--report", action="store_true", help="say at exit which calls ran on roiops")
    ours = [*takewhile(lambda each: each == "-h" or (each.startswith("--") and each != "--"), arguments)]
    options, command = parser.parse_args(ours), arguments[len(ours) :]
    if list(command) in ([], ["-m"], ["--"]):
        parser.error("name a script, or a module after -m")
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error("Python's -E, -I and -S skip our start-up hook. Leave them out, or call roiops.patch()")

    folder, path = os.path.dirname(roiops_hook.__file__), os.environ.get("PYTHONPATH")
    others = [each for each in path.split(os.pathsep) if each != folder] if path else []
    environment = {"PYTHONPATH": os.pathsep.join([folder, *others]), roiops_hook.PREFIX: sys.prefix}
    if options.report:
        environment[roiops_hook.REPORT] = tempfile.mkdtemp(prefix="roiops-report-")
        environment[roiops_hook.REPORTER] = str(os.getpid())
    os.execve(sys.executable, [sys.executable, *flags, *command], os.environ | environment)
