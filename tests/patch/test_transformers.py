"""transformers' models under the patch, in small random configurations."""

import io
import sys
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

import roiops
from roiops._adapters import DETRS
from roiops._adapters.detr.table import TRANSFORMERS
from tests.patch import replacing
from tests.patch.attention import (
    SHAPES,
    STARTS,
    Wrapped,
    attention_inputs,
    compare,
    run_onnx,
    stir,
    with_gradients,
)
from tests.patch.helpers import assert_near, profiled

hf = pytest.importorskip("transformers")
FUNCTIONS = {model: function for (function, _), models in TRANSFORMERS.items() for model in models}


def modeling(model):
    if not find_spec(f"transformers.models.{model}"):
        pytest.skip(f"transformers {hf.__version__} has no {model}")
    return import_module(f"transformers.models.{model}.modeling_{model}")


def attention(model, method="default", device="cpu"):
    """The model's function, as one of value, locations and weights, and those."""
    module, merged = modeling(model), FUNCTIONS[model].endswith("v2")

    def call(value, *points):
        if merged:
            return module.multi_scale_deformable_attention_v2(value, SHAPES, *points, [2, 4], method)
        if FUNCTIONS[model].endswith("forward"):
            return layer(value, shapes, SHAPES, starts, *points, 64)
        return module.multi_scale_deformable_attention(value, SHAPES, *points)

    layer = getattr(module, "MultiScaleDeformableAttention", torch.nn.Identity)()
    shapes, starts = torch.tensor(SHAPES), torch.tensor(STARTS)
    return call, attention_inputs(merged, device)


@pytest.mark.parametrize("model", FUNCTIONS)
def test_each_models_function(model):
    call, inputs = attention(model)
    compare(lambda: with_gradients(call, inputs), FUNCTIONS[model])


FORMS = [("deformable_detr",), ("mask2former",), ("d_fine",), ("d_fine", "discrete")]
each_form = pytest.mark.parametrize("form", FORMS, ids="-".join)
HALF, BRAIN, FLOAT, DOUBLE = torch.float16, torch.bfloat16, torch.float32, torch.float64


@pytest.mark.parametrize("form", [FORMS[0], FORMS[3]], ids="-".join)
@pytest.mark.parametrize(
    ("dtypes", "autocast"),
    [
        ((DOUBLE, DOUBLE, DOUBLE), True),
        ((HALF, HALF, HALF), False),
        ((BRAIN, BRAIN, FLOAT), False),
        ((FLOAT, FLOAT, FLOAT), True),
        ((BRAIN, FLOAT, FLOAT), True),
        ((BRAIN, FLOAT, BRAIN), True),
    ],
)
def test_dtypes_are_the_librarys(form, dtypes, autocast, device_backend):
    call, (value, locations, weights) = attention(*form, device=device_backend.device)
    locations = (locations * 16).floor() / 16 + 1 / 32  # exact in half precision, and at no cell's centre
    inputs = [each.to(dtype) for each, dtype in zip((value, locations, weights), dtypes, strict=True)]
    mixed = torch.autocast(value.device.type, BRAIN, enabled=autocast)(call)
    tolerance = max(8 * torch.finfo(dtypes[0]).eps, 1e-6)
    compare(lambda: with_gradients(mixed, inputs), FUNCTIONS[form[0]], tolerance=tolerance)


def test_input_that_we_refuse_is_left_to_the_library():
    call, (value, locations, weights) = attention("mask2former")
    with roiops.patch(), replacing.outcomes() as found:
        assert call(*(each.to("meta") for each in (value, locations, weights))).is_meta
        assert call(value, locations, weights.flatten(3)).shape == (2, 9, 8)
        with pytest.raises(RuntimeError, match="split"):
            call(value[:, 1:], locations, weights)
    assert not found.served


_LAYERS = {"encoder_layers": 1, "decoder_layers": 2, "num_queries": 6, "num_labels": 3}
_DETR = {"d_model": 32, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "dropout": 0.0, **_LAYERS}
_REAL_TIME = {
    "encoder_hidden_dim": 32,
    "encoder_in_channels": [16] * 3,
    "decoder_in_channels": [32] * 3,
    **_DETR,
}
_TEXT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
MODELS = {
    "deformable_detr": ("DeformableDetr", _DETR),
    "grounding_dino": (
        "GroundingDino",
        {"text_config": {"model_type": "bert", "vocab_size": 1100, **_TEXT}, **_DETR},
    ),
    "rt_detr_v2": ("RTDetrV2", _REAL_TIME),
    "d_fine": ("DFine", {"decoder_n_points": [3, 6, 3], **_REAL_TIME}),
    "mask2former": (
        "Mask2Former",
        {"feature_size": 32, "mask_feature_size": 32, "hidden_dim": 32, "train_num_points": 50, **_LAYERS},
    ),
}


