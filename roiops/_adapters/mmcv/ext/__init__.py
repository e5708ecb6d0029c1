"""The functions of `mmcv._ext`, with its names for them and for their arguments.

Most fill tensors that the caller made. As in mmcv, a forward pass overwrites its output, and a backward pass
adds to the gradients of features and weights. Scratch tensors and step sizes are taken and ignored.
"""

from collections.abc import Callable
from inspect import getmodule, isfunction
from types import ModuleType
from typing import Any, NoReturn

from roiops._adapters import MMCV_OPS
from roiops._adapters.cpu_fallback import with_cpu_fallback
from roiops._adapters.mmcv.conventions import lacking
from roiops._adapters.mmcv.ext import (
    attention,
    deform_conv,
    focal_loss,
    masked_conv,
    pooling,
    softmax_focal_loss,
    suppression,
    sync_bn,
    vertices,
)
from roiops._adapters.replacement import Compiled, StandIn


def get_compiler_version() -> str:
    """mmcv puts this in its report on the environment."""
    return "none: roiops stands in"


def _public(*modules: ModuleType) -> dict[str, Callable[..., Any]]:
    functions = (each for module in modules for each in vars(module).values() if getmodule(each) is module)
    return {each.__name__: each for each in functions if isfunction(each) and each.__name__[0] != "_"}


KERNELS = _public(suppression, pooling, attention, deform_conv, focal_loss)
# These are made of torch's ops.
_FORMULAS = _public(masked_conv, softmax_focal_loss, sync_bn, vertices)
_SERVED = {
    **{name: with_cpu_fallback(ours) for name, ours in KERNELS.items()},
    **_FORMULAS,
    **dict.fromkeys(["get_compiler_version", "get_compiling_cuda_version"], get_compiler_version),
}


def _find(name: str) -> Callable[..., Any]:
    """mmcv checks on import that all its ops exist, so one that we lack fails only when it is called."""
    if name in _SERVED:
        return _SERVED[name]
    if name.startswith("_"):
        raise AttributeError(f"module 'mmcv._ext' has no attribute {name!r}")

    def missing(*_: Any, **__: Any) -> NoReturn:
        raise lacking(f"mmcv._ext.{name}")

    return missing


def find(name: str) -> Callable[..., Any]:
    """The `__getattr__` of the linked module. Installed links import this, so it keeps its name and place."""
    MMCV_OPS.keep_on()
    return _find(name)


# Where mmcv has compiled ops, they keep all that we have no kernel for.
TABLE = [
    StandIn("mmcv._ext", _find),
    *(Compiled(f"mmcv._ext:{name}", ours) for name, ours in KERNELS.items()),
]
