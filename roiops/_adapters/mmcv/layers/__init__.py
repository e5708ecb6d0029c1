"""Replaces whole layers above `mmcv._ext` with fused ops.

Functions and methods change in place, so classes, registries, configs and pickles stay as they are. Each
replacement has the parameters of the original, and returns None for a call that the original is to take.
"""

import functools
import inspect
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from types import FunctionType, ModuleType
from typing import Any

from roiops._adapters import detours
from roiops._adapters.mmcv.layers import assigner, extractors, suppression
from roiops._adapters.mmcv.layers.importing import when_imported

# By module: the class, if there is one, the function's name, and ours.
_LAYERS: dict[str, tuple[str | None, str, Callable[..., Any]]] = {
    suppression.MODULE: (None, "batched_nms", suppression.batched_nms),
    assigner.MODULE: ("MaxIoUAssigner", "assign", assigner.assign),
    extractors.UPRIGHT: ("SingleRoIExtractor", "forward", extractors.upright),
    extractors.ROTATED: ("RotatedSingleRoIExtractor", "forward", extractors.rotated),
}
patched: dict[str, Callable[..., Any]] = {}  # where a function with new code goes


def switch_on(changes: ExitStack) -> None:
    later = changes.enter_context(ExitStack())  # `changes` itself is handed over before most imports happen
    when_imported(_LAYERS, lambda module: _replace(module, later), later)


def _replace(module: ModuleType, changes: ExitStack) -> None:
    class_name, name, ours = _LAYERS[module.__name__]
    owner = getattr(module, class_name, None) if class_name else module
    theirs = getattr(owner, name, None)
    if not (
        isinstance(theirs, FunctionType)
        and list(inspect.signature(theirs).parameters) == list(inspect.signature(ours).parameters)
    ):
        warnings.warn(
            f"roiops leaves {module.__name__}.{class_name or name} as it is: it is not built as in the "
            "versions that docs/mmdetection.md lists",
            stacklevel=2,
        )
    elif class_name or theirs.__closure__:  # with a closure, it is someone's wrapper
        changes.callback(setattr, owner, name, theirs)
        setattr(owner, name, _ours_first(ours, theirs))
    else:  # other modules have imported it by name, so it gets new code
        patched[name] = _ours_first(ours, detours.copy_of(theirs))
        detours.swap(theirs, _detour.__code__.replace(co_name=name), changes)


def _ours_first(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(theirs)
    def either(*arguments: Any, **options: Any) -> Any:
        result = ours(*arguments, **options)
        return theirs(*arguments, **options) if result is None else result

    return either


def _detour(boxes: Any, scores: Any, idxs: Any, nms_cfg: Any, class_agnostic: bool) -> Any:
    """This code runs with mmcv's globals and defaults."""
    from roiops._adapters.mmcv.layers import patched

    return patched["batched_nms"](boxes, scores, idxs, nms_cfg, class_agnostic)
