"""Every private name of torch that roiops uses. Without one, only the feature that needs it is lost."""

import contextlib
import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def _find(name: str, default: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return default


below_autograd = _find("torch._C:_AutoDispatchBelowAutograd", contextlib.nullcontext)
# The dispatch mode that every graph passes on its way to ONNX.
FunctionalMode = _find("torch._subclasses.functional_tensor:FunctionalTensorMode")

# A kernel sees one level of torch.func's transforms, which a plain autograd function refuses to do.
SingleLevelFunction = _find("torch.autograd.function:_SingleLevelFunction", torch.autograd.Function)
transforms_active = _find("torch._C:_are_functorch_transforms_active", lambda: True)
single_level = _find("torch._functorch.utils:enable_single_level_autograd_function", contextlib.nullcontext)


_keys_of_thread = _find("torch._C:_dispatch_tls_local_include_set")
_is_profiling = _find("torch.autograd:_profiler_enabled", lambda: True)
try:
    _IDLE = (
        torch.DispatchKeySet(torch.DispatchKey.BackendSelect)
        .add(torch.DispatchKey.ADInplaceOrView)
        .raw_repr()
    )
except AttributeError:
    _keys_of_thread = None


def dispatcher_is_idle() -> bool:
    """Whether no dispatch mode, transform, tracer or profiler is waiting to see this thread's ops."""
    return (
        _keys_of_thread is not None
        and not _keys_of_thread().raw_repr() & ~_IDLE
        and not _is_profiling()
        and getattr(forward_ad, "_current_level", 0) < 0
    )


_frame_compiler = _find("torch._C._dynamo.eval_frame:get_eval_frame_callback", lambda: None)


def is_transformed() -> bool:
    """Whether torch.func or forward-mode autograd is at work, or torch.compile between two of its graphs."""
    return transforms_active() or getattr(forward_ad, "_current_level", 0) >= 0 or bool(_frame_compiler())


def has_forward_hooks(module: torch.nn.Module) -> bool:
    everywhere = getattr(torch.nn.modules.module, "_global_forward_hooks", True)
    return bool(everywhere or getattr(module, "_forward_hooks", True))


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """After a graph break, torch.compile would otherwise compile a kernel's own Python.

    Unlike `torch.compiler.disable`, this mark costs an eager call nothing and does not import the compiler.
    """
    try:
        frames = _find("torch._C._dynamo.eval_frame")
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):
        return torch.compiler.disable(function)
    return function


def is_exporting() -> bool:
    """torch 2.11's own `is_exporting` is true under torch.compile too."""
    flag = getattr(torch.compiler, "_is_exporting_flag", None)
    return torch.compiler.is_exporting() if flag is None else flag


def legacy_batch_level(tensor: Tensor) -> int:
    """The innermost level of the older vmap, behind `jacobian(vectorize=True)`, or -1 outside it."""
    return next((level for level in range(63, -1, -1) if len(legacy_unbatched(tensor, level))), -1)


def legacy_unbatched(tensor: Tensor, level: int) -> Tensor:
    """`tensor` with that level as its first dimension, which is empty if it has no such level."""
    return torch._remove_batch_dim(tensor, level, 0, 0)


def legacy_batched(tensor: Tensor, level: int) -> Tensor:
    return torch._add_batch_dim(tensor, 0, level)


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def has_kernel(op: Any, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def has_python_kernel(op: Any, key: str) -> bool:
    return f"{op.name().replace('::', '/')}/{key}" in torch.library._impls


def forget_kernels(op: Any) -> None:
    """The Python dispatcher remembers which keys have one."""
    op._dispatch_cache.clear()
