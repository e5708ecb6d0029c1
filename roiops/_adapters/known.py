"""Whether a function, and everything that it calls, is the code that our replacement reproduces.

A function is named `module:qualified.name`. For each one, `known.json` has a digest of every version that we
know, and with it the functions which that version calls, by the path that its source uses. So one check
notices a replaced function, a wrapper, a subclass's method, an edited file and a new release. torch's own
functions are not followed. `python -m tools.known_code` adds the installed versions to the file.
"""

import ast
import functools
import hashlib
import json
import linecache
import re
import sys
import warnings
from collections.abc import Iterator
from itertools import repeat
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from roiops._runtime import torch_private

Calls = tuple[tuple[str, str], ...]  # each a path, and the name of the function that it should lead to
FILE = Path(__file__).with_suffix(".json")
COMPILED = "a compiled op"  # the name of a function that has no source, or of ours in its place
ORIGINAL_CODE: dict[CodeType, CodeType] = {}  # by the code that a patch has put in its place
_NO_EFFECT = ("annotation", "returns", "type_comment", "ctx", "kind")


@functools.cache
def versions() -> dict[str, dict[str, dict[str, str]]]:
    return json.loads(FILE.read_bytes())


def name_of(value: Any) -> str:
    """The module is the one that holds the code, which `functools.wraps` does not disguise."""
    function = value.__func__ if type(value) is MethodType else value
    if type(function) is FunctionType:
        module = function.__globals__.get("__name__", "")
        return COMPILED if module.startswith(f"{__package__}.") else f"{module}:{function.__qualname__}"
    if torch_private.is_op(value):
        return f"torch.ops.{value}"
    return COMPILED if type(value) is BuiltinFunctionType else ""


def _tokens(node: Any) -> Iterator[str]:
    """What the code does, alike under every Python: without docstrings, annotations or formatted messages."""
    if isinstance(node, list):
        for each in node:
            if not (isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant)):
                yield from _tokens(each)
    elif not isinstance(node, ast.AST):
        yield repr(node)
    elif not isinstance(node, ast.JoinedStr):
        yield type(node).__name__
        for field, value in sorted(ast.iter_fields(node)):
            if field not in _NO_EFFECT and value is not None and value != []:
                yield from (field, "(", *_tokens(value), ")")


def _instructions(code: Any) -> Any:
    if type(code) is not CodeType:
        return code
    return code.co_code, code.co_names, code.co_varnames, tuple(map(_instructions, code.co_consts))


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from nested_code(constant)


@functools.lru_cache(maxsize=16)
def _definitions(source: str) -> dict[Any, ast.FunctionDef]:
    """Each function in a file, by its first line and its instructions."""
    try:
        tree = ast.parse(source)
        module = compile(tree, "", "exec", dont_inherit=True)
    except SyntaxError:
        return {}
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    nodes = {(f.decorator_list[0].lineno if f.decorator_list else f.lineno, f.name): f for f in functions}
    found = ((code, nodes.get((code.co_firstlineno, code.co_name))) for code in nested_code(module))
    return {(code.co_firstlineno, _instructions(code)): node for code, node in found if node}


def definition(function: FunctionType) -> ast.FunctionDef | None:
    """None if there is no source, or if the file no longer holds the code that is running."""
    code = ORIGINAL_CODE.get(function.__code__, function.__code__)
    linecache.checkcache(code.co_filename)
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    return _definitions(source).get((code.co_firstlineno, _instructions(code)))


def digest(function: FunctionType) -> str:
    defaults = re.sub(r" at 0x\w+", "", repr((function.__defaults__, function.__kwdefaults__)))
    return hashlib.sha256(" ".join([*_tokens(definition(function)), defaults]).encode()).hexdigest()[:12]


