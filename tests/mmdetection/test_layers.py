"""The fused layers against the originals, which run through `mmcv._ext`."""

import copy
import itertools
import pickle

import pytest
import torch
from mmcv import ops
from mmcv.ops import batched_nms
from mmdet.models.roi_heads import SingleRoIExtractor
from mmdet.models.task_modules import MaxIoUAssigner
from mmdet.structures.bbox import HorizontalBoxes
from mmengine import ConfigDict
from mmengine.structures import InstanceData
from torch.testing import assert_close

import roiops
from roiops._adapters import MMCV
from tests.mmdetection.helpers import boxes_on_a_grid, needs_mmrotate, rotated_boxes, with_gradients
from tests.patch.replacing import outcomes


def compare(call, fused, **tolerances):
    """`fused` says whether the patch's layers serve the call, or pass it on."""
    expected = call()
    with roiops.patch_mmcv(), outcomes(MMCV[2:]) as layers:
        found = call()
    assert (bool(layers.served), bool(layers.passed)) == (fused, not fused)
    assert_close(found, expected, **tolerances)
    return found


def extractor(rotated=False, strides=(4, 8, 16, 32), finest_scale=56, kind=SingleRoIExtractor, **layer):
    if rotated:
        from mmrotate.models import RotatedSingleRoIExtractor as kind
    layer = {"type": "RoIAlignRotated" if rotated else "RoIAlign", "output_size": (3, 2), **layer}
    return kind(layer, 3, list(strides), finest_scale)


