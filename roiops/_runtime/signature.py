"""What an op's schema says of its arguments' Python types."""

import itertools
from collections.abc import Callable
from operator import itemgetter
from typing import Any

from torch import Tensor, nn

from roiops._runtime import checks

# For each type of a schema: the Python types that need no conversion, and the check of all that are taken.
_KINDS: dict[str, tuple[set[type], Callable[[str, Any], None]]] = {
    "Tensor": ({Tensor, nn.Parameter}, checks.require_tensor),
    "float": ({float, int}, checks.require_number),
    "int": ({int}, checks.require_integer),
    "SymInt": ({int}, checks.require_integer),
    "bool": ({bool}, checks.require_flag),
    "str": ({str}, checks.require_text),
}


def parameters(schema: str) -> list[list[str]]:
    """The type and the name of each."""
    return [each.partition("=")[0].split() for each in schema.partition("(")[2].partition(")")[0].split(",")]


class Signature:
    def __init__(self, schema: str) -> None:
        self.names: list[str] = []
        self._checks: list[tuple[str, Callable[[str, Any], None], bool, bool]] = []
        self._tensors: list[int] = []
        self._integers: list[int] = []
        self._lists: list[tuple[int, set[type]]] = []
        choices = []
        for position, (declared, name) in enumerate(parameters(schema)):
            kind, many, optional = declared.rstrip("[2]?"), "[" in declared, "?" in declared
            exact, require = _KINDS[kind]
            self.names.append(name)
            self._checks.append((name, require, many, optional))
            choices.append([*((list, tuple) if many else exact), *[type(None)] * optional])
            if kind == "Tensor":
                self._tensors.append(position)
            if many:
                self._lists.append((position, exact))
            elif exact == {int}:
                self._integers.append(position)
        self._exact = set(itertools.product(*choices))
        simple = [declared for declared, _ in parameters(schema)].count("Tensor") == len(self._tensors) > 1
        self._pick = itemgetter(*self._tensors) if simple else None  # much quicker than `tensors`

    def require(self, arguments: tuple[Any, ...]) -> None:
        """The dispatcher would refuse the same, but name no argument."""
        for (name, require, many, optional), value in zip(self._checks, arguments, strict=True):
            if value is None and optional:
                continue
            if many:
                checks.require_list(name, value, require)
            else:
                require(name, value)

    def exact_tensors(self, arguments: tuple[Any, ...]) -> list[Tensor] | None:
        """The tensors among `arguments`, if a kernel can take all of those as they are."""
        if tuple(map(type, arguments)) not in self._exact:
            return None
        for position, exact in self._lists:
            for item in arguments[position] or ():
                if type(item) not in exact:
                    return None
        for position in self._integers:
            if (arguments[position] or 0).bit_length() > 63:
                return None
        return [*self._pick(arguments)] if self._pick else self.tensors(arguments)

    def tensors(self, arguments: tuple[Any, ...], positions: list[int] | None = None) -> list[Tensor]:
        found: list[Tensor] = []
        for position in positions or self._tensors:
            value = arguments[position]
            if type(value) is list or type(value) is tuple:
                found += value
            elif value is not None:
                found.append(value)
        return found
