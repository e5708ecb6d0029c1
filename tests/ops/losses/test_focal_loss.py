"""The kernels behind mmcv's sigmoid focal loss."""

import math

import pytest
import torch
from torch.nn.functional import logsigmoid
from torchvision.ops import sigmoid_focal_loss

from roiops._adapters.mmcv.ext.focal_loss import sigmoid_focal_loss_backward, sigmoid_focal_loss_forward
from tests import backends
from tests.ops.helpers import (
    FLOATS,
    INF,
    NAN,
    allocations,
    assert_near,
    assert_refuses,
    assert_same,
    assert_threads_change_nothing,
    each_dtype,
    each_refusal,
    misaligned,
    moved,
    normal,
    on,
    seeded,
    spaced,
    with_gradient,
)

NONE = torch.empty(0)


def focal(logits, labels, weights=NONE, gamma=2.0, alpha=0.25, view=torch.clone):
    """The losses and their derivatives."""
    found = [view(torch.full_like(logits, NAN)) for _ in range(2)]
    for fill, out in zip((sigmoid_focal_loss_forward, sigmoid_focal_loss_backward), found, strict=True):
        fill(logits, labels, weights, out, gamma, alpha)
    return found


def expected(logits, labels, weights=NONE, gamma=2.0, alpha=0.25):
    positive = labels[:, None] == torch.arange(logits.shape[1])

    def losses(logits):
        right = torch.where(positive, logits, -logits)
        shares = torch.where(positive, logits.new_tensor(alpha), 1 - alpha)
        found = -shares * (gamma * logsigmoid(-right)).exp() * logsigmoid(right)
        return found * weights[labels, None] if len(weights) else found

    return [x.to(logits.dtype) for x in with_gradient(losses, logits.double(), grad=torch.ones(logits.shape))]


def labels_below(count, rows):
    return torch.randint(count, (rows,), generator=seeded(1))


def assert_within_ulps(found, wanted, ulps):
    info = torch.finfo(wanted[0].dtype)
    assert_near(found, wanted, rtol=ulps * info.eps, atol=info.tiny)


def test_a_logit_of_zero(device):
    losses, slopes = focal(torch.zeros(2, 2, device=device), torch.tensor([1, 2], device=device))
    assert_near(losses, torch.tensor([[3.0, 1], [3, 3]]) / 16 * math.log(2))
    assert_near(slopes, torch.tensor([[3.0, -1], [3, 3]]) / 16 * (0.5 + math.log(2)))


def test_it_is_torchvisions_loss(each_device):
    logits, labels = 3 * normal(50, 7, dtype=torch.float64), labels_below(8, 50)
    targets = torch.eye(8, dtype=torch.float64)[labels, :7]
    wanted = with_gradient(sigmoid_focal_loss, logits, targets, 0.3, 1.5, grad=torch.ones(50, 7))
    assert_near(focal(*moved([logits, labels], each_device), gamma=1.5, alpha=0.3), wanted)


@each_dtype(FLOATS)
def test_any_gamma_is_exact_from_tiny_logits_to_large_ones(device, dtype):
    sizes = torch.logspace(-6, 1.4, 200)
    logits, labels = torch.cat([sizes, -sizes]).repeat(2, 1).T.contiguous().to(dtype), torch.zeros(400).long()
    for gamma in (2.0, 0.0, 0.5, 1.0, 3.0, -0.2):
        found = focal(*moved([logits, labels], device), gamma=gamma)
        # A general power goes through a logarithm, whose error the exponent multiplies.
        ulps = 1 if dtype.itemsize == 2 else 8 + 25 * abs(gamma)
        assert_within_ulps(found, expected(logits, labels, gamma=gamma), ulps)


