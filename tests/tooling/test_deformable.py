"""The deformable ops under each tool. TorchScript, FX and torch.func also run on their sample calls."""

import io

import pytest
import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.fx import symbolic_trace

import roiops
from tests.ops.deformable.helpers import assert_within_rounding, attention_inputs, convolution_inputs
from tests.ops.helpers import assert_near, assert_same, moved, natively, spoiled, whole_numbers
from tests.tooling.test_compile import fresh_compiler  # noqa: F401
from tests.tooling.test_modules import pickled

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")


class Deformable(nn.Module):
    """Its first level has the size of `features`, so that a list of shapes holds dynamic sizes."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.modulated = roiops.DeformConv2d(4, 6, 3, padding=1, groups=2)
        self.plain = roiops.DeformConv2d(4, 3, (1, 3), (2, 1), (0, 2), (1, 2), bias=False)

    def forward(
        self,
        features: Tensor,
        offset: Tensor,
        mask: Tensor,
        value: Tensor,
        locations: Tensor,
        weights: Tensor,
        shapes: Tensor,
    ):
        listed = [(features.shape[2], features.shape[3]), (3, 2)]
        flat_locations, flat_weights = locations.flatten(3, 4), weights.flatten(3)
        return (
            self.modulated(features, offset, mask),
            self.plain(features, offset[:, :6, ::2]),
            roiops.ms_deform_attn(value, listed, locations, weights),
            roiops.ms_deform_attn(value, shapes, flat_locations, flat_weights, [1, 5]),
            roiops.ms_deform_attn(value, shapes, flat_locations, flat_weights, [4, 2], True),
        )


def inputs(images, height, width, queries):
    features, offset, _, _, mask = convolution_inputs(size=(height, width), heads=2, images=images)
    shapes = [(height, width), (3, 2)]
    return features, offset, mask, *attention_inputs(shapes, (2, 3), images, queries), torch.tensor(shapes)


FIRST, *LATER = inputs(5, 7, 9, 11), inputs(3, 12, 6, 8), inputs(2, 5, 14, 30)
_MAPS, _POINTS = dict.fromkeys([0, 2, 3], Dim.DYNAMIC), dict.fromkeys([0, 1], Dim.DYNAMIC)
DYNAMIC = (*[_MAPS] * 3, *[_POINTS] * 3, None)


def with_gradients(model, arguments, device):
    *sources, shapes = moved(arguments, device)
    outputs = model(*(each.requires_grad_() for each in sources), shapes)
    grads = [whole_numbers(*each.shape, reach=2).to(each) for each in outputs]
    return [*outputs, *torch.autograd.grad(outputs, [*sources, *model.parameters()], grads)]


@natively
def test_one_inductor_graph_serves_every_size_forward_and_backward(each_device):
    model = Deformable().to(each_device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for arguments in [FIRST, *LATER]:
        with torch.compiler.set_stance("default" if arguments is FIRST else "fail_on_recompile"):
            found = with_gradients(compiled, arguments, each_device)
        assert_within_rounding(found, with_gradients(model, arguments, each_device))


@natively
def test_a_compiled_convolution_follows_autocast(each_device):
    module, arguments = Deformable().modulated.to(each_device), moved(FIRST[:3], each_device)
    with torch.autocast(each_device.type, torch.bfloat16):
        found = torch.compile(module, fullgraph=True, backend="aot_eager")(*arguments)
        assert_same(found, module(*arguments))
    assert found.dtype == torch.bfloat16


def _reloaded(tool, saved):
    tool.save(saved, file := io.BytesIO())
    file.seek(0)
    return tool.load(file)


def _exported(model, strict):
    return _reloaded(
        torch.export, torch.export.export(model, FIRST, dynamic_shapes=DYNAMIC, strict=strict)
    ).module()


CONVERSIONS = {
    "exported": lambda model: _exported(model, strict=False),
    "exported strictly": lambda model: _exported(model, strict=True),
    "scripted": lambda model: _reloaded(torch.jit, torch.jit.script(model)),
    "traced": lambda model: _reloaded(torch.jit, torch.jit.trace(model, FIRST)),
    "fx": lambda model: pickled(symbolic_trace(model)),
    "pickled": pickled,
}


@pytest.mark.parametrize("name", CONVERSIONS)
def test_a_saved_model_serves_every_size(name):
    model = Deformable()
    converted = CONVERSIONS[name](model)
    for arguments in [FIRST, *LATER]:
        assert_same(converted(*arguments), model(*arguments))


def test_onnx_graphs_serve_every_size_and_ignore_points_that_are_not_finite():
    from tests.tooling.test_onnx import Exported  # which skips without onnxruntime

    model = Deformable().eval().requires_grad_(False)
    exported = Exported(model, FIRST, dynamic_shapes=DYNAMIC)
    assert "GridSample" in exported.nodes
    odd = [spoiled(each) if place in (1, 4) else each for place, each in enumerate(FIRST)]
    for arguments in [FIRST, *LATER, odd]:
        assert_near(exported(*arguments), model(*arguments), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("opset", "dtype"), [(19, torch.float64), (20, torch.float16)], ids=str)
def test_onnx_at_other_opsets_and_dtypes(opset, dtype):
    from tests.tooling.test_onnx import export_function

    def both(value, locations, weights, *convolved):
        return roiops.ms_deform_attn(value, [(3, 4)], locations, weights), roiops.deform_conv2d(
            *convolved, padding=1
        )

    arguments = [each.to(dtype) for each in attention_inputs([(3, 4)], (1, 2)) + convolution_inputs()[:3]]
    found = export_function(both, *arguments, opset=opset)(*arguments)
    assert_within_rounding(found, both(*arguments), torch.float32)
