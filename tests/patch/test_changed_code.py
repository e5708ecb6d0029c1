"""Code that a user or a new release has changed in torchvision gives its own results under the patch."""

import functools
import inspect
import warnings
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from torchvision import ops
from torchvision.models.detection import retinanet, roi_heads
from torchvision.ops import boxes as box_ops
from torchvision.ops import poolers

import roiops
from roiops._adapters import TORCHVISION_DETECTORS, TORCHVISION_OPS, known
from tests.patch import replacing
from tests.patch.detectors import assert_same, batch, both, build, compare, detect
from tests.patch.helpers import libraries, profiled, random_boxes
from tests.patch.replacing import edited, outcomes

ADAPTERS = [TORCHVISION_OPS, TORCHVISION_DETECTORS]


def call_the_ops():
    torch.manual_seed(0)
    boxes, x = random_boxes(1100), torch.ones(1, 4, 8, 8)
    ops.batched_nms(boxes, boxes[:, 0], torch.arange(1100) % 2, 0.5)
    for pool in (ops.RoIPool(2, 1), ops.RoIAlign(2, 1, 2), ops.PSRoIPool(2, 1), ops.PSRoIAlign(2, 1, 2)):
        pool(x, [boxes[:2]])
    ops.DeformConv2d(4, 1, 1)(x, x[:, :2])
    for fmt, columns in (
        (("xywhr", 5), ("xyxyxyxy", 8)) if hasattr(torch.ops.torchvision, "box_iou_rotated") else ()
    ):
        ops.box_iou(torch.rand(2, columns), torch.rand(2, columns), fmt)


SCENES = {
    "ops": call_the_ops,
    **{
        kind: lambda kind=kind: both(build(kind), kind)
        for kind in ("Mask", "Keypoint", "RetinaNet v2", "FCOS", "SSD")
    },
}


@functools.cache
def places(scene):
    return replacing.places_run_by(SCENES[scene], ("torchvision.ops", "torchvision.models.detection"))


@pytest.mark.parametrize("scene", SCENES)
def test_every_function_that_a_user_wraps_is_called(scene):
    """The functions come from watching torchvision run, so one that is missing from the tables is caught."""
    chosen = [each for each in places(scene) if scene != "Keypoint" or each not in places("Mask")]
    assert len(chosen) > 3
    assert replacing.ignored_wrappers(chosen, SCENES[scene]) == []


def test_that_covers_the_tables():
    watched = {replacing.name_at(*place) for scene in SCENES for place in places(scene)}
    unused = (
        "_onnx",
        "_tracing",
        "_box_convert:",
        "box_convert",
    )  # these run in other formats and exports
    others = replacing.names_in_tables(ADAPTERS) - watched
    assert [name for name in others if not any(part in name for part in unused)] == []


def test_this_torchvision_is_known_and_every_row_serves():
    with warnings.catch_warnings(), roiops.patch_torchvision(), outcomes(ADAPTERS) as found:
        warnings.filterwarnings("error", "roiops")
        ops.nms(random_boxes(2), torch.rand(2), 0.5)
        for scene in SCENES.values():
            scene()
    rows = {row.attribute for row in replacing.rows(ADAPTERS) if not row.name.startswith("torch.ops")}
    assert rows - {"box_iou"} <= found.served and found.passed <= {"box_iou", "SSD.forward"}


class FinestLevel(poolers.LevelMapper):
    def __call__(self, boxes):
        return super().__call__(boxes) * 0


def shifted(function):
    return lambda *arguments: function(*arguments) + torch.tensor([0, 1, 1, 1, 1])


REPLACED = {
    "batched_nms": (box_ops, lambda _: lambda boxes, scores, idxs, limit: ops.nms(boxes, scores, limit / 3)),
    "nms": (box_ops, lambda _: lambda boxes, scores, limit: roiops.nms(boxes, scores, limit / 3)),
    "_batched_nms_coordinate_trick": (box_ops, lambda old: lambda *some: old(*some)[:5]),
    "roi_align": (poolers, lambda old: functools.partial(old, aligned=True)),
    "_convert_to_roi_format": (poolers, shifted),
    "__call__": (poolers.LevelMapper, lambda old: lambda self, boxes: old(self, boxes) * 0),
    "LevelMapper": (poolers, lambda _: FinestLevel),
    "_sum": (retinanet, lambda _: max),
}


@pytest.mark.parametrize("name", REPLACED)
@pytest.mark.parametrize("patched_first", [False, True])
def test_a_replaced_function_gives_the_users_results(name, patched_first):
    (owner, change), kind = REPLACED[name], "RetinaNet" if name == "_sum" else "Mask"
    replaced, usual = mock.patch.object(owner, name, change(getattr(owner, name))), both(build(kind), kind)
    with replaced:
        expected = both(build(kind), kind)
    with pytest.raises(AssertionError):
        assert_same(expected, usual)
    with ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("error", "roiops")
        if patched_first:
            stack.enter_context(roiops.patch_torchvision())
            both(build(kind), kind)
        with replaced, roiops.patch_torchvision():
            assert_same(both(build(kind), kind), expected)


