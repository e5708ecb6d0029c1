"""A user's own parts of a detector keep their behaviour under the patch, and so do recorded graphs."""

import copy
import inspect
import io
import sys

import pytest
import torch
from torchvision.models.detection import _utils, rpn
from torchvision.ops import boxes as box_ops

from roiops import patch_torchvision
from roiops._adapters import TORCHVISION_DETECTORS
from tests.patch.detectors import KINDS, assert_same, batch, both, build, compare, detect, train
from tests.patch.helpers import libraries, profiled
from tests.patch.replacing import rows

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.jit|always returns a)")


def halved(function):
    return lambda *arguments: function(*arguments) / 2


class GrowingCoder(_utils.BoxCoder):
    def decode_single(self, codes, boxes):
        return super().decode_single(codes + 0.1, boxes)


class ShyMatcher(_utils.Matcher):
    def set_low_quality_matches_(self, *_):
        pass


class FirstFew(rpn.RegionProposalNetwork):
    def filter_proposals(self, *arguments):
        return tuple([each[:5] for each in lists] for lists in super().filter_proposals(*arguments))


def shift_second_image(_, __, anchors):
    anchors[1] += 3


CHANGES = {
    "similarity": ("Faster", lambda m: setattr(m.rpn, "box_similarity", halved(box_ops.box_iou))),
    "coder": ("Faster", lambda m: setattr(m.roi_heads, "box_coder", GrowingCoder((10, 10, 5, 5)))),
    "rpn weights": ("Faster", lambda m: setattr(m.rpn.box_coder, "weights", (2, 2, 3, 3))),
    "negative weights": ("SSD", lambda m: setattr(m.box_coder, "weights", (-10, 10, 5, 5))),
    "cap": ("Faster", lambda m: setattr(m.rpn.box_coder, "bbox_xform_clip", 0.1)),
    "linear coder": ("FCOS", lambda m: setattr(m.box_coder, "normalize_by_size", False)),
    "matcher": ("RetinaNet", lambda m: setattr(m, "proposal_matcher", ShyMatcher(0.8, 0.4, True))),
    "plain matcher": ("SSD", lambda m: setattr(m, "proposal_matcher", _utils.Matcher(0.8, 0.3))),
    "ignored RoIs": ("Faster", lambda m: setattr(m.roi_heads.proposal_matcher, "low_threshold", 0.1)),
    "sampler": ("Faster", lambda m: setattr(m.rpn.fg_bg_sampler, "positive_fraction", 0.1)),
    "subclass": ("Faster", lambda m: setattr(m.rpn, "__class__", FirstFew)),
    "method": ("SSD", lambda m: setattr(m.transform, "normalize", halved(m.transform.normalize))),
    "statistics": ("SSD", lambda m: setattr(m.transform, "image_mean", torch.tensor([0.1, 0.2, 0.3]))),
    "hook": ("Faster", lambda m: m.rpn.anchor_generator.register_forward_hook(shift_second_image)),
    "dense hook": ("FCOS", lambda m: m.anchor_generator.register_forward_hook(shift_second_image)),
}
STILL_SERVED = {"rpn weights", "linear coder", "ignored RoIs", "sampler", "hook", "dense hook"}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_part(change, device_backend):
    def run():
        images, targets = batch(kind, 2, device_backend.device)
        return detect(model, images) | train(model, images, targets)

    kind, apply = CHANGES[change]
    model = build(kind, device_backend.device)
    usual = run()
    apply(model)
    changed = compare(run, passes_on=None if change == "plain matcher" else change not in STILL_SERVED)
    with pytest.raises(AssertionError):
        assert_same(changed, usual)


@pytest.mark.parametrize("kind", ["Mask", "RetinaNet", "FCOS", "SSD"])
def test_hooks_on_every_module_see_the_same_values(kind):
    def flat(value):
        if isinstance(value, (list, tuple, dict)):
            return [x for each in (value.values() if isinstance(value, dict) else value) for x in flat(each)]
        return (
            [value.detach().clone()]
            if isinstance(value, torch.Tensor)
            else flat(getattr(value, "tensors", []))
        )

    def watch():
        seen.clear()
        both(model, kind)
        return {(i, j, name): x for i, (name, values) in enumerate(seen) for j, x in enumerate(values)}

    model, seen = build(kind), []
    for name, module in model.named_modules():
        module.register_forward_hook(lambda _, given, out, name=name: seen.append((name, flat([given, out]))))
    assert len(compare(watch)) > 100


def test_undoing_restores_every_function():
    functions = [row.find(sys.modules[row.module]) for row in rows([TORCHVISION_DETECTORS])]
    before = [(each.__code__, inspect.getsource(each)) for each in functions]
    with patch_torchvision():
        for each, (code, source) in zip(functions, before, strict=True):
            assert each.__code__ is not code and inspect.getsource(each) == source
    assert all(each.__code__ is code for each, (code, _) in zip(functions, before, strict=True))


@pytest.mark.parametrize("kind", ["Mask", "RetinaNet", "FCOS", "SSD"])
def test_a_model_scripted_while_patched_is_torchvisions(kind):
    model, (images, _), saved = build(kind).eval(), batch(kind), io.BytesIO()
    with patch_torchvision():
        torch.jit.save(scripted := torch.jit.script(model), saved)
    assert b"ops.roiops" not in saved.getvalue()
    with torch.no_grad(), torch.jit.optimized_execution(False):
        assert_same(scripted(images)[1][1], model(images)[1])


class Boxes(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = copy.deepcopy(model)

    def forward(self, image):
        return self.model([image])[0]["boxes"]


@pytest.mark.filterwarnings("ignore")
def test_a_traced_model_is_torchvisions():
    model, (images, _) = Boxes(build("Mask")).eval(), batch("Mask")
    with patch_torchvision(), torch.no_grad():
        traced = torch.jit.trace(model, images[0], check_trace=False)
    with profiled() as ran, torch.no_grad():
        assert_same({0: traced(images[1])}, {0: model(images[1])})
    assert libraries(ran) == {"torchvision"}


class Anchors(Boxes):
    def forward(self, image):
        images, _ = self.model.transform([image])
        (anchors,) = self.model.anchor_generator(images, list(self.model.backbone(images.tensors).values()))
        return self.model.box_coder.decode_single(anchors / 100, anchors)


@pytest.mark.parametrize("how", ["export", "compile"])
def test_an_exported_or_compiled_graph_holds_torchvisions_code(how):
    model, (images, _) = Anchors(build("SSD")).eval(), batch("SSD")
    torch.compiler.reset()
    with patch_torchvision():
        if how == "export":
            graph = torch.export.export(model, (images[0],)).module()
        else:
            graph = torch.compile(model, backend="eager", fullgraph=True)
        graph(images[0])
        with profiled() as ran:
            boxes = graph(images[0])
    assert not ran and torch.equal(boxes, model(images[0]))


def test_forward_mode_derivatives():
    def derivative():
        return {0: torch.func.jvp(lambda x: coder.decode_single(x, boxes), (boxes / 50,), (boxes,))[1]}

    coder, boxes = _utils.BoxCoder((1, 1, 1, 1)), batch(KINDS[0])[1][0]["boxes"]
    compare(derivative, passes_on=True)
