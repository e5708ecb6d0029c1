"""Puts our functions into `mmcv._ext` within one process."""

import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

from torch import Tensor

from roiops._adapters.mmcv import ext
from roiops._adapters.mmcv.conventions import NotServed, plain

_NAME = "mmcv._ext"


def switch_on(mmcv: ModuleType, changes: ExitStack) -> None:
    try:
        theirs = import_module(_NAME)
    except ImportError:  # there are no compiled ops, or they were built for another torch
        module = module_from_spec(ModuleSpec(_NAME, ext.__spec__.loader, origin=ext.__file__))
        vars(module)["__getattr__"] = ext.find
        for table, key in ((sys.modules, _NAME), (vars(mmcv), "_ext")):
            table[key] = module
            changes.callback(table.pop, key, None)
        return
    # Compiled ops keep all that we have no kernel for. The link has no names of its own.
    for name in ext.KERNELS.keys() & vars(theirs).keys():
        original = getattr(theirs, name)
        changes.callback(setattr, theirs, name, original)
        setattr(theirs, name, _ours_first(ext.KERNELS[name], original))


def _ours_first(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    def either(*arguments: Any, **options: Any) -> Any:
        if plain(*(value for value in (*arguments, *options.values()) if isinstance(value, Tensor))):
            with suppress(NotServed):
                return ours(*arguments, **options)
        return theirs(*arguments, **options)

    return either
