"""Whether an object behaves as its library made it, so that a fused op may skip its methods."""

import sys
from typing import Any


def is_stock(instance: Any, module: str, name: str) -> bool:
    """Whether `instance` is of this very class, and no subclass."""
    return type(instance) is getattr(sys.modules.get(module), name, None)


def has_stock_method(instance: Any, module: str, name: str) -> bool:
    """Whether the method is the one written in `module`: not a subclass's, nor one that was set later."""
    function = getattr(getattr(instance, name), "__func__", None)
    return getattr(function, "__globals__", {}).get("__name__") == module