class _Inspection:
    """Follows a function's calls, and notes each attribute that it reads, so that checking again is quick."""

    def __init__(self, function: FunctionType, name: str, absorbs: Calls, leaves: tuple[str, ...]) -> None:
        self._reads: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self._seen: set[tuple[int, str]] = set()
        self._methods: dict[str, str] = {}
        reason = self._follow(function, name, absorbs, leaves)
        of_modules = [
            (vars(owner)["__name__"], attribute)
            for owner, attribute, value in self._reads.values()
            if isinstance(owner, (_Globals, ModuleType)) and type(value) is FunctionType
        ]
        self.verdict = reason, tuple(self._methods.items()), tuple(of_modules)
        self._owners, self._attributes, self._values = map(list, zip(*self._reads.values(), strict=True))

    def is_current(self) -> bool:
        return [*map(getattr, self._owners, self._attributes, repeat(None))] == self._values

    def _read(self, owner: Any, attribute: str) -> Any:
        value = getattr(owner, attribute, None)
        self._reads[id(owner), attribute] = owner, attribute, value
        return value

    def _follow(self, value: Any, name: str, absorbs: Calls = (), leaves: tuple[str, ...] = ()) -> str:
        if name_of(value) != name:
            return f"{name} was replaced"
        if torch_private.is_op(value) and self._read(torch_private.PythonKernels(value), "exist"):
            return f"{name} has another kernel"
        if name not in versions() or (id(value), name) in self._seen:
            return ""
        self._seen.add((id(value), name))
        for attribute in ("__code__", "__defaults__", "__kwdefaults__")[: 2 + bool(value.__kwdefaults__)]:
            self._read(value, attribute)
        if (calls := versions()[name].get(digest(value))) is None:
            message = f"roiops does not know this version of {name}, so what relies on it is not sped up"
            warnings.warn(message, stacklevel=1)
            return f"{name} was edited, or is of another version"
        module = _Globals()
        module.__dict__ = value.__globals__
        for path, expected in (*calls.items(), *absorbs):
            if path in leaves:
                continue
            if path.startswith("self."):
                self._methods[path.removeprefix("self.")] = expected
            elif reason := self._follow(functools.reduce(self._read, path.split("."), module), expected):
                return reason
        return ""


class _Globals:
    """A function's globals as attributes."""


_inspections: dict[tuple[FunctionType, str], _Inspection] = {}


@torch_private.constant_to_dynamo
def _verdict(
    function: FunctionType, name: str, absorbs: Calls, leaves: tuple[str, ...]
) -> tuple[str, Calls, Calls]:
    """The reason or an empty text, the calls on `self` that are left to check, and the globals read."""
    inspection = _inspections.get((function, name))
    if inspection is None or not inspection.is_current():
        if name_of(function) != name:
            return f"{name} was replaced", (), ()
        inspection = _inspections[function, name] = _Inspection(function, name, absorbs, leaves)
    return inspection.verdict


def difference(function: Any, name: str, self: Any, absorbs: Calls = (), leaves: tuple[str, ...] = ()) -> str:
    """Why `function`, called on `self`, is not the function that we know by `name`. It is empty if it is.

    Args:
        absorbs: more calls to follow, from the function's module or from `self`.
        leaves: the paths of calls not to follow.
    """
    if type(function) is not FunctionType:
        return f"{name} was replaced"
    reason, methods, of_modules = _verdict(function, name, absorbs, leaves)
    if torch.compiler.is_compiling():  # it compiles again if anything that it has looked at is replaced
        for module, attribute in of_modules:
            callable(getattr(sys.modules[module], attribute))
    for path, expected in methods:
        reason = reason or difference_at(self, path, expected)
    return reason


def difference_at(owner: Any, path: str, name: str) -> str:
    """`difference` for what a path of attributes leads to. In a path, `*` stands for each item of a list."""
    step, _, rest = path.partition(".")
    if rest:
        reason = ""
        for part in owner if step == "*" else [getattr(owner, step, None)]:
            reason = reason or difference_at(part, rest, name)
        return reason
    found = getattr(owner, step, None)
    return difference(
        found.__func__ if type(found) is MethodType and found.__self__ is owner else found, name, owner
    )
