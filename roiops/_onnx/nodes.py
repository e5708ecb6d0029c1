"""The building blocks of the ONNX forms."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from roiops._runtime.registry import ONNX_FORMS, Function


def onnx_form(function: Function) -> Function:
    """Makes `function` the form of the op of its name. It gets that op's arguments, with fake tensors."""
    ONNX_FORMS[function.__name__] = function
    return function


def node(name: str, *inputs: Tensor, shape: Sequence[Any], dtype: torch.dtype, **attributes: Any) -> Tensor:
    return torch.onnx.ops.symbolic(name, inputs, attributes, dtype=dtype, shape=shape)


def ranking(values: Tensor, count: int, largest: bool) -> Tensor:
    """The indices that sort `count` values. TopK puts the lower index first on ties."""
    return torch.onnx.ops.symbolic_multi_out(
        "TopK",
        (values, values.new_full((1,), count, dtype=torch.int64)),
        {"largest": int(largest)},
        dtypes=(values.dtype, torch.int64),
        shapes=((count,), (count,)),
    )[1]


def constant(value: float, like: Tensor) -> Tensor | float:
    """The exporter rounds Python floats to float32, but keeps integers and powers of two."""
    if like.dtype != torch.float64 or math.isinf(value):
        return value
    fraction, exponent = math.frexp(value)
    return like.new_full((1,), int(fraction * 2**53), dtype=torch.int64).double() * 2.0**-53 * 2.0**exponent
