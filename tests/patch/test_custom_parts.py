"""What a user or another torchvision has changed in a detector keeps its own behaviour under the patch."""

import copy
import functools
import inspect
import io
import sys
import warnings
from unittest import mock

import pytest
import torch
from torchvision.models.detection import _utils, roi_heads, rpn
from torchvision.ops import boxes as box_ops

from roiops import patch_torchvision
from roiops._adapters.torchvision import detection
from roiops._adapters.torchvision.detection import stock
from roiops._adapters.torchvision.detection.digests import DIGESTS
from tests.patch.detectors import KINDS, assert_same, batch, build, compare, detect, train
from tests.patch.helpers import libraries, profiled

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.jit|always returns a)")
NAMES = [name for names in DIGESTS.values() for name in names]


def both(model, kind):
    images, targets = batch(kind)
    return detect(model, images) | train(model, images, targets)


def test_every_digest_is_of_this_torchvision():
    assert {
        name: stock.digest(stock.find(name)) for name in NAMES if not stock.matches(stock.find(name), name)
    } == {}


@functools.cache
def functions_run_by(kind):
    """Each function of torchvision's detection code that an unpatched model calls, as `(owner, name)`."""
    ran, model = set(), build(kind)
    both(model, kind)
    sys.setprofile(lambda frame, event, _: ran.add(frame.f_code) if event == "call" else None)
    try:
        both(model, kind)
    finally:
        sys.setprofile(None)
    modules = [
        module for name, module in sys.modules.items() if name.startswith("torchvision.models.detection.")
    ]
    classes = [each for module in modules for each in vars(module).values() if inspect.isclass(each)]
    return {
        (owner, name)
        for owner in [*modules, box_ops, *(each for each in classes if "torchvision" in each.__module__)]
        for name, each in vars(owner).items()
        if inspect.isfunction(each) and inspect.unwrap(each).__code__ in ran
        if "torchvision" in each.__module__ and name != "__init__"
    }


def is_called(owner, name, kind):
    """Whether a wrapper is, that takes the function's place before the model is built."""
    original, calls = getattr(owner, name), []

    @functools.wraps(original)
    def wrapper(*arguments, **options):
        calls.append(name)
        return original(*arguments, **options)

    with mock.patch.object(owner, name, wrapper):
        both(build(kind), kind)
    return bool(calls)


@pytest.mark.parametrize("kind", ["Mask", "Keypoint", "RetinaNet v2", "FCOS", "SSD"])
def test_every_function_that_a_user_replaces_is_called(kind):
    """The functions come from watching torchvision run, so one that the patch skips unawares is caught."""
    functions = functions_run_by(kind) - (functions_run_by("Mask") if kind == "Keypoint" else set())
    inside_the_ops = ("_batched_nms", "_upcast", "_assert_has_ops", "_log_api")
    assert len(functions) > 3
    with patch_torchvision():
        missed = [
            each
            for each in functions
            if not each[1].startswith(inside_the_ops) and not is_called(*each, kind)
        ]
    assert [each for each in missed if is_called(*each, kind)] == []  # torchvision does not use every alias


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


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_part(change, device_backend):
    def run():
        images, targets = batch(kind, 2, device_backend.device)
        return detect(model, images) | train(model, images, targets)

    kind, apply = CHANGES[change]
    model = build(kind, device_backend.device)
    usual = run()
    apply(model)
    changed = compare(run)
    with pytest.raises(AssertionError):
        assert_same(changed, usual)


def test_a_method_replaced_before_patching_and_changed_defaults(monkeypatch):
    original = roi_heads.RoIHeads.postprocess_detections

    def best_two(self, logits, deltas, proposals, sizes):
        return [[each[:2] for each in lists] for lists in original(self, logits, deltas, proposals, sizes)]

    monkeypatch.setattr(roi_heads.RoIHeads, "postprocess_detections", best_two)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(compare(lambda: both(build("Faster"), "Faster"))["scores 0"]) == 2
    monkeypatch.setattr(stock.find("sigmoid_focal_loss"), "__defaults__", (0.5, 1, "none"))
    with pytest.warns(UserWarning, match="sigmoid_focal_loss"):
        compare(lambda: both(build("FCOS"), "FCOS"))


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


def test_code_that_torchvision_has_changed_runs_as_it_is(monkeypatch, tmp_path):
    source = inspect.getsource(box_ops.remove_small_boxes).replace("ws >= min_size", "ws >= min_size + 20")
    (path := tmp_path / "boxes.py").write_text(source)
    newer = {}
    exec(compile(source, path, "exec"), vars(box_ops), newer)
    model, (images, _) = build("Faster"), batch("Faster")
    monkeypatch.setattr(box_ops, "remove_small_boxes", newer["remove_small_boxes"])
    with pytest.warns(UserWarning, match="does not know this torchvision's code for remove_small_boxes"):
        boxes = compare(lambda: detect(model, images))["boxes 0"]
    assert (boxes[:, 2] - boxes[:, 0]).min() > 15


def test_undoing_restores_every_function():
    functions = [stock.find(name) for name in detection.REPLACEMENTS]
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
    compare(derivative)
