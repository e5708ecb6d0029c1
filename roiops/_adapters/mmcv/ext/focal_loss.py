"""The sigmoid focal loss. The backward function writes each loss's derivative, which mmcv then scales."""

import torch
from torch import Tensor

from roiops._runtime import checks, native, torch_private


def sigmoid_focal_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    _fill(output, input, target, weight, gamma, alpha, derivative=False)


def sigmoid_focal_loss_backward(
    input: Tensor, target: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    _fill(grad_input, input, target, weight, gamma, alpha, derivative=True)


def _check(out: Tensor, input: Tensor, target: Tensor, weight: Tensor | None) -> None:
    checks.check_shape("input", input, ["N", "C"])
    checks.check_floats("input", input)
    checks.check_at_most("the classes of input", input.shape[1], native.core.max_focal_classes)
    for name, tensor, shape in (
        ("target", target, input.shape[:1]),
        ("weight", weight, ["C"]),
        ("output", out, input.shape),
    ):
        if tensor is not None:
            checks.check_shape(name, tensor, shape)
            checks.check_same_device(name, tensor, "input", input)
            checks.check_storage(tensor)
    checks.check_storage(input)
    if target.is_floating_point():
        raise TypeError(f"target must hold integers, got {target.dtype}")


@torch_private.hidden_from_dynamo
def _fill(
    out: Tensor, input: Tensor, target: Tensor, weight: Tensor, gamma: float, alpha: float, derivative: bool
) -> None:
    """A whole row has the weight of its target's class. An empty `weight` stands for none."""
    weights = weight if weight.numel() else None
    _check(out, input, target, weights)
    if not input.numel():
        return
    if weights is not None:
        weights = native.dense(
            weight, input.dtype if weight.dtype is input.dtype else native.work_dtype(input)
        )
    found = out if out.dtype is input.dtype and out.is_contiguous() else input.new_empty(input.shape)
    with native.device_guard(input):
        native.core.sigmoid_focal_loss(
            logits=input.resolve_neg().contiguous(),
            labels=native.dense(target, torch.int64),
            weights=weights,
            gamma=gamma,
            alpha=alpha,
            derivative=derivative,
            out=found,
        )
    if found is not out:
        out.copy_(found)