def pooled(module, rotated=False, count=60, levels=None, dtype=torch.float32, **options):
    features = [torch.randn(2, 3, 256 // s, 320 // s).to(dtype) for s in module.featmap_strides[:levels]]
    if rotated:
        boxes = rotated_boxes(count, 256, 600)
    else:
        boxes = boxes_on_a_grid(count, 200, 600)
        sides = torch.tensor([[111.0], [112], [224], [448]])[:count]  # on the levels' boundaries
        boxes[:4, 2:] = boxes[:4, :2] + sides
    rois = torch.cat([torch.randint(2, (count, 1)), boxes], dim=1)
    return lambda: with_gradients(lambda *maps: module(maps, rois, **options), *features)


@pytest.mark.parametrize(
    ("fused", "settings", "options"),
    [
        (True, {}, {}),
        (True, {"aligned": False, "sampling_ratio": 2}, {}),
        (True, {"strides": [8, 16, 32], "finest_scale": 20}, {}),
        (True, {"strides": [16]}, {}),
        (True, {}, {"levels": 2}),
        (True, {}, {"dtype": torch.float64}),
        (True, {"strides": [4, 16, 32]}, {}),
        (True, {}, {"roi_scale_factor": 1.3}),
        (True, {"strides": [16]}, {"roi_scale_factor": 1.3}),
        (True, {}, {"dtype": torch.float16}),
        (True, {}, {"dtype": torch.bfloat16}),
        (False, {"use_torchvision": True}, {}),
    ],
    ids=str,
)
def test_single_roi_extractor(device, fused, settings, options):
    compare(pooled(extractor(**settings), **options), fused)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_an_extractor_under_autocast_and_with_inverted_rois(device, dtype):
    """In float16 the area of a large RoI overflows, and it goes to the coarsest level."""
    module, maps = extractor(), [torch.randn(1, 3, 256 // s, 320 // s).to(dtype) for s in (4, 8, 16, 32)]
    rois = torch.tensor(
        [[0, 0, 0, 300, 250], [0, 90, 20, 40, 80], [0, 1, 1, 112.9, 112.9], [0, 90, 80, 40, 20]]
    )
    with torch.autocast(device, dtype):
        assert not compare(lambda: module(maps, rois), fused=True)[1].any()


@needs_mmrotate
@pytest.mark.parametrize(
    ("fused", "settings"),
    [(True, {"clockwise": True, "sampling_ratio": 2}), (True, {}), (False, {"aligned": False})],
    ids=str,
)
def test_rotated_single_roi_extractor(device, deterministic, fused, settings):
    compare(pooled(extractor(True, **settings), True), fused, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("count", [0, 1])
def test_a_level_without_rois_still_gets_a_gradient(device, count):
    """DistributedDataParallel waits for one for every parameter."""
    call = pooled(extractor(), count=count)
    expected = call()
    with roiops.patch_mmcv():
        found = call()
    assert_close(found, expected)
    assert not found[-1].any()


def test_a_users_changes_to_an_extractor_keep_their_effect():
    class Coarsest(SingleRoIExtractor):
        def map_roi_levels(self, rois, num_levels):
            return torch.full((len(rois),), num_levels - 1)

    class Doubled(SingleRoIExtractor):
        def forward(self, feats, rois):
            return 2 * super().forward(feats, rois)

    class Shifted(ops.RoIAlign):
        def forward(self, input, rois):
            return super().forward(input, rois) + 1

    hooked, uneven = extractor(), extractor()
    hooked.roi_layers[1].register_forward_hook(lambda module, inputs, out: -out)
    uneven.roi_layers[2].sampling_ratio = 1
    for module in (extractor(type=Shifted), hooked, uneven):
        compare(pooled(module), fused=False)
    for kind in (Coarsest, Doubled):
        compare(pooled(extractor(kind=kind)), fused=True)
    with roiops.patch_mmcv(), pytest.raises(NotImplementedError, match="max"):
        pooled(extractor(pool_mode="max"))()


def test_classes_pickles_and_registries_are_untouched():
    from mmdet.registry import MODELS

    before = pickle.dumps((extractor(), batched_nms, MaxIoUAssigner(0.5, 0.5)))
    with roiops.patch_mmcv():
        assert pickle.dumps((extractor(), batched_nms, MaxIoUAssigner(0.5, 0.5))) == before
        assert MODELS.get("SingleRoIExtractor") is type(copy.deepcopy(extractor())) is SingleRoIExtractor


NMS_SETTINGS = [
    {"iou_threshold": 0.5},
    {"type": ops.nms, "iou_threshold": 0.3, "max_num": 20},
    {"type": "nms", "iou_threshold": 0.5, "score_threshold": 0.6, "max_num": 0},
    {"type": "nms", "iou_threshold": 0.5, "offset": 1},
    {"type": "soft_nms", "iou_threshold": 0.5},
    {"type": "soft_nms", "method": "gaussian", "sigma": 0.2, "min_score": 0.05, "offset": 1},
    {"type": "nms_rotated", "iou_threshold": 0.1},
    {"type": "nms_rotated", "iou_threshold": 0.3, "clockwise": False},
]


def detections(rotated=False):
    boxes = rotated_boxes(300) + torch.tensor([32, 32, 0, 0, 0]) if rotated else boxes_on_a_grid(300, 24, 16)
    return boxes, 0.1 + torch.rand(300), torch.randint(4, (300,))


@pytest.mark.parametrize("extra", [{}, {"split_thr": 300}, {"split_thr": -1, "max_num": 9}], ids=str)
@pytest.mark.parametrize("agnostic", [False, True, "by argument"])
@pytest.mark.parametrize("settings", NMS_SETTINGS)
def test_batched_nms(device, settings, agnostic, extra):
    inputs, config = detections(settings.get("type") == "nms_rotated"), ConfigDict({**settings, **extra})
    if agnostic is True:
        config.class_agnostic = True
    before = copy.deepcopy(config)
    compare(lambda: batched_nms(*inputs, config, class_agnostic=agnostic == "by argument"), fused=True)
    assert config == before


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(
    "config",
    [
        {"iou_thr": 0.5},
        {"type": "soft_nms", "method": "naive"},
        {"type": "soft_nms", "min_score": 5.0, "split_thr": 1},
        {"type": lambda boxes, scores: ops.nms(boxes, -scores, 0.1)},
    ],
)
def test_unusual_nms_settings_go_to_the_original(config):
    inputs = detections()
    compare(lambda: batched_nms(*inputs, config), fused=False)


def test_batched_nms_without_settings_only_sorts_and_bad_settings_still_fail():
    boxes, scores, classes = detections()
    with roiops.patch_mmcv():
        assert_close(batched_nms(boxes, scores, classes, None)[1], scores.argsort(descending=True))
        for config in (
            {"type": "nms"},
            {"type": "soft_nms", "max_num": 3},
            {"iou_threshold": 0.5, "typo": 1},
        ):
            with pytest.raises(TypeError):
                batched_nms(boxes, scores, classes, config)


def test_batched_nms_of_half_precision_scores_and_its_gradient(device):
    boxes, _, classes = detections()
    scores, config = (torch.randperm(300) / 512).half(), {"iou_threshold": 0.5}
    compare(lambda: with_gradients(lambda *two: batched_nms(*two, classes, config)[0], boxes, scores), True)


def assigned(assigner, boxes, truth, ignore=None):
    labels = torch.arange(len(truth)) * 7 % 5
    ignored = None if ignore is None else InstanceData(bboxes=ignore)

    def call():
        result = assigner.assign(
            InstanceData(priors=boxes), InstanceData(bboxes=truth, labels=labels), ignored
        )
        return result.num_gts, result.gt_inds, result.max_overlaps, result.labels

    return call


@pytest.mark.parametrize("ignoring", [None, "of candidates", "of ignored boxes"])
@pytest.mark.parametrize("low_quality", [None, "all", "first"])
def test_max_iou_assigner(device, deterministic, low_quality, ignoring):
    thresholds = [(0.7, 0.3), (0.5, 0.5), (0.5, (0.1, 0.4)), (0.25, 0.5), (0.0, 0.0)]
    for (positive, negative), least, lonely in itertools.product(
        thresholds, [0, 0.25, 0.5, -1], [False, True]
    ):
        boxes, truth = boxes_on_a_grid(150, 16, 9), boxes_on_a_grid(12, 16, 9)
        truth[9], boxes[100:110] = truth[2], boxes[:10]
        truth[5] += 100 * lonely
        assigner = MaxIoUAssigner(
            positive,
            negative,
            least,
            gt_max_assign_all=low_quality == "all",
            ignore_iof_thr=0.5 if ignoring else -1,
            ignore_wrt_candidates=ignoring == "of candidates",
            match_low_quality=bool(low_quality),
            gpu_assign_thr=5 if lonely else -1,
        )
        compare(assigned(assigner, boxes, truth, boxes[[0, 7]]), fused=True, atol=0, rtol=0)


def test_the_assigner_takes_box_objects_scored_boxes_and_float64(device):
    assigner, boxes, truth = MaxIoUAssigner(0.5, 0.4), boxes_on_a_grid(99) * 0.77, boxes_on_a_grid(5)
    for pair in (
        (HorizontalBoxes(boxes), HorizontalBoxes(truth)),
        (torch.cat([boxes, torch.rand(99, 1)], dim=1), truth),
        (boxes.double(), truth.double()),
    ):
        compare(assigned(assigner, *pair), fused=True, atol=0, rtol=0)


def test_unusual_assignments_go_to_the_original():
    class Halved(MaxIoUAssigner):
        def assign_wrt_overlaps(self, overlaps, gt_labels):
            return super().assign_wrt_overlaps(overlaps / 2, gt_labels)

    usual, boxes, truth = (
        MaxIoUAssigner(0.5, 0.4, ignore_iof_thr=0.5),
        boxes_on_a_grid(99),
        boxes_on_a_grid(5),
    )
    in_half = {"type": "BboxOverlaps2D", "dtype": "fp16", "scale": 512.0}
    for arguments in (
        (Halved(0.5, 0.4), boxes, truth),
        (MaxIoUAssigner(0.5, 1), boxes, truth),
        (MaxIoUAssigner(0.5, 0.4, iou_calculator=in_half), boxes, truth),
        (MaxIoUAssigner(0.5, 0.4, perm_repeat_gt_cfg={}), boxes, truth),
        (usual, boxes.bfloat16(), truth),
        (usual, boxes[:0], truth),
        (usual, boxes, truth[:0]),
        (usual, boxes, truth, torch.tensor([[0.0, 0, 999, 999]])),
    ):
        compare(assigned(*arguments), fused=False)
    other = assigned(MaxIoUAssigner(0.5, 0.4, iou_calculator={"type": "BboxOverlaps2D_GLIP"}), boxes, truth)
    expected = other()
    with roiops.patch_mmcv():
        assert_close(other(), expected, atol=0, rtol=0)


def test_torch_compile_gives_the_same():
    inputs, module = detections(), extractor()
    calls = [
        lambda: batched_nms(*inputs, {"iou_threshold": 0.5}),
        lambda: module([torch.ones(1, 3, 9, 9)] * 4, torch.tensor([[0.0, 1, 1, 300, 300]])),
        assigned(MaxIoUAssigner(0.5, 0.4), inputs[0], inputs[0][:4]),
    ]
    expected = [call() for call in calls]
    with roiops.patch_mmcv():
        assert_close([torch.compile(call, backend="eager")() for call in calls], expected)
