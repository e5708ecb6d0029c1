"""Unmodified torchvision detectors, with random weights on a small backbone."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torchvision import ops
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN

from roiops import patch_torchvision
from tests.patch.detectors import Position
from tests.patch.helpers import assert_near, libraries, profiled, random_boxes

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.jit|always returns a)")


def build(kind, device="cpu"):
    torch.manual_seed(0)
    stages = [nn.Conv2d(3, 8, 4, 4), *(nn.Conv2d(8, 8, 2, 2) for _ in range(3))]
    body = nn.Sequential(
        *(nn.Sequential(stage, Position(), nn.GroupNorm(2, 8), nn.Tanh()) for stage in stages)
    )
    backbone = BackboneWithFPN(body, {name: name for name in "0123"}, [8] * 4, 8)
    anchors = AnchorGenerator([(size,) for size in (24, 48, 96, 160, 256)], [(0.5, 1.0, 2.0)] * 5)
    common = {"min_size": 256, "max_size": 288}
    if kind == "RetinaNet":
        model = detection.RetinaNet(
            backbone, 3, anchor_generator=anchors, score_thresh=0.0, topk_candidates=30, **common
        )
        model.head.classification_head.conv = nn.Identity()  # its ReLUs would give whole regions one score
    else:
        if kind == "MaskRCNN":
            common["mask_head"] = nn.Conv2d(8, 8, 1)
            common["mask_predictor"] = detection.mask_rcnn.MaskRCNNPredictor(8, 8, 3)
            common["mask_predictor"].relu = nn.Tanh()  # at ReLU's corner, rounding would switch a gradient
        model = getattr(detection, kind)(
            backbone,
            rpn_anchor_generator=anchors,
            box_head=nn.Sequential(nn.Flatten(), nn.Linear(8 * 49, 16)),
            box_predictor=detection.faster_rcnn.FastRCNNPredictor(16, 3),
            **{f"rpn_pre_nms_top_n_{mode}": 8 for mode in ("train", "test")},
            box_batch_size_per_image=24,
            box_detections_per_img=8,
            **common,
        )
    for module in model.modules():  # the usual heads start so near 0 that all scores would be alike
        if isinstance(module, nn.Conv2d) and module.weight.std() < 0.02:
            nn.init.normal_(module.weight, std=0.06)
    return model.to(device)


def batch(device="cpu"):
    torch.manual_seed(1)
    images = [torch.rand(3, 256, 288).to(device), torch.rand(3, 256, 256).to(device)]
    boxes = torch.tensor([[10.0, 20, 60, 90], [50, 40, 200, 190], [4, 2, 250, 252]], device=device)
    labels = torch.tensor([1, 2, 1], device=device)
    masks = [(image > 0.5).to(torch.uint8) for image in images]
    return images, [{"boxes": boxes, "labels": labels, "masks": mask} for mask in masks]


def train_and_detect(model, device):
    results, pooled = {}, []
    hooks = [
        module.register_forward_hook(lambda _, inputs, out: pooled.append((inputs[0], out)))
        for module in model.modules()
        if isinstance(module, ops.MultiScaleRoIAlign)
    ]
    images, targets = batch(device)
    losses = model.train()(images, targets)
    for index, (maps, out) in enumerate(pooled):
        results[f"pooled {index}"] = out
        levels = torch.autograd.grad(out.square().sum(), [maps[name] for name in "0123"], retain_graph=True)
        assert sum(bool(level.any()) for level in levels) >= 3
        results.update({f"pooled {index}, gradient of level {i}": level for i, level in enumerate(levels)})
    names, parameters = zip(*model.named_parameters(), strict=True)
    results.update(
        losses, **dict(zip(names, torch.autograd.grad(sum(losses.values()), parameters), strict=True))
    )
    with torch.no_grad():
        for index, found in enumerate(model.eval()(images)):
            assert len(found["scores"].unique()) >= 8
            results.update({f"{key} {index}": value for key, value in found.items()})
    for hook in hooks:
        hook.remove()
    return results


@pytest.fixture
def sampled_on_the_cpu(monkeypatch):
    """torchvision samples anchors and RoIs on the model's device, and not every sample reaches each level."""
    randperm = torch.randperm
    monkeypatch.setattr(torch, "randperm", lambda count, device: randperm(count).to(device))


