"""Unmodified torchvision detectors with random weights, small enough to run in milliseconds."""

from collections import OrderedDict

import torch
from torch import nn
from torchvision import ops
from torchvision.models import detection
from torchvision.models.detection import faster_rcnn, keypoint_rcnn, mask_rcnn, ssdlite
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator

from roiops import patch_torchvision
from roiops._adapters import TORCHVISION_DETECTORS
from tests.patch.helpers import assert_near
from tests.patch.replacing import outcomes

RCNNS = ["Faster", "MobileNet", "Mask", "Keypoint"]
KINDS = [*RCNNS, "RetinaNet", "RetinaNet v2", "FCOS", "SSD", "SSDlite"]
CLASSES = 4


class Position(nn.Module):
    """Tells the cells of a batch's padding apart. Their scores would tie, and a top-k cut may take either."""

    def forward(self, x):
        cells = torch.arange(x.shape[2] * x.shape[3], device=x.device).view(x.shape[2], x.shape[3])
        return x + (0.3 * cells.sin()).to(x.dtype)


class Pyramid(nn.Module):
    out_channels = 4

    def __init__(self, steps):
        super().__init__()
        self.position = Position()
        self.stages = nn.ModuleList(nn.Conv2d(4 if i else 3, 4, step, step) for i, step in enumerate(steps))

    def forward(self, x):
        maps = OrderedDict()
        for index, stage in enumerate(self.stages):
            maps[str(index)] = x = torch.tanh(self.position(stage(x)))
        return maps


def _anchors(sizes, ratios=(0.5, 1.0, 2.0)):
    return AnchorGenerator([(size,) for size in sizes], [ratios] * len(sizes))


def _rcnn(kind):
    sizes = (24, 40, 64) if kind == "MobileNet" else (12, 20, 32, 48, 64)
    names = list("01" if kind == "MobileNet" else "0123")
    parts = {
        "rpn_anchor_generator": _anchors(sizes),
        "box_roi_pool": ops.MultiScaleRoIAlign(names, 2, 2, canonical_scale=32),
        "box_head": nn.Sequential(nn.Flatten(), nn.Linear(16, 16), nn.Tanh()),
        "box_predictor": faster_rcnn.FastRCNNPredictor(16, CLASSES),
        "rpn_score_thresh": 0.4 if kind == "MobileNet" else 0.0,
    }
    if kind == "Mask":
        parts["mask_roi_pool"], parts["mask_head"] = ops.MultiScaleRoIAlign(names, 3, 2), nn.Conv2d(4, 4, 1)
        parts["mask_predictor"] = mask_rcnn.MaskRCNNPredictor(4, 4, CLASSES)
    if kind == "Keypoint":
        parts["keypoint_roi_pool"], parts["keypoint_head"] = ops.MultiScaleRoIAlign(names, 2, 2), nn.Tanh()
        parts["keypoint_predictor"] = keypoint_rcnn.KeypointRCNNPredictor(4, 3)
        parts["keypoint_predictor"].kps_score_lowres.bias = None  # its gradient would be rounding alone
    return {"Mask": detection.MaskRCNN, "Keypoint": detection.KeypointRCNN}.get(kind, detection.FasterRCNN)(
        Pyramid(
            (8, 1, 2) if kind == "MobileNet" else (4, 2, 2, 2, 2)
        ),  # MobileNet has two maps of one stride
        min_size=64,
        max_size=96,
        **{f"rpn_pre_nms_top_n_{mode}": 20 for mode in ("train", "test")},
        rpn_post_nms_top_n_train=50,
        rpn_batch_size_per_image=16,
        box_batch_size_per_image=12,
        box_score_thresh=0.2,
        box_detections_per_img=12,
        **parts,
    )


