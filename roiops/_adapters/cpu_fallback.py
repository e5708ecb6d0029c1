"""Where we stand in for a compiled module, a GPU that our kernels cannot use has no other op to run."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from roiops._adapters import serving
from roiops._runtime.transforms import each_tensor


def with_cpu_fallback(ours: Callable[..., Any]) -> Callable[..., Any]:
    """`ours`, which runs on copies on the CPU if its tensors are on such a GPU."""

    @functools.wraps(ours)
    def call(*arguments: Any, **options: Any) -> Any:
        for value in (*arguments, *options.values()):
            if isinstance(value, Tensor) and value.is_cuda and not serving.serves_gpu(value.device.index):
                return on_cpu(ours, value.device, arguments, options)
        return ours(*arguments, **options)

    return call


def on_cpu(
    ours: Callable[..., Any], device: torch.device, arguments: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    """Compiled ops fill some of their arguments. Only those that changed are copied back."""
    copies = []

    def download(tensor: Tensor) -> Tensor:
        host = tensor.detach().to("cpu", copy=True)
        copies.append((tensor, host, host.clone()))
        return host

    result = ours(*each_tensor(download, arguments), **each_tensor(download, options))
    with torch.no_grad():
        for tensor, after, before in copies:
            if not torch.allclose(after, before, rtol=0, atol=0, equal_nan=True):
                tensor.copy_(after)
    return each_tensor(lambda tensor: tensor.to(device), result)
