"""Ultralytics, rfdetr and GroundingDINO, where they are installed, and research code's compiled modules."""

import io
import sys
from importlib import import_module
from importlib.machinery import EXTENSION_SUFFIXES
from types import ModuleType

import pytest
import torch

import roiops
from roiops._adapters import DETRS
from tests.patch import replacing
from tests.patch.attention import (
    CELLS,
    SHAPES,
    STARTS,
    Wrapped,
    attention_inputs,
    compare,
    run_onnx,
    stir,
    with_gradients,
)
from tests.patch.helpers import assert_near

GROUNDING_DINO = "groundingdino.models.GroundingDINO.ms_deform_attn"
LIBRARIES = {
    "ultralytics": ("ultralytics.nn.modules.transformer", "multi_scale_deformable_attn_pytorch"),
    "rfdetr": ("rfdetr.models.ops.modules.ms_deform_attn", "MSDeformAttn.forward"),
    "groundingdino": (GROUNDING_DINO, "multi_scale_deformable_attn_pytorch"),
}
each_library = pytest.mark.parametrize("library", LIBRARIES)


def layer_of(library, columns=4):
    """The library's attention layer, a call of it on queries, reference points and cells, and those."""
    module = pytest.importorskip(LIBRARIES[library][0])
    torch.manual_seed(0)
    shapes, starts, padding = torch.tensor(SHAPES), torch.tensor(STARTS), torch.rand(2, CELLS) < 0.2
    if library == "groundingdino":
        layer = module.MultiScaleDeformableAttention(16, 2, 2, 3, batch_first=True)
    else:
        layer = module.MSDeformAttn(16, 2, 2, 3)

    def call(query, references, cells):
        if library == "ultralytics":
            return layer(query, references[:, :, :1], cells, SHAPES, padding)
        if library == "rfdetr":
            return layer(query, references, cells, shapes, starts, padding)
        return layer(query, None, cells, None, padding, references, shapes, starts)

    return stir(layer), call, (torch.randn(2, 9, 16), torch.rand(2, 9, 2, columns), torch.randn(2, CELLS, 16))


@each_library
@pytest.mark.parametrize("columns", [2, 4])
def test_a_layer_and_its_gradients(library, columns):
    layer, call, inputs = layer_of(library, columns)
    compare(lambda: with_gradients(call, inputs, layer.parameters()), LIBRARIES[library][1])


@each_library
@pytest.mark.parametrize("autocast", [True, False])
def test_a_layer_in_half_precision(library, autocast):
    layer, call, inputs = layer_of(library)
    if not autocast:
        layer, inputs = layer.half(), [each.half() for each in inputs]
    call = torch.autocast("cpu", torch.bfloat16, enabled=autocast)(call)
    compare(lambda: [call(*inputs)], LIBRARIES[library][1], tolerance=0.03)


@each_library
def test_every_function_that_a_user_wraps_is_called(library):
    _, call, inputs = layer_of(library)
    places = replacing.places_run_by(lambda: call(*inputs), (library,))
    assert replacing.ignored_wrappers(places, lambda: call(*inputs)) == []
    names = {name for name in replacing.names_in_tables([DETRS]) if name.startswith(library)}
    assert names and names <= {replacing.name_at(*place) for place in places}


def test_a_sampler_that_is_set_on_rfdetrs_layer_is_called():
    layer, call, inputs = layer_of("rfdetr")
    if not hasattr(layer, "grid_sample"):
        pytest.skip("this release of rfdetr has no such setting")
    layer.grid_sample = lambda *some, **options: 0 * torch.nn.functional.grid_sample(*some, **options)
    with roiops.patch():
        assert torch.equal(call(*inputs), layer.output_proj.bias.expand(2, 9, 16))


def check_both_functions(module):
    """The levels lie in reverse order, so that only `level_start_index` finds them."""
    value, locations, weights = attention_inputs()
    expected = with_gradients(
        lambda value, *points: roiops.reference.ms_deform_attn(value.roll(-6, 1), SHAPES, *points),
        (value, locations, weights),
    )
    arguments = value, torch.tensor(SHAPES), torch.tensor([6, 0]), locations, weights
    out = module.ms_deform_attn_forward(*arguments, 64)
    found = [out, *module.ms_deform_attn_backward(*arguments, -out.sin(), 64)]
    for ours, theirs in zip(found, expected, strict=True):
        assert_near(ours, theirs)


@pytest.mark.parametrize("broken", [False, True])
def test_a_compiled_module_that_is_missing_or_does_not_load(broken, tmp_path, monkeypatch):
    name = "MultiScaleDeformableAttention"
    if broken:
        (tmp_path / f"{name}{EXTENSION_SUFFIXES[0]}").write_text("built for another torch")
    monkeypatch.syspath_prepend(tmp_path)
    with roiops.patch():
        check_both_functions(module := import_module(name))
    check_both_functions(module)  # code that has imported it goes on working
    assert not hasattr(module, "another_function")
    with pytest.raises(ImportError):
        import_module(name)


def test_a_compiled_module_that_loads_keeps_the_calls_that_we_do_not_serve(monkeypatch):
    module, theirs = ModuleType("MultiScaleDeformableAttention"), "theirs".format  # it is compiled
    vars(module).update(ms_deform_attn_forward=theirs, ms_deform_attn_backward=theirs)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    with roiops.patch():
        check_both_functions(module)
        assert module.ms_deform_attn_forward(*[torch.ones(1, device="meta")] * 5, 64) == "theirs"
    assert module.ms_deform_attn_forward is theirs


def test_research_code_exports_to_standard_onnx_nodes():
    inputs, file = attention_inputs(), io.BytesIO()

    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(_, value, *points):
            forward = import_module("MultiScaleDeformableAttention").ms_deform_attn_forward
            return forward(value, torch.tensor(SHAPES), torch.tensor(STARTS), *points, 64)

    with roiops.patch():
        torch.onnx.export(Wrapped(Attention.apply), tuple(inputs), file, dynamo=False)
    inputs = [each.flip(0) for each in inputs]
    assert_near(
        run_onnx(file.getvalue(), inputs), roiops.reference.ms_deform_attn(inputs[0], SHAPES, *inputs[1:])
    )


def test_a_module_whose_import_of_its_ops_failed_before_the_patch(monkeypatch):
    package, layers = ModuleType("groundingdino"), ModuleType(GROUNDING_DINO)
    package.__path__ = []
    monkeypatch.setitem(sys.modules, "groundingdino", package)
    monkeypatch.setitem(sys.modules, GROUNDING_DINO, layers)
    with roiops.patch():
        check_both_functions(layers._C)
    assert "groundingdino._C" not in sys.modules
