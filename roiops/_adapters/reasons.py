"""Why a call went to the original. Each reason completes the sentence "... because"."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from roiops._adapters import serving
from roiops._runtime import checks


def of_mode(eager: bool) -> str:
    """Why no call can be served now, or an empty text. An `eager` replacement only runs op by op."""
    if serving.is_recording():
        return "it was being traced" if torch.jit.is_tracing() else "it was being exported"
    if eager and not serving.is_eager():
        return "it ran under torch.compile, torch.func or forward-mode autograd"
    return ""


def of_tensors(values: Iterable[Any]) -> str:
    """Why we take no call with these arguments, or an empty text. It looks into lists and dicts."""
    for value in values:
        if isinstance(value, (list, tuple, dict)):
            if reason := of_tensors(value.values() if isinstance(value, dict) else value):
                return reason
        elif isinstance(value, Tensor) and not serving.plain(value):
            if not checks.is_plain(value):
                return f"a tensor is a {type(value).__name__}"
            if value.is_quantized:
                return "a tensor is quantized"
            if value.is_cuda:
                return f"this build has no kernels that run on {value.device} (see `python -m roiops`)"
            return f"a tensor is on the device {value.device.type}"
    return ""
