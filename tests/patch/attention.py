"""For the tests of every library's deformable attention."""

import warnings

import pytest
import torch

import roiops
from tests.patch.helpers import assert_near
from tests.patch.replacing import outcomes

SHAPES, STARTS, CELLS = [(5, 7), (3, 2)], [0, 35], 41


def attention_inputs(merged=False, device="cpu"):
    """Value, locations and weights. If `merged`, the levels and their 3 points each are one axis."""
    torch.manual_seed(0)
    points = (2, 9, 2, 6) if merged else (2, 9, 2, 2, 3)
    found = torch.randn(2, CELLS, 2, 4), torch.rand(*points, 2) * 1.4 - 0.2, torch.rand(points)
    return [each.to(device) for each in found]


def with_gradients(call, inputs, parameters=()):
    leaves = [each.detach().requires_grad_() for each in inputs]
    out = call(*leaves)
    return [out, *torch.autograd.grad(out.float().cos().sum(), [*leaves, *parameters], allow_unused=True)]


def stir(model):
    """A fresh layer samples at cell centres, where the slope depends on how the position was rounded."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "sampling_offsets" in name or "attention_weights" in name:
                parameter += 0.1 * torch.randn_like(parameter)
    return model


def compare(call, *rows, tolerance=1e-4):
    """`call` gives the same tensors under the patch, where these rows serve and no other passes a call on."""
    expected = call()
    with warnings.catch_warnings(), roiops.patch(), outcomes() as found:
        warnings.filterwarnings("error", "roiops")
        actual = call()
    assert set(rows) <= found.served and not found.passed
    for ours, theirs in zip(actual, expected, strict=True):
        if ours is not None or theirs is not None:
            assert_near(ours, theirs, tolerance)
    return actual


class Wrapped(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, value, locations, weights):
        return self.call(value, locations, weights)


def run_onnx(stored, inputs):
    session = pytest.importorskip("onnxruntime").InferenceSession(stored)
    feed = {given.name: each.numpy() for given, each in zip(session.get_inputs(), inputs, strict=True)}
    return torch.from_numpy(session.run(None, feed)[0])
