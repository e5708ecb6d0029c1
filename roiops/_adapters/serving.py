"""Which calls an adapter takes, and how small values reach the device."""

import warnings
from typing import Any

import torch
from torch import Tensor

from roiops._runtime import checks, native, torch_private

_told: set[str] = set()


@torch_private.constant_to_dynamo
@torch_private.hidden_from_dynamo
def serves_gpu(index: int) -> bool:
    """Whether our kernels can run on this GPU. If they cannot, the user is told why, once."""
    problem = native.gpu_problem(index)
    if problem and problem not in _told:
        _told.add(problem)
        warnings.warn(
            f"{problem} On this GPU each patched library runs its own ops, and compiled ops that "
            "it lacks run on the CPU.",
            RuntimeWarning,
            stacklevel=1,
        )
    return not problem


def on_our_devices(*tensors: Tensor) -> bool:
    for tensor in tensors:
        if not (tensor.is_cpu or (tensor.is_cuda and serves_gpu(tensor.device.index))) or tensor.is_quantized:
            return False
    return True


def plain(*values: Any) -> bool:
    """Whether these are ordinary tensors on our devices."""
    return all(map(checks.is_plain, values)) and on_our_devices(*values)


def together(*values: Any) -> bool:
    """Whether these are one or more ordinary tensors on one of our devices."""
    return plain(*values) and len({tensor.device for tensor in values}) == 1


def are_boxes(*values: Any) -> bool:
    return together(*values) and all(each.shape[1:] == (4,) and each.is_floating_point() for each in values)


def needs_grad(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def is_recording() -> bool:
    """Whether a graph is being recorded to be saved. It should load without roiops."""
    return torch.jit.is_tracing() or torch_private.is_exporting()


def is_eager() -> bool:
    """Whether this runs op by op: not compiled, nor transformed by torch.func."""
    return not (torch.compiler.is_compiling() or torch_private.is_transformed())


def upload(values: Any, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Unlike `torch.tensor(values, device=device)`, this does not wait for the device to finish its work."""
    host = torch.as_tensor(values, dtype=dtype, device="cpu")
    return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)
