"""Whether a function is the one of torchvision's whose work we reproduce.

It goes by a digest of the source, so that it notices a subclass's method, a function that was replaced before
or after patching, and a torchvision whose code has changed.
"""

import ast
import functools
import hashlib
import inspect
import pkgutil
import textwrap
import tokenize
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch

from roiops._adapters.torchvision.detection.digests import DIGESTS

_MODULES = {name: module for module, names in DIGESTS.items() for name in names}
_NO_EFFECT = ("annotation", "returns", "type_comment", "ctx", "kind")
_SCRIPT_IF_TRACING = torch.jit.script_if_tracing(lambda: None).__code__


def _words(node: Any) -> Iterator[str]:
    """What the code does, alike under every Python: without docstrings, annotations or formatted messages."""
    if isinstance(node, list):
        for each in node:
            if not (isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant)):
                yield from _words(each)
    elif not isinstance(node, ast.AST):
        yield repr(node)
    elif not isinstance(node, ast.JoinedStr):
        yield type(node).__name__
        for field, value in sorted(ast.iter_fields(node)):
            if field not in _NO_EFFECT and value is not None and value != []:
                yield from (field, "(", *_words(value), ")")


@functools.lru_cache(maxsize=256)
def _digest(code: CodeType, defaults: str) -> str | None:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, SyntaxError, tokenize.TokenError):
        return None
    return hashlib.sha256(" ".join([*_words(tree.body), defaults]).encode()).hexdigest()[:12]


def digest(function: Any) -> str | None:
    """None if the function is not from torchvision, or its source is not there."""
    if type(function) is FunctionType and function.__code__ is _SCRIPT_IF_TRACING:
        function = vars(function)["__wrapped__"]
    if type(function) is not FunctionType:
        return None
    theirs = function.__globals__.get("__name__", "").startswith("torchvision.")
    return _digest(function.__code__, repr(function.__defaults__)) if theirs else None


def find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(f"torchvision.{_MODULES[name]}:{name}")
    except (ImportError, AttributeError):
        return None


def matches(function: Any, name: str) -> bool:
    return digest(function) in DIGESTS[_MODULES[name]][name].split()


def has(owner: Any, *names: str) -> bool:
    """Whether an object or module has these methods or functions, each under the last part of its name."""
    for name in names:
        found = getattr(owner, name.rpartition(".")[2], None)
        if not matches(
            found.__func__ if type(found) is MethodType and found.__self__ is owner else found, name
        ):
            return False
    return True


def unknown() -> list[str]:
    """The functions that torchvision itself has changed."""
    own = [name for name in _MODULES if getattr(find(name), "__qualname__", None) == name]
    return [name for name in own if digest(find(name)) and not matches(find(name), name)]