def test_a_function_may_be_replaced_by_ours_or_by_another_of_torchvisions(monkeypatch):
    boxes, scores, classes = random_boxes(50), torch.rand(50), torch.arange(50) % 2
    expected = ops.batched_nms(boxes, scores, classes, 0.3)
    with roiops.patch_torchvision(), mock.patch.object(box_ops, "nms", roiops.nms), profiled() as ran:
        assert torch.equal(ops.batched_nms(boxes, scores, classes, 0.3), expected)
    assert ran == {"roiops::nms"}
    monkeypatch.setattr(poolers, "box_area", box_ops.box_convert)
    with roiops.patch_torchvision(), pytest.raises(TypeError, match="box_convert"):
        detect(build("Faster"), batch("Faster")[0])


EDITS = {
    "LevelMapper": (poolers.LevelMapper.__call__, "self.lvl0 + torch.log2", "self.lvl0 - torch.log2"),
    "batched_nms": (
        box_ops.batched_nms,
        "trick(boxes, scores, idxs, iou_threshold)",
        "trick(boxes, scores, idxs, 0.1)",
    ),
    "remove_small_boxes": (box_ops.remove_small_boxes, "ws >= min_size", "ws >= min_size + 20"),
    "postprocess_detections": (roi_heads.RoIHeads.postprocess_detections, "min_size=1e-2", "min_size=20"),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edited_file_gives_its_results_and_a_warning(name, tmp_path):
    model, (images, _) = build("Faster"), batch("Faster")
    usual = detect(model, images)
    with (
        edited(*EDITS[name], tmp_path),
        pytest.warns(UserWarning, match=f"does not know this version of .*{name}"),
    ):
        changed = compare(lambda: detect(model, images), passes_on=name != "LevelMapper")
    with pytest.raises(AssertionError):
        assert_same(changed, usual)
    compare(lambda: detect(model, images))


def test_the_code_that_runs_counts_and_not_what_its_file_holds_by_now(tmp_path):
    function, old, _ = EDITS["remove_small_boxes"]
    original = inspect.getsource(box_ops)
    usual = known.digest(function)
    with edited(function, old, "ws <= min_size", tmp_path):
        (tmp_path / "edited.py").write_text(original + "\n")
        assert known.digest(function) != usual
    with edited(function, old, f"({old})", tmp_path):
        assert known.digest(function) == usual


def test_changed_defaults(monkeypatch):
    monkeypatch.setattr(ops.sigmoid_focal_loss, "__defaults__", (0.5, 1, "none"))
    with pytest.warns(UserWarning, match="sigmoid_focal_loss"):
        compare(lambda: both(build("FCOS"), "FCOS"), passes_on=True)


def test_a_method_of_another_object():
    model, other = build("SSD"), build("SSD").transform
    other.image_mean = [0.1, 0.2, 0.3]
    model.transform.normalize = other.normalize
    compare(lambda: detect(model, batch("SSD")[0]), passes_on=True)


def test_code_that_is_put_in_while_patched_outlasts_the_patch(monkeypatch):
    monkeypatch.setattr(ops.nms, "__code__", ops.nms.__code__)
    with roiops.patch_torchvision():
        ops.nms.__code__ = (lambda boxes, scores, iou_threshold: "mine").__code__
    assert ops.nms(0, 0, 0) == "mine"


def test_a_compiled_function_follows_a_later_replacement(monkeypatch):
    torch.compiler.reset()
    x, boxes = torch.rand(1, 2, 8, 8), [random_boxes(3, 6)]
    pool = torch.compile(lambda: ops.roi_align(x, boxes, 2), backend="eager", fullgraph=True)
    with roiops.patch_torchvision():
        pool()
        module = inspect.getmodule(ops.roi_align)
        monkeypatch.setattr(
            module, "convert_boxes_to_roi_format", shifted(module.convert_boxes_to_roi_format)
        )
        found = pool()
    torch.testing.assert_close(found, ops.roi_align(x, boxes, 2))


def test_a_kernel_that_the_user_registers_is_called():
    boxes, scores = random_boxes(9), torch.rand(9)
    with roiops.patch_torchvision():
        with torch.library._scoped_library("torchvision", "IMPL") as library, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            library.impl("nms", lambda *_: torch.tensor([7]), "CPU")
            assert ops.batched_nms(boxes, scores, scores > 0.5, 0.5).tolist() == [7]
        with profiled() as ran:
            ops.nms(boxes, scores, 0.5), torch.ops.torchvision.nms(boxes, scores, 0.5)
    assert libraries(ran) == {"roiops"}