def build(model):
    """The model, and the arguments of a training step on two images, of which one is padded."""
    torch.manual_seed(0)
    (name, settings), masks = MODELS[model], model == "mask2former"
    stages = ["stage1", "stage2", "stage3", "stage4"][not masks :]
    backbone = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16] * 4, depths=[1] * 4, out_features=stages)
    if model == "grounding_dino":  # it takes only Swin from transformers
        backbone = hf.SwinConfig(
            embed_dim=4, depths=[1] * 4, num_heads=[1] * 4, window_size=2, out_features=stages
        )
    config = getattr(hf, f"{name}Config")(backbone_config=backbone, **settings)
    network = getattr(hf, f"{name}For{'UniversalSegmentation' if masks else 'ObjectDetection'}")(config)
    batch = {
        "pixel_values": torch.randn(2, 3, 96, 128),
        "pixel_mask": torch.ones(2, 96, 128, dtype=torch.long),
    }
    batch["pixel_mask"][1, :, 100:] = 0
    classes = [torch.tensor([0, 1])] * 2
    if masks:
        batch |= {"class_labels": classes, "mask_labels": list(torch.rand(2, 2, 96, 128).round())}
    else:
        batch["labels"] = [{"class_labels": each, "boxes": 0.2 + 0.4 * torch.rand(2, 4)} for each in classes]
    if model == "grounding_dino":
        batch["input_ids"] = torch.tensor([[101, 5, 1012, 6, 1012, 102]] * 2)
    return stir(network), batch


@pytest.mark.parametrize("model", MODELS)
def test_a_whole_models_outputs_loss_and_gradients(model):
    pytest.importorskip("scipy")  # the losses match predictions to objects with it
    network, batch = build(model)

    def step():
        torch.manual_seed(1)
        out = network.train()(**batch)
        found = torch.autograd.grad(
            out.loss, [x for x in network.parameters() if x.requires_grad], allow_unused=True
        )
        predictions = out.masks_queries_logits if model == "mask2former" else out.pred_boxes
        return out.loss, predictions, torch.cat([each.flatten() for each in found if each is not None])

    compare(step, FUNCTIONS[model], tolerance=1e-3)


@pytest.mark.parametrize("autocast", [True, False])
def test_a_whole_model_in_half_precision(autocast):
    network, batch = build("deformable_detr")
    dtype = FLOAT if autocast else BRAIN
    network, images = network.eval().to(dtype), batch["pixel_values"].to(dtype)

    @torch.no_grad()
    @torch.autocast("cpu", BRAIN, enabled=autocast)
    def infer():
        out = network(images)
        return out.pred_boxes, out.encoder_last_hidden_state

    compare(infer, FUNCTIONS["deformable_detr"], tolerance=0.05)


@pytest.mark.parametrize("dynamo", [True, False])
def test_an_export_holds_the_librarys_ops(dynamo):
    (call, inputs), file = attention("deformable_detr"), io.BytesIO()
    with roiops.patch():
        program = torch.onnx.export(
            Wrapped(call).eval(), tuple(inputs), None if dynamo else file, dynamo=dynamo
        )
    stored = program.model_proto.SerializeToString() if dynamo else file.getvalue()
    assert not dynamo or "roiops" not in program.exported_program.graph_module.code
    assert_near(run_onnx(stored, inputs), call(*inputs))


@each_form
def test_torch_compile_takes_our_op_into_its_graph(form):
    torch.compiler.reset()
    call, inputs = attention(*form)
    expected = with_gradients(call, inputs)
    with roiops.patch():
        compiled = torch.compile(call, backend="aot_eager", fullgraph=True)
        with_gradients(compiled, inputs)
        with profiled() as ran:
            found = with_gradients(compiled, inputs)
    assert ran == {"roiops::ms_deform_attn", "roiops::ms_deform_attn_backward"}
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_every_function_that_a_user_wraps_is_called():
    """The functions come from watching the library run, and include each row of the table."""
    calls = [attention(model) for model in FUNCTIONS if find_spec(f"transformers.models.{model}")]

    def call_all():
        for call, inputs in calls:
            call(*inputs)

    places = replacing.places_run_by(
        call_all, tuple(f"transformers.models.{each}.modeling" for each in FUNCTIONS)
    )
    assert replacing.ignored_wrappers(places, call_all) == []
    names = {name for name in replacing.names_in_tables([DETRS]) if name.startswith("transformers")}
    assert len(names) == len(calls) and names <= {replacing.name_at(*place) for place in places}


def test_an_edited_file_gives_its_results_and_a_warning(tmp_path):
    call, inputs = attention("mask2former")
    usual, function = call(*inputs), modeling("mask2former").multi_scale_deformable_attention
    with replacing.edited(function, 'padding_mode="zeros"', 'padding_mode="border"', tmp_path):
        expected = call(*inputs)
        with roiops.patch(), pytest.warns(UserWarning, match="does not know this version"):
            assert torch.equal(call(*inputs), expected) and not torch.allclose(expected, usual)


def test_a_model_that_is_imported_under_the_patch(monkeypatch):
    module = modeling("oneformer")
    monkeypatch.delitem(sys.modules, module.__name__)
    monkeypatch.delattr(sys.modules[module.__package__], "modeling_oneformer")
    with roiops.patch(), profiled() as ran:
        call, inputs = attention("oneformer")
        call(*inputs)
    assert ran == {"roiops::ms_deform_attn"} and modeling("oneformer") is not module
