"""The steps of `MMSyncBN`, between which mmcv averages over the processes. Maps are `[N, C, cells]`."""

from torch import Tensor

from roiops._adapters.mmcv.conventions import working


def sync_bn_forward_mean(input: Tensor, mean: Tensor) -> None:
    mean.copy_(working(input).mean(dim=(0, 2)))


def sync_bn_forward_var(input: Tensor, mean: Tensor, var: Tensor) -> None:
    var.copy_((working(input) - mean[:, None]).square_().mean(dim=(0, 2)))


def sync_bn_forward_output(
    input: Tensor, mean: Tensor, var: Tensor, weight: Tensor, bias: Tensor,
    running_mean: Tensor, running_var: Tensor, norm: Tensor, std: Tensor, output: Tensor,
    eps: float, momentum: float, group_size: int,
) -> None:  # fmt: skip
    std.copy_((var + eps).sqrt())
    norm.copy_((working(input) - mean[:, None]) / std[:, None])
    output.copy_(norm * weight.detach()[:, None] + bias.detach()[:, None])
    count = input.shape[0] * input.shape[2] * group_size
    running_mean.lerp_(mean, momentum)
    running_var.lerp_(var * (count / (count - 1)) if count > 1 else var, momentum)


def sync_bn_backward_param(grad_output: Tensor, norm: Tensor, grad_weight: Tensor, grad_bias: Tensor) -> None:
    grad = working(grad_output)
    grad_weight.copy_((grad * norm).sum(dim=(0, 2)))
    grad_bias.copy_(grad.sum(dim=(0, 2)))


def sync_bn_backward_data(
    grad_output: Tensor, weight: Tensor, grad_weight: Tensor, grad_bias: Tensor, norm: Tensor, std: Tensor,
    grad_input: Tensor,
) -> None:  # fmt: skip
    shared = (grad_weight[:, None] * norm + grad_bias[:, None]) / (norm.shape[0] * norm.shape[2])
    grad_input.copy_((working(grad_output) - shared) * (weight.detach() / std)[:, None])
