"""The kinds of row in an adapter's table."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from importlib import import_module
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor

from roiops._adapters import counting, known, reasons, serving
from roiops._adapters.imports import STAND_IN
from roiops._startup.roiops_report import NOT_REPLACED, SERVED


class NotServed(NotImplementedError):
    """A compiled op, or an option of one, that we do not have. It is raised before anything is written."""

    reason = ""  # for the report


class Replacement:
    """Stands for the function `module:name`."""

    stands_in = False

    def __init__(self, name: str, ours: Callable[..., Any]) -> None:
        self.name, self.ours = name, ours
        self.module, _, self.attribute = name.partition(":")
        self.obstacle = ""  # for the report, if the function could not be replaced

    def apply(self, module: ModuleType, changes: ExitStack) -> None:
        """Makes the change, and leaves in `changes` what takes it back."""
        raise NotImplementedError

    def can_replace(self, possible: bool, why_not: str) -> bool:
        self.obstacle = "" if possible else NOT_REPLACED + why_not
        if not possible:
            counting.add(self.name, self.obstacle)
        return possible


class Function(Replacement):
    """Gives a Python function or method new code in place, so that every reference to it follows.

    Ours takes the same arguments. To pass a call on, it returns the reason as a text, before it has changed
    anything. It runs only while the function, and each function of its library that it calls by name or on
    `self`, is known.

    Args:
        absorbs: the other functions whose work ours does, each by its path from an argument or the module.
        leaves: the paths of the calls that ours makes too, or does not serve. A user may change those.
        eager: whether to pass on calls under `torch.compile` and `torch.func`.
    """

    def __init__(
        self,
        name: str,
        ours: Callable[..., Any],
        absorbs: Mapping[str, str] = {},
        leaves: tuple[str, ...] = (),
        eager: bool = False,
    ) -> None:
        super().__init__(name, ours)
        self.absorbs, self.leaves, self.eager = absorbs, leaves, eager

    def find(self, module: ModuleType) -> Any:
        """The library's own function, even from under a wrapper, or None."""
        found: Any = module
        for step in self.attribute.split("."):
            found = getattr(found, step, None)
        found = inspect.unwrap(found, stop=lambda each: known.name_of(each) == self.name)
        return found if type(found) is FunctionType and known.name_of(found) == self.name else None

    def apply(self, module: ModuleType, changes: ExitStack) -> None:
        function = self.find(module)
        if not self.can_replace(function is not None, "this version lacks it, or other code took its place"):
            return
        if (theirs := function.__code__) not in known.ORIGINAL_CODE:
            code = _detour(self, function, theirs, repr(function.__defaults__)).code
            _put(function, "__code__", code, theirs, changes)


class _Detour:
    """The new code of one function, and a copy of the function with its own."""

    def __init__(self, row: Function, function: FunctionType, theirs: CodeType, _defaults: str) -> None:
        self.row = row
        self.original = FunctionType(theirs, function.__globals__, None, None, function.__closure__)
        bare = inspect.signature(self.original)
        for attribute in ("__qualname__", "__defaults__", "__kwdefaults__"):
            setattr(self.original, attribute, getattr(function, attribute))
        self.absorbs: known.Calls = ()
        self.of_arguments: list[tuple[int, str, str]] = []
        for path, name in row.absorbs.items():
            root, _, rest = path.partition(".")
            if root != "self" and root in bare.parameters:
                self.of_arguments.append((list(bare.parameters).index(root), rest, name))
            else:
                self.absorbs += ((path, name),)
        self.code = _compiled(theirs, bare, len(DETOURS))
        known.ORIGINAL_CODE[self.code] = theirs
        DETOURS.append(self)

    def serve(self, *arguments: Any, **options: Any) -> Any:
        row = self.row
        if not (reason := reasons.of_mode(row.eager)):
            first = arguments[0] if arguments else None
            reason = known.difference(self.original, row.name, first, self.absorbs, row.leaves)
            for position, path, name in self.of_arguments:
                reason = reason or known.difference_at(arguments[position], path, name)
        result = None if reason else row.ours(*arguments, **options)
        if isinstance(result, str):
            reason, result = reasons.of_tensors(arguments) or result, None
        counting.count(row.name, reason or SERVED)
        return result


DETOURS: list[_Detour] = []
_detour = functools.cache(_Detour)  # the same code each time, for which torch.compile keeps its graphs


def _compiled(theirs: CodeType, signature: inspect.Signature, index: int) -> CodeType:
    """Code of one line. It runs with the function's globals and defaults, so it imports what it needs.

    It claims the place of `theirs` in the source, which `inspect`, and so TorchScript, then still read. It
    calls the original itself, since torch.compile would compile a shared caller again for each function.
    """
    passed = ", ".join(
        f"{name}={name}" if each.kind is each.KEYWORD_ONLY else str(each)
        for name, each in signature.parameters.items()
    )
    cells = ", ".join(theirs.co_freevars)
    source = (
        f"def outer({cells}):\n def {theirs.co_name}{signature}: {f'nonlocal {cells}; ' if cells else ''}"
        f"from {__name__} import DETOURS; _ours = DETOURS[{index}].serve({passed}); "
        f"return DETOURS[{index}].original({passed}) if _ours is None else _ours"
    )
    *_, code = known.nested_code(compile(source, theirs.co_filename, "exec", dont_inherit=True))
    return code.replace(co_firstlineno=theirs.co_firstlineno)


class Compiled(Replacement):
    """Takes the place of a function in a compiled module. Ours raises `NotServed` to pass a call on."""

    def apply(self, module: ModuleType, changes: ExitStack) -> None:
        theirs = getattr(module, self.attribute, None)
        compiled = known.name_of(theirs) == known.COMPILED
        if theirs is None or not self.can_replace(compiled, "Python code took the compiled op's place"):
            return

        def either(*arguments: Any, **options: Any) -> Any:
            tensors = [each for each in (*arguments, *options.values()) if isinstance(each, Tensor)]
            if not serving.plain(*tensors):
                reason = reasons.of_tensors(tensors)
            else:
                try:
                    result = self.ours(*arguments, **options)
                except NotServed as error:
                    reason = error.reason
                else:
                    counting.count(self.name, SERVED)
                    return result
            counting.count(self.name, reason)
            return theirs(*arguments, **options)

        _put(module, self.attribute, either, theirs, changes)


class StandIn(Replacement):
    """Takes the place of a compiled module that is missing or does not load. Ours finds its functions."""

    stands_in = True

    def apply(self, module: ModuleType, changes: ExitStack) -> None:
        if getattr(module.__spec__, "origin", None) == STAND_IN:
            vars(module)["__getattr__"] = self.ours
            changes.callback(sys.modules.pop, self.module, None)
            package, _, name = self.module.rpartition(".")
            if package:
                changes.callback(vars(sys.modules[package]).pop, name, None)


class FailedImport(Replacement):
    """Repeats an import that a module tried inside a `try` before the patch, once a `StandIn` provides it.

    The name stays bound after the patch, as it does in a module that was imported under it.
    """

    def __init__(self, name: str, missing: str) -> None:
        super().__init__(name, functools.partial(import_module, missing))

    def apply(self, module: ModuleType, changes: ExitStack) -> None:
        if not hasattr(module, self.attribute):
            setattr(module, self.attribute, self.ours())


def _put(owner: Any, name: str, ours: Any, theirs: Any, changes: ExitStack) -> None:
    """If the user puts their own there in the meantime, that stays."""
    setattr(owner, name, ours)
    changes.callback(lambda: setattr(owner, name, theirs) if getattr(owner, name, None) is ours else None)
