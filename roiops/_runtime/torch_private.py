"""Every private name of torch that roiops uses. Without one, only the feature that needs it is lost."""

import contextlib
import pkgutil
from collections.abc import Callable, Sequence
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


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling the module does more than to call its `forward`."""
    kinds = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
    return type(module).__call__ is not torch.nn.Module.__call__ or any(
        getattr(module, f"_{kind}", True) or getattr(torch.nn.modules.module, f"_global_{kind}", True)
        for kind in kinds
    )


def constant_to_dynamo(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without importing the compiler."""
    function._dynamo_marked_constant = True
    return function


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


def is_op(value: Any) -> bool:
    return isinstance(value, torch._ops.OpOverloadPacket)


def argument_names(packet: Any) -> list[str]:
    return [argument.name for argument in packet.default._schema.arguments]


def has_kernel(op: Any, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


class PythonKernels:
    """The kernels that have been registered from Python for an op, at any of these dispatch keys."""

    def __init__(self, packet: Any, keys: Sequence[str] = ("CPU", "CUDA")) -> None:
        self.entries = [f"{str(packet).replace('.', '/')}/{key}" for key in keys]

    @property
    def exist(self) -> bool:
        return not torch.library._impls.isdisjoint(self.entries)


def hide_python_kernel(packet: Any, key: str) -> None:
    """Strikes ours from torch's records, so that a user can still register one, and we can tell."""
    torch.library._impls.difference_update(PythonKernels(packet, [key]).entries)
    packet.default._dispatch_cache.clear()


def has_onednn_linear() -> bool:
    return torch._C._get_mkldnn_enabled() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(input, weight, bias, "none", [], "")


def cpu_multiplies_bfloat16() -> bool:
    """Without instructions for it, a bfloat16 matrix product is slower than a float32 one."""
    return torch._C._get_mkldnn_enabled() and _find("torch.cpu:_is_avx512_bf16_supported", bool)()
