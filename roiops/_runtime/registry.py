"""Registers ops as `torch.ops.roiops.*`."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.overrides import has_torch_function

from roiops._runtime import native, torch_private, transforms
from roiops._runtime.checks import check_storage
from roiops._runtime.signature import Signature

Function = Callable[..., Any]
_LIBRARY = torch.library.Library("roiops", "DEF")
_KERNELS: dict[str, Function] = {}
ONNX_FORMS: dict[str, Function] = {}  # by op, filled by `roiops._onnx`
_REQUIRES_GRAD = attrgetter("requires_grad")


def register(
    schema: str,
    *,
    kernel: Function,
    outputs: Function,
    gradient: Function | None = None,
    differentiable: Sequence[str] = (),
    batching: Function | None = None,
    tags: tuple[torch.Tag, ...] = (),
) -> Function:
    """Define an op, and return the quickest way to call it. Each function takes all the op's arguments.

    Args:
        schema: its only default value may be None.
        kernel: checks the arguments and runs the core. Compiled graphs come here too.
        outputs: gives the outputs' shapes and strides without data.
        gradient: runs instead when an argument named in `differentiable` needs one. It first takes a
            function that computes the outputs, and hands those to `transforms.attach`. That function may be
            given the `name` and `arguments` of another op on the same tensors.
        batching: the rule for `vmap`, as `torch.library.register_vmap` takes it. The default is a loop.
    """
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout, *tags))
    packet, signature = getattr(torch.ops.roiops, name), Signature(schema)
    op, sources = packet.default, [signature.names.index(each) for each in differentiable]
    _KERNELS[name] = kernel

    def needs_grad(arguments: tuple[Any, ...]) -> bool:
        for position in sources:
            value = arguments[position]
            if value.requires_grad if isinstance(value, Tensor) else any(map(_REQUIRES_GRAD, value or ())):
                return torch.is_grad_enabled()
        return False

    def call(*arguments: Any) -> Any:
        # The dispatcher would double the time of a small call, so it is used only if it has something to do.
        tensors = None if is_compiling() else signature.exact_tensors(arguments)
        if not (tensors and _can_skip_dispatcher(tensors)):
            signature.require(arguments)
            return packet(*arguments)
        # In inference mode the dispatcher skips autograd, even under `enable_grad`.
        if gradient and needs_grad(arguments) and not torch.is_inference_mode_enabled():
            return gradient(
                lambda name=name, arguments=arguments: _run(tensors[0], name, arguments), *arguments
            )
        return _run(tensors[0], name, arguments)

    @torch_private.hidden_from_dynamo
    def on_device(*arguments: Any) -> Any:
        arguments += (None,) * (len(signature.names) - len(arguments))  # torch leaves out defaults
        for tensor in (tensors := signature.tensors(arguments)):
            check_storage(tensor)
        return _run(tensors[0], name, arguments)

    @torch_private.hidden_from_dynamo
    def on_autograd(keys: Any, *arguments: Any) -> Any:
        def compute(name: str = name, arguments: tuple[Any, ...] = arguments) -> Any:
            below = keys.remove(keys.highestPriorityTypeId())
            with torch_private.below_autograd():
                return getattr(torch.ops.roiops, name).default.redispatch(below, *arguments)

        if any(
            forward_ad.unpack_dual(each).tangent is not None for each in signature.tensors(arguments, sources)
        ):
            raise NotImplementedError(f"roiops.{name} has no forward-mode derivative")
        return gradient(compute, *arguments) if gradient and needs_grad(arguments) else compute()

    _LIBRARY.impl(name, on_device, "CompositeExplicitAutograd")
    _LIBRARY.impl(
        name, on_autograd if gradient else torch.library.fallthrough_kernel, "Autograd", with_keyset=True
    )
    torch.library.register_fake(op, outputs, lib=_LIBRARY)
    batching = batching or partial(transforms.vmap_by_loop, op)
    torch.library.register_vmap(op, batching, lib=_LIBRARY)
    _LIBRARY.impl(name, partial(transforms.in_legacy_vmap, batching), "Batched")
    if mode := torch_private.FunctionalMode:
        torch.library.register_torch_dispatch(op, mode, partial(_functionalize, name), lib=_LIBRARY)
    return call


@torch_private.hidden_from_dynamo
def _run(first: Tensor, name: str, arguments: tuple[Any, ...]) -> Any:
    if not native.uses_cuda(first):
        return _KERNELS[name](*arguments)
    with native.device_guard(first):
        return _KERNELS[name](*arguments)


@torch_private.hidden_from_dynamo
def _can_skip_dispatcher(tensors: list[Tensor]) -> bool:
    idle = torch_private.dispatcher_is_idle() and not has_torch_function(tensors)
    return idle and native.core.have_readable_data(tensors)


def _functionalize(name: str, mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """The ONNX exporter functionalizes every graph, however it was captured, so ops become nodes here."""
    if not torch.onnx.is_in_onnx_export():
        return mode.__torch_dispatch__(op, types, args, kwargs)
    if name not in ONNX_FORMS:
        raise NotImplementedError(f"roiops.{name} has no form in standard ONNX nodes")
    with mode:
        return ONNX_FORMS[name](*args, **kwargs)