@each_dtype(FLOATS)
@pytest.mark.parametrize("gamma", [0.0, 1.5, 2.0])
def test_huge_logits_do_not_saturate_and_nan_stays_in_its_place(device, dtype, gamma):
    logits = torch.tensor([1024, -1024, INF, -INF, NAN], dtype=dtype).repeat(2, 1).T
    losses, slopes = focal(logits.to(device), torch.zeros(5, dtype=torch.int64, device=device), gamma=gamma)
    assert_same(losses, logits.new_tensor([[0, 768], [256, 0], [0, INF], [INF, 0], [NAN, NAN]]))
    assert_same(slopes, logits.new_tensor([[0, 0.75], [-0.25, 0]] * 2 + [[NAN, NAN]]))


@pytest.mark.parametrize(
    ("rows", "classes"), [(1, 1), (2100, 1), (701, 3), (30, 80), (3, 1500), (0, 4), (4, 0)]
)
def test_rows_of_any_length_have_their_own_label_and_weight(device, rows, classes):
    labels, weights = labels_below(classes + 1, rows), normal(classes + 1, seed=2)
    for dtype in (torch.float16, torch.float32):
        for given in (NONE, weights, weights.half()):
            arguments = [normal(rows, classes, dtype=dtype), labels, given]
            assert_within_ulps(focal(*moved(arguments, device)), expected(*arguments), 8)


def test_every_device_gives_the_same_bits(device):
    arguments = [8 * normal(300, 7), labels_below(8, 300)]
    for gamma in (2.0, 1.5):
        with backends.natively():
            wanted = focal(*arguments, gamma=gamma)
        assert_same(focal(*moved(arguments, device), gamma=gamma), wanted)


def test_a_label_that_is_no_class_is_background(device):
    logits, labels = normal(1, 3).expand(5, 3), torch.tensor([3, -1, 2**32, 2**63 - 1, -(2**63)])
    for found in focal(*moved([logits, labels], device)):
        assert_same(found, found[:1].expand(5, 3))


@on("cpu", "emulated", fixture="device_backend")
@pytest.mark.parametrize("label", [3, -1, 2**32])
def test_a_label_without_a_weight_is_refused(each_device, label):
    with pytest.raises((IndexError, RuntimeError), match="target must index"):
        focal(normal(2, 3), torch.tensor([0, label]), torch.ones(3))


@pytest.mark.parametrize("view", [spaced, misaligned])
def test_every_tensor_may_be_a_view(device, view):
    arguments = moved([normal(9, 5), labels_below(5, 9), normal(5)], device)
    assert_same(focal(*map(view, arguments), view=view), focal(*arguments))


@on("cpu")
def test_threads_change_nothing(backend):
    arguments = normal(9001, 15), labels_below(15, 9001), normal(15)
    assert_threads_change_nothing(lambda: focal(*arguments))


@on("cpu", fixture="device_backend")
def test_nothing_is_allocated(device_backend):
    arguments = normal(90, 15).half(), labels_below(15, 90), normal(15).half(), torch.empty(90, 15).half()
    with allocations() as sizes:
        sigmoid_focal_loss_forward(*arguments, 2.0, 0.25)
        sigmoid_focal_loss_backward(*arguments, 2.0, 0.25)
    assert sizes == []


@each_refusal(
    [
        ({"input": normal(6)}, ValueError, r"input must be \[N, C\]"),
        ({"input": torch.zeros(2, 3).long()}, TypeError, "input must be float16"),
        ({"target": torch.zeros(3).long()}, ValueError, r"target must be \[2\]"),
        ({"target": torch.zeros(2)}, TypeError, "target must hold integers"),
        ({"weight": torch.ones(3, 1)}, ValueError, r"weight must be \[C\]"),
        ({"output": torch.ones(2, 2)}, ValueError, r"output must be \[2, 3\]"),
    ]
)
def test_refusals(changes, error, message):
    tensors = {"input": normal(2, 3), "target": torch.tensor([0, 1]), "weight": NONE, "output": normal(2, 3)}
    assert_refuses(sigmoid_focal_loss_forward, tensors | {"gamma": 2, "alpha": 0.5}, changes, error, message)
