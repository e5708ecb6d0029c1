"""A copy of a model that runs faster and cannot be trained, by the rewrites that inference engines make."""

import copy
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from detector.model.rcnn import RCNN


@torch.no_grad()
def fused(model: RCNN) -> RCNN:
    """A model on the CPU with its batch norm folded in, and its layers handed straight to oneDNN.

    timm's networks share no structure, so a trial run shows which convolution feeds which batch norm. If the
    copy then gives other features, or the model is on a GPU, the model is returned as it is.
    """
    if not (next(model.parameters()).is_cpu and torch.backends.mkldnn.is_available()):
        return model
    twin = copy.deepcopy(model).eval()
    noise = torch.rand(3, 96, 96, generator=torch.Generator().manual_seed(0))
    trial = model.batch([noise], resize=False)
    with suppress(AssertionError, RuntimeError):
        expected = _fold_batch_norms(twin, trial)
        for layer in twin.modules():
            _use_onednn(layer)
        torch.testing.assert_close(twin.features(*trial), expected, rtol=1e-3, atol=1e-3)
        return twin
    return model


def _fold_batch_norms(model: RCNN, trial: tuple[Tensor, Tensor]) -> Any:
    """Fold each batch norm into the convolution whose output it reads. Returns the features from before."""
    makers: dict[Tensor, nn.Conv2d] = {}
    sources: dict[Any, nn.Conv2d | None] = {}

    def note(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if isinstance(layer, nn.Conv2d):
            makers[output] = layer
        elif isinstance(layer, nn.BatchNorm2d):
            sources[layer] = makers.get(inputs[0])

    with ExitStack() as hooks:
        for layer in model.modules():
            hooks.enter_context(layer.register_forward_hook(note))
        features = model.features(*trial)
    for norm, conv in sources.items():
        if conv is not None and norm.track_running_stats:
            statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
            norm.forward = getattr(norm, "act", nn.Identity()).forward  # timm's may include an activation
    return features


def _use_onednn(layer: Any) -> None:
    """torch reorders a convolution's weights on every call, and its matrix products are slow on AMD CPUs."""
    ops = torch.ops.mkldnn
    if (kind := type(layer)) is nn.Linear:
        layer.forward = lambda input: ops._linear_pointwise(input, layer.weight, layer.bias, "none", [], "")
    elif kind is nn.Conv2d and layer.padding_mode == "zeros" and not isinstance(layer.padding, str):
        shape = layer.padding, layer.stride, layer.dilation, layer.groups
        weight = ops._reorder_convolution_weight(layer.weight, *shape)
        layer.forward = lambda input: ops._convolution_pointwise(
            input, weight, layer.bias, *shape, "none", [], ""
        )
