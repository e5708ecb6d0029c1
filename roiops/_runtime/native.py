"""The compiled core, and the dtypes, layouts and devices that it takes."""

from contextlib import AbstractContextManager, nullcontext

import torch  # before the core, so that both use torch's OpenMP pool
from torch import Tensor, float32, float64

from roiops._runtime import gpus

try:
    import roiops._core as core
except ModuleNotFoundError as error:
    raise ImportError("roiops is not built for this Python: run `pip install .` in its checkout") from error

FLOATS = frozenset([torch.float16, torch.bfloat16, float32, float64])
_gpu_problems: dict[int, str | None] = {}


def work_dtype(*tensors: Tensor) -> torch.dtype:
    """The dtype in which coordinates and sums are computed for these tensors."""
    for tensor in tensors:
        if tensor.dtype is float64:
            return float64
    return float32


def dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor` as contiguous `dtype`, copied only if need be."""
    return (tensor if tensor.dtype is dtype else tensor.to(dtype)).contiguous()


def gpu_problem(index: int) -> str | None:
    """Why our kernels cannot run on this GPU, with the remedy. It is false unless they are known not to."""
    if (problem := _gpu_problems.get(index)) is None:
        problem = _gpu_problems[index] = gpus.diagnose(core.cuda, index)
    return problem


def uses_cuda(tensor: Tensor) -> bool:
    return not tensor.is_cpu


def device_guard(tensor: Tensor) -> AbstractContextManager[object]:
    """Surrounds the kernels for this tensor's device. Raises if there are none."""
    if tensor.is_cpu:
        return nullcontext()
    if not tensor.is_cuda:
        raise ValueError(f"roiops needs tensors on the CPU or on CUDA, got one on {tensor.device}")
    device = tensor.device
    if problem := gpu_problem(device.index):
        raise RuntimeError(f"got a tensor on {device}, but {problem}")
    # The core's CUDA runtime follows the thread's context. torch's guard sets and restores it; unlike
    # cudaSetDevice, it creates no context on the device that it returns to.
    return torch.cuda.device(device)
