"""The softmax focal loss. The backward function writes each loss's derivative, which mmcv then scales."""

import torch
from torch import Tensor

from roiops._adapters.mmcv.conventions import working


def _is_target(scores: Tensor, target: Tensor) -> Tensor:
    return target[:, None] == torch.arange(scores.shape[1], device=scores.device)


def _weighted(values: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    """A whole row has the weight of its target's class."""
    return values * weight.detach().index_select(0, target)[:, None] if weight.numel() else values


def _chances(softmax: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Of the target and of any other class, kept above 0 for logarithms and negative powers."""
    hit, tiny = working(softmax.gather(1, target.clamp(min=0)[:, None])), torch.finfo(torch.float32).tiny
    return hit.clamp(min=tiny), (1 - hit).clamp(min=tiny)


def softmax_focal_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    """`input` holds probabilities. A row with a negative target has no loss."""
    hit, miss = _chances(input, target)
    losses = _weighted(-alpha * miss**gamma * hit.log(), target.clamp(min=0), weight)
    output.copy_(losses[:, 0].masked_fill(target < 0, 0))


def softmax_focal_loss_backward(
    input: Tensor,
    target: Tensor,
    weight: Tensor,
    buff: Tensor,
    grad_input: Tensor,
    gamma: float,
    alpha: float,
) -> None:
    """The derivative is by the logits."""
    hit, miss = _chances(input, target)
    slopes = alpha * (gamma * miss ** (gamma - 1) * hit * hit.log() - miss**gamma)
    slopes = _weighted(slopes, target.clamp(min=0), weight).masked_fill(target[:, None] < 0, 0)
    grad_input.copy_(slopes * (_is_target(input, target).to(slopes.dtype) - working(input)))
