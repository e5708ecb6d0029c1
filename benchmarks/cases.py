"""Finds the cases. Each family of ops is a package here, with a module for each op.

Such a module defines `cases(device)` for the default run, and may define `sweep_cases(device)`. Nothing lists
it again. Targets are for the real proposals, on one CPU thread or on an H100.
"""

from importlib import import_module
from pathlib import Path

from benchmarks import frameworks
from benchmarks.work import Case


def collect(function: str, device: str) -> list[Case]:
    """What each op's `function` returns. The families come in reverse order of name, so pooling is first."""
    paths = sorted(Path(__file__).parent.glob("*/[!_]*.py"), reverse=True)
    ops = [path for path in paths if not path.with_name("__main__.py").exists()]  # a program is no family
    modules = [import_module(f"benchmarks.{path.parent.name}.{path.stem}") for path in ops]
    tables = [getattr(module, function) for module in modules if hasattr(module, function)]
    return [case for table in tables for case in table(device)]


def cases(device: str) -> list[Case]:
    return [*collect("cases", device), *frameworks.cases(device)]
