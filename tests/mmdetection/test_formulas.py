"""The ops that are made of torch's. mmcv's models reach several only on CUDA, so these call them directly."""

import pytest
import torch
from mmcv import ops
from mmcv.ops.sync_bn import SyncBatchNormFunction
from torch.nn.functional import batch_norm, cross_entropy, one_hot
from torch.testing import assert_close
from torchvision.ops import sigmoid_focal_loss

from tests.mmdetection.helpers import doubles, with_gradients


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize(("gamma", "weighted"), [(2.0, False), (0.0, False), (0.5, True)])
def test_sigmoid_focal_loss(device, gamma, weighted, reduction):
    logits, weight = 4 * doubles(40, 5), doubles(5).abs() if weighted else None
    target = torch.randint(5 if weighted else 6, (40,))  # 5 is the background

    def expected(x):
        losses = sigmoid_focal_loss(x, one_hot(target, 6)[:, :5].double(), 0.3, gamma)
        losses = losses * weight[target, None] if weighted else losses
        return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / 40}[reduction]

    found = with_gradients(lambda x: ops.sigmoid_focal_loss(x, target, gamma, 0.3, weight, reduction), logits)
    assert_close(found, with_gradients(expected, logits))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_sigmoid_focal_loss_of_huge_logits(device, dtype):
    logits, target = torch.tensor([[200.0, 200], [-200, -200]], dtype=dtype), torch.tensor([0, 0])
    losses = ops.sigmoid_focal_loss(logits.requires_grad_(), target, 2.0, 0.25, None, "none")
    losses.sum().backward()
    assert losses.dtype == dtype and losses.tolist() == [[0, 150], [50, 0]]
    assert logits.grad.tolist() == [[0, 0.75], [-0.25, 0]]


@pytest.mark.parametrize(("gamma", "weighted"), [(2.0, False), (0.0, False), (0.5, True)])
def test_softmax_focal_loss(device, gamma, weighted):
    logits, weight, target = (
        2 * doubles(40, 5),
        doubles(5).abs() if weighted else None,
        torch.randint(-1, 5, (40,)),
    )

    def expected(x):
        kept = target >= 0
        entropy = cross_entropy(x[kept], target[kept], reduction="none")
        losses = 0.3 * (1 - (-entropy).exp()) ** gamma * entropy
        return (losses * weight[target[kept]] if weighted else losses).sum() / 40

    found = with_gradients(lambda x: ops.softmax_focal_loss(x, target, gamma, 0.3, weight, "mean"), logits)
    assert_close(found, with_gradients(expected, logits))


@pytest.mark.parametrize(("kernel", "padding"), [(1, 0), (3, 1), ((3, 5), (1, 2))])
def test_masked_convolution(device, kernel, padding):
    layer, x, mask = (
        ops.MaskedConv2d(3, 4, kernel, padding=padding),
        torch.randn(1, 3, 6, 7),
        torch.randn(1, 6, 7),
    )
    assert_close(layer(x, mask), layer(x) * (mask > 0))


@pytest.mark.parametrize("mode", ["default", "N"])
@pytest.mark.parametrize(("images", "dtype"), [(3, torch.float32), (3, torch.float16), (0, torch.float32)])
def test_synchronised_batch_norm_in_one_process(device, images, dtype, mode):
    inputs = (2 + torch.randn(images, 4, 5, 2)).to(dtype), torch.randn(4), torch.randn(4)
    ours = torch.rand(2, 4)
    theirs = ours.clone()

    def normalise(x, weight, bias):
        return SyncBatchNormFunction.apply(x, *ours, weight, bias, 0.1, 1e-3, None, 1, mode)

    def expected(x, weight, bias):
        return batch_norm(x.float(), *theirs, weight, bias, True, 0.1, 1e-3).to(dtype)

    assert_close(with_gradients(normalise, *inputs), with_gradients(expected, *inputs))
    assert_close(ours, theirs)