@pytest.mark.parametrize("kind", ["FasterRCNN", "MaskRCNN", "RetinaNet"])
def test_the_same_losses_gradients_and_detections(kind, device_backend, sampled_on_the_cpu):
    model = build(kind, device_backend.device)
    with profiled() as before:
        expected = train_and_detect(model, device_backend.device)
    with patch_torchvision(), profiled() as ran:
        actual = train_and_detect(model, device_backend.device)
    assert libraries(before) == {"torchvision"}
    pooling = set() if kind == "RetinaNet" else {"roiops::pyramid_roi_align", "roiops::roi_align_backward"}
    mask_targets = {"roiops::roi_align", "roiops::paste_masks"} if kind == "MaskRCNN" else set()
    assert libraries(ran) == {"roiops"} and ran >= {"roiops::match_boxes", *pooling, *mask_targets}
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_near(actual[name], expected[name])


def detect(model):
    with torch.no_grad(), profiled() as ran:
        found = model(batch()[0][:1])
    found = found[1] if isinstance(found, tuple) else found  # a scripted detector returns losses too
    return torch.cat([found[0]["boxes"] / 256, found[0]["scores"][:, None]], dim=1), libraries(ran)


def rescripted(model):
    saved = io.BytesIO()
    torch.jit.save(torch.jit.script(model), saved)
    assert b"ops.roiops" not in saved.getvalue()
    return torch.jit.load(io.BytesIO(saved.getvalue()))


@pytest.mark.parametrize(
    "convert",
    [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), rescripted],
    ids=["deepcopy", "pickle", "script"],
)
def test_a_model_converted_while_patched_follows_the_patch(convert):
    model = build("FasterRCNN").eval()
    with patch_torchvision():
        patched, _ = detect(model)
        converted = convert(model)
        during, ran_during = detect(converted)
    after, ran_after = detect(converted)
    assert (ran_during, ran_after) == ({"roiops"}, {"torchvision"})
    for result in (patched, during, after):
        assert_near(result, detect(model)[0])


def test_a_compiled_detector():
    model = build("FasterRCNN").eval()
    expected, _ = detect(model)
    torch.compiler.reset()
    model.roi_heads.compile(backend="eager")
    with patch_torchvision():
        during, ran_during = detect(model)
    after, ran_after = detect(model)
    assert (ran_during, ran_after) == ({"roiops"}, {"torchvision"})
    assert_near(during, expected)
    assert_near(after, expected)


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.align, self.pool = ops.RoIAlign(2, 0.25, 2), ops.RoIPool(2, 0.25)

    def forward(self, x, rois):
        return self.align(x, rois) + self.pool(x, rois)


RECORDERS = {
    "trace": lambda head, inputs: torch.jit.trace(head, inputs),
    "fx": lambda head, _: torch.fx.symbolic_trace(head.align),
    "export": lambda head, inputs: torch.export.export(head, inputs).module(),
    "compile": lambda head, _: torch.compile(head, backend="aot_eager", fullgraph=True),
}


@pytest.mark.parametrize("record", RECORDERS)
def test_a_graph_recorded_while_patched_follows_the_patch(record):
    torch.manual_seed(0)
    torch.compiler.reset()
    x, rois = torch.randn(1, 3, 16, 16, requires_grad=True), nn.functional.pad(random_boxes(5), (1, 0))

    def run(head):
        with profiled() as ran:
            out = head(x, rois)
            (grad,) = torch.autograd.grad(out.square().sum(), x)
        return torch.cat([out.flatten(), grad.flatten()]), libraries(ran)

    expected, _ = run(Head().align if record == "fx" else Head())
    with patch_torchvision():
        graph = RECORDERS[record](Head(), (x, rois))
        graph(x, rois)
        during, ran_during = run(graph)
    after, ran_after = run(graph)
    assert (ran_during, ran_after) == ({"roiops"}, {"torchvision"})
    assert_near(during, expected)
    assert_near(after, expected)
