"""Adds the installed versions of the patched libraries to `roiops/_adapters/known.json`.

First read what has changed in each function that this prints, and bring the replacements into line with it.
Run it on unmodified libraries: `python -m tools.known_code torchvision`.
"""

import ast
import json
import pkgutil
import sys
from collections.abc import Iterator
from functools import reduce
from importlib import import_module
from importlib.util import find_spec
from types import FunctionType
from typing import Any

import torch

from roiops._adapters import EVERY, known
from roiops._adapters.replacement import Function

# These log, or choose among implementations that give one result.
_NO_EFFECT = {"_log_api_usage_once", "_assert_has_ops", "_has_ops", "_roi_align", "qnms", "qroi_align"}
# A library's own code, apart from torch's and Python's.
_FOREIGN = {"torch", "numpy", *sys.stdlib_module_names}


def _dotted(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Attribute):
        return [*steps, node.attr] if (steps := _dotted(node.value)) else []
    if isinstance(node, ast.Call) and _dotted(node.func) == ["super"]:
        return ["super"]
    return [node.id] if isinstance(node, ast.Name) else []


def _owner(function: FunctionType) -> Any:
    return function.__globals__.get(function.__qualname__.rpartition(".")[0])


def _references(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Each dotted name in the function's body that starts at its module or at `self`, and its value."""
    definition = known.definition(function)
    assert definition, f"there is no source for {known.name_of(function)}"
    roots = {
        name: value
        for name, value in function.__globals__.items()
        if name not in function.__code__.co_varnames
    }
    for node in (node for statement in definition.body for node in ast.walk(statement)):
        root, *steps = _dotted(node) or [""]
        if root == "super" and steps:
            root = _owner(function).__base__.__name__
        start = _owner(function) if root == "self" else roots.get(root)
        if _NO_EFFECT.isdisjoint([root, *steps]) and start is not None:
            yield (
                ".".join([root, *steps]),
                reduce(lambda owner, step: getattr(owner, step, None), steps, start),
            )


def _parts(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The functions that calling `value` runs, if they are a library's own."""
    autograd = getattr(value, "__self__", None)
    if isinstance(autograd, type) and issubclass(autograd, torch.autograd.Function):
        for method in ("forward", "backward"):
            yield from _parts(f"{path}.__self__.{method}", getattr(autograd, method))
    elif type(value) is FunctionType and hasattr(value, "__wrapped__"):
        if inner := list(_parts(f"{path}.__wrapped__", value.__wrapped__)):
            yield from [(path, value), *inner]
    elif (name := known.name_of(value)) == known.COMPILED:
        if type(value) is FunctionType:  # ours, standing in for the library's
            yield path, value
    elif name.startswith("torch.ops.") or (name and _is_followed(name)):
        yield path, value


def _is_followed(name: str) -> bool:
    return ":" in name and name.partition(":")[0].partition(".")[0] not in _FOREIGN


def _add(function: Any) -> None:
    name = known.name_of(function)
    if not _is_followed(name) or (digest := known.digest(function)) in _seen.setdefault(name, set()):
        return
    _seen[name].add(digest)
    found = (part for reference in _references(function) for part in _parts(*reference))
    parts = {path: value for path, value in found if value is not function}
    calls = {path: known.name_of(value) for path, value in parts.items()}
    if digest not in (versions := known.versions().setdefault(name, {})):
        print(name)
    assert versions.setdefault(digest, calls) == calls, (
        f"{name} calls other functions than {versions[digest]}"
    )
    for value in parts.values():
        _add(value)


_seen: dict[str, set[str]] = {}


def _exists(module: str) -> bool:
    package = module.rpartition(".")[0]
    return ("." not in package or _exists(package)) and find_spec(module) is not None


def main(packages: list[str]) -> None:
    for row in (
        row for adapter in EVERY if adapter.library in (*packages, "torch") for row in adapter.table()
    ):
        if isinstance(row, Function) and row.module.partition(".")[0] in packages:
            if not _exists(row.module):
                print(f"This release has no {row.module}", file=sys.stderr)
                continue
            module = import_module(row.module)
            _add(row.find(module))
            for path, name in row.absorbs.items():
                in_module = path.partition(".")[0] in vars(module)
                _add(pkgutil.resolve_name(f"{row.module}:{path}" if in_module else name))
    lines = (
        f"{json.dumps(name)}: {json.dumps(each, sort_keys=True)}"
        for name, each in sorted(known.versions().items())
    )
    known.FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(sys.argv[1:])
