"""Gives a Python function new code in place, so that every reference to it follows."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from types import CodeType, FunctionType
from typing import Any


def in_place_of(theirs: CodeType, parameters: str, body: str) -> CodeType:
    """Code of one line. It will run with the function's globals and defaults, so it imports what it needs.

    It claims the place of `theirs` in the source, which `inspect`, and so TorchScript, then still read.
    """
    module = compile(f"def {theirs.co_name}({parameters}): {body}", theirs.co_filename, "exec")
    code = next(constant for constant in module.co_consts if isinstance(constant, CodeType))
    return code.replace(co_firstlineno=theirs.co_firstlineno)


def copy_of(function: Any) -> Callable[..., Any]:
    copy = FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
    functools.update_wrapper(copy, function)
    del copy.__dict__["__wrapped__"]
    return copy


def swap(function: Any, code: CodeType, changes: ExitStack) -> None:
    changes.callback(setattr, function, "__code__", function.__code__)
    function.__code__ = code
