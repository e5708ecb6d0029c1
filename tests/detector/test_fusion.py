"""The faster copy of a model that `rcnn detect` runs."""

from dataclasses import replace

import pytest
import torch

from detector.predict.fusion import fused

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


def with_statistics(model):
    for norm in model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            for values in (norm.running_mean, norm.running_var, norm.weight.data, norm.bias.data):
                values.uniform_(0.5, 1.5)
    return model.eval()


@torch.no_grad()
def outputs(model):
    features = model.features(*model.batch([torch.linspace(0, 9, 3 * 70 * 130).view(3, 70, 130) % 1]))
    return features, model.rpn(features)


@pytest.mark.parametrize("trunk", ["test_resnet", "test_efficientnet", "test_convnext"])
def test_the_copy_gives_the_same_values_without_batch_norm(model, monkeypatch, trunk):
    model = with_statistics(type(model)(replace(model.config, trunk=trunk)))
    expected, twin = outputs(model), fused(model)
    assert twin is not model
    torch.testing.assert_close(outputs(model), expected, rtol=0, atol=0)
    monkeypatch.delattr(torch.nn.functional, "batch_norm")
    torch.testing.assert_close(outputs(twin), expected, rtol=1e-4, atol=1e-4)


def test_a_network_that_folding_would_change_is_left_alone(model):
    """Here a convolution's output also goes round its batch norm."""
    model.trunk.body.bn1.register_forward_hook(lambda _, given, normalised: given[0] + normalised)
    assert fused(with_statistics(model)) is model