def _one_stage(kind):
    backbone, common = Pyramid((4, 2, 2, 2, 2)), {"topk_candidates": 12, "detections_per_img": 30}
    if kind.startswith("SSD"):
        backbone.out_channels = [4] * 5
        anchors = DefaultBoxGenerator([[2]] * 5, steps=[4, 8, 16, 33, 70] if kind == "SSD" else None)
        if kind == "SSDlite":
            common["head"] = ssdlite.SSDLiteHead([4] * 5, [4] * 5, CLASSES, lambda _: nn.Identity())
        return detection.ssd.SSD(backbone, anchors, (80, 64), CLASSES, score_thresh=0.2, **common)
    common |= {"min_size": 64, "max_size": 96, "score_thresh": 0.3}
    if kind == "FCOS":
        head = detection.fcos.FCOSHead(4, 1, CLASSES, num_convs=0)
        return detection.FCOS(
            backbone, CLASSES, anchor_generator=_anchors((4, 8, 16, 32, 64), (1.0,)), head=head, **common
        )
    model = detection.RetinaNet(backbone, CLASSES, anchor_generator=_anchors((12, 20, 32, 48, 64)), **common)
    model.head.classification_head.conv = model.head.regression_head.conv = nn.Identity()
    model.head.regression_head._loss_type = "giou" if kind.endswith("v2") else "l1"
    return model


def build(kind, device="cpu"):
    torch.manual_seed(0)
    model = _rcnn(kind) if kind in RCNNS else _one_stage(kind)
    for module in list(model.modules()):
        for name, child in module.named_children():
            if isinstance(child, (nn.ReLU, nn.ReLU6)):  # it makes ties, and rounding would switch a gradient
                setattr(module, name, nn.Tanh())
        if isinstance(module, (nn.Conv2d, nn.Linear)):  # usual heads start so near 0 that scores are alike
            nn.init.normal_(module.weight, std=module.weight[0].numel() ** -0.5)
            if module.bias is not None:
                nn.init.normal_(module.bias, std=0.1)
    return model.to(device)


def batch(kind, count=2, device="cpu", objects=(3, 4), same_size=False):
    """Images, of different sizes by default, and their targets."""
    torch.manual_seed(1)
    images, targets = [], []
    for index in range(count):
        size, n = (50, 70) if same_size else (50 + 3 * index, 75 - 2 * index), objects[index % len(objects)]
        corners = torch.rand(n, 2) * 25
        target = {"boxes": torch.cat([corners, corners + 6 + torch.rand(n, 2) * 24], dim=1)}
        target["labels"] = torch.randint(1, CLASSES, (n,))
        if kind == "Mask":
            target["masks"] = torch.randint(2, (n, *size), dtype=torch.uint8)
        if kind == "Keypoint":
            target["keypoints"] = nn.functional.pad(
                corners[:, None] + torch.rand(n, 3, 2) * 9, (0, 1), value=1
            )
        images.append(torch.rand(3, *size).to(device))
        targets.append({key: value.to(device) for key, value in target.items()})
    return images, targets


def detect(model, images):
    with torch.no_grad():
        found = model.eval()(images)
    return {f"{key} {index}": value for index, each in enumerate(found) for key, value in each.items()}


def train(model, images, targets):
    """The losses, every gradient, and the next random numbers."""
    torch.manual_seed(2)
    losses = model.train()(images, targets)
    names, parameters = zip(*model.named_parameters(), strict=True)
    gradients = torch.autograd.grad(sum(losses.values()), parameters, allow_unused=True)
    following = {"next": torch.rand(2), "next there": torch.rand(2, device=images[0].device)}
    return losses | {name: g for name, g in zip(names, gradients, strict=True) if g is not None} | following


def assert_same(ours, theirs, tolerance=1e-4):
    assert list(ours) == list(theirs)
    for name in theirs:
        try:
            assert_near(ours[name], theirs[name], tolerance)
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from None


def both(model, kind):
    images, targets = batch(kind)
    return detect(model, images) | train(model, images, targets)


def compare(call, tolerance=1e-4, passes_on=False):
    """Requires the same named tensors with the patch as without, and returns them.

    Args:
        passes_on: whether any of the detectors' replacements passes a call on. None allows either.
    """
    expected = call()
    with patch_torchvision(), outcomes([TORCHVISION_DETECTORS]) as found:
        assert_same(call(), expected, tolerance)
    assert found.served or passes_on is not False
    passed = found.passed - {"SSD.forward"}  # which only trains
    assert passes_on is None or bool(passed) == passes_on, passed
    return expected
