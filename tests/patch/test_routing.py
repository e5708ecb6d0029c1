"""Which calls reach our ops, and that each gives torchvision's result."""

from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode
from torchvision import ops, tv_tensors
from torchvision.ops import batched_nms, nms, roi_align, roi_pool

from roiops import patch_torchvision
from roiops._ops.pooling import shared as _pooling
from tests.patch.helpers import assert_near, libraries, profiled, random_boxes

RAW = torch.ops.torchvision
POOLINGS = {
    "roi_align": lambda x, rois: roi_align(x, rois, 3),
    "keywords": lambda x, rois: roi_align(
        boxes=rois, input=x, output_size=np.array([2, 3]), spatial_scale=0.5, sampling_ratio=2, aligned=True
    ),
    "box list": lambda x, rois: ops.RoIAlign(3, 0.25, 2)(x, [rois[:2, 1:], rois[2:, 1:]]),
    "roi_pool": lambda x, rois: roi_pool(x, rois, (2, 4), 0.25),
    "raw roi_align": lambda x, rois: RAW.roi_align(x, rois, 0.25, 2, 3, 2, False),
    "raw roi_pool": lambda x, rois: RAW.roi_pool(x, rois, 0.25, 2, 4)[0],
    "ps_roi_align": lambda x, rois: ops.PSRoIAlign((1, x.shape[1]), 0.25, 2)(x, rois),
    "ps_roi_pool": lambda x, rois: ops.ps_roi_pool(x, rois, (x.shape[1], 1), 0.125),
    "raw ps_roi_align": lambda x, rois: RAW.ps_roi_align(x, rois, 0.25, x.shape[1], 1, -1)[0],
    "raw ps_roi_pool": lambda x, rois: RAW.ps_roi_pool(x, rois, 0.125, 1, x.shape[1])[0],
}
each_pooling = pytest.mark.parametrize("pool", POOLINGS.values(), ids=POOLINGS)


def pooling_input(device="cpu"):
    torch.manual_seed(0)
    rois = torch.cat([torch.randint(2, (9, 1)), random_boxes(9)], dim=1)
    return torch.randn(2, 19, 16, 17).to(device).requires_grad_(), rois.to(device)


def gradient(out, x):
    return torch.autograd.grad(out.square().sum(), x)


def compare(call, runs):
    """`call` returns tensors, which the patch must not change. `runs` is the library that must make them."""
    expected = call()
    with patch_torchvision(), profiled() as ran:
        actual = call()
    assert libraries(ran) == {runs}
    for ours, theirs in zip(actual, expected, strict=True):
        assert_near(ours, theirs)
    return ran


@each_pooling
def test_pooling_and_its_gradient(pool, device_backend):
    x, rois = pooling_input(device_backend.device)
    compare(lambda: (out := pool(x, rois), *gradient(out, x)), "roiops")


@each_pooling
def test_inference_mode(pool):
    with torch.inference_mode():
        x, rois = pooling_input()
        compare(lambda: [pool(x, rois)], "roiops")


@each_pooling
def test_deterministic_mode(pool, device_backend, deterministic):
    x, rois = pooling_input(device_backend.device)
    with patch_torchvision(), profiled() as ran:
        first, second = (gradient(pool(x, rois), x)[0] for _ in range(2))
    assert torch.equal(first, second) and libraries(ran) == {"roiops"}


@each_pooling
def test_autocast_keeps_the_dtype_and_copies_nothing(pool, device_backend):
    x, rois = pooling_input(device_backend.device)
    half = x.detach().bfloat16()
    expected = pool(half.float(), rois)
    with (
        patch_torchvision(),
        torch.autocast(x.device.type, torch.bfloat16),
        mock.patch.object(_pooling, "forward", wraps=_pooling.forward) as forward,
    ):
        out = pool(half, rois)
    assert forward.call_args.args[1][0].data_ptr() == half.data_ptr()
    assert_near(out, expected.bfloat16(), 1e-2)


@each_pooling
@pytest.mark.parametrize("patched_first", [True, False])
def test_a_backward_pass_on_the_other_side_of_the_patch(pool, patched_first):
    x, rois = pooling_input()
    (expected,) = gradient(pool(x, rois), x)
    with patch_torchvision() if patched_first else nullcontext():
        out = pool(x, rois)
    with nullcontext() if patched_first else patch_torchvision():
        assert_near(gradient(out, x)[0], expected)


def test_the_raw_argmax_is_torchvisions(device_backend):
    x, rois = pooling_input(device_backend.device)
    rois[0, 1:] += 500  # empty bins
    compare(lambda: RAW.roi_pool(x, rois, 0.25, 2, 4), "roiops")
    with patch_torchvision():
        assert RAW.roi_pool(x, rois, 0.25, 2, 4)[1].is_contiguous()


def test_the_raw_channel_mapping_is_torchvisions(device_backend):
    x, rois = pooling_input(device_backend.device)
    x = x[:, :18].contiguous()
    compare(
        lambda: [*RAW.ps_roi_pool(x, rois, 0.25, 2, 3), *RAW.ps_roi_align(x, rois, 0.25, 3, 2, 2)], "roiops"
    )


@pytest.mark.skipif(not hasattr(RAW, "box_iou_rotated"), reason="this torchvision has no rotated IoU")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("fmt", ["cxcywhr", "xywhr", "xyxyxyxy"])
def test_rotated_iou(device_backend, fmt, dtype):
    rotated = torch.cat([random_boxes(30), torch.rand(30, 1) * 360], dim=1).to(device_backend.device, dtype)
    boxes = ops.box_convert(rotated, "cxcywhr", fmt)
    compare(
        lambda: [ops.box_iou(boxes[:9], boxes[9:], fmt), RAW.box_iou_rotated(rotated[:9], rotated[9:])],
        "roiops",
    )


def test_upright_iou_stays_with_torchvision():
    with patch_torchvision():
        assert ops.box_iou(torch.zeros(1, 4), torch.zeros(1, 4)).isnan().all()


def test_nms(device_backend):
    boxes, scores = random_boxes(99).to(device_backend.device), torch.rand(99).to(device_backend.device)
    idxs = torch.randint(3, (99,))
    scores.requires_grad_()
    wrapped = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=(99, 99))
    ran = compare(
        lambda: [
            nms(boxes, scores, 0.3),
            nms(wrapped, scores, 0.3),
            RAW.nms(boxes, scores, 0.3),
            batched_nms(boxes, scores, idxs, 0.3),
            batched_nms(boxes, scores, idxs > 0, 0.3),
            batched_nms(torch.empty(0), torch.empty(0), torch.empty(0), 0.3),
        ],
        "roiops",
    )
    assert ran == {"roiops::nms", "roiops::batched_nms"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nms_at_an_iou_that_equals_the_threshold(dtype):
    """On a CPU torchvision drops the box if the IoU, as a float32, was rounded up."""
    scores, classes, lengths = torch.tensor([2, 1], dtype=dtype), torch.zeros(2), set()
    for height in range(41):
        boxes, limit = torch.tensor([[0, 0, 10, 40], [0, 0, 10, height]], dtype=dtype), height / 40
        compare(
            lambda boxes=boxes, limit=limit: [
                nms(boxes, scores, limit),
                RAW.nms(boxes, scores, limit),
                batched_nms(boxes, scores, classes, limit),
            ],
            "roiops",
        )
        lengths.add(len(nms(boxes, scores, limit)))
    assert lengths == ({1, 2} if dtype is torch.float32 else {2})


def test_classes_stay_apart_in_a_subclass_with_negative_corners():
    boxes = tv_tensors.BoundingBoxes([[-60.0, -60, 20, 20]] * 2, format="XYXY", canvas_size=(99, 99))
    with patch_torchvision():
        assert batched_nms(boxes, torch.tensor([0.9, 0.8]), torch.tensor([0, 1]), 0.3).tolist() == [0, 1]


WRONG = {
    "four columns": lambda x, rois: roi_align(x, rois[:, 1:], 2),
    "five columns in a list": lambda x, rois: roi_pool(x, [rois], 2),
    "one dimension": lambda x, rois: roi_align(x, rois[0], 2),
    "no tensor": lambda x, rois: roi_align(x, None, 2),
    "integer features": lambda x, rois: roi_pool(x.long(), rois.long(), 2),
    "complex features": lambda x, rois: roi_align(x.cfloat(), rois.cfloat(), 2),
    "raw, four columns": lambda x, rois: RAW.roi_align(x, rois[:, 1:], 1.0, 2, 2, 2, False),
    "nms, five columns": lambda x, rois: nms(rois, rois[:, 0], 0.5),
    "nms, too few scores": lambda x, rois: nms(rois[:, 1:], rois[1:, 0], 0.5),
    "too many class ids": lambda x, rois: batched_nms(rois[1:, 1:], rois[1:, 0], rois[:, 0], 0.5),
}


@pytest.mark.parametrize("call", WRONG.values(), ids=WRONG)
def test_what_catches_torchvisions_error_catches_ours(call):
    with pytest.raises((RuntimeError, AssertionError, IndexError)) as theirs:
        call(*pooling_input())
    with patch_torchvision(), pytest.raises(theirs.type):
        call(*pooling_input())


@each_pooling
def test_a_vectorised_jacobian_and_torch_func(pool):
    x, rois = pooling_input()
    x = x[:, :2].detach()
    expected = torch.autograd.functional.jacobian(lambda x: pool(x, rois[:3]), x)
    with patch_torchvision():
        assert_near(
            torch.autograd.functional.jacobian(lambda x: pool(x, rois[:3]), x, vectorize=True), expected
        )
        assert_near(torch.func.jacrev(pool)(x, rois[:3]), expected)


def quantized(tensor):
    return torch.quantize_per_tensor(tensor.detach(), 0.5, 10, torch.quint8)


UNSERVED = {
    "negative threshold": lambda x, rois: nms(rois[:, 1:], rois[:, 1], -1.0),
    "NaN threshold": lambda x, rois: batched_nms(rois[:, 1:], rois[:, 1], rois[:, 0], torch.nan),
    "scale 0": lambda x, rois: gradient(roi_align(x, rois, 2, 0.0), x)[0],
    "negative scale": lambda x, rois: gradient(roi_pool(x, rois, 2, -0.01), x)[0],
    "many samples": lambda x, rois: roi_align(x[:, :1], rois[:1], 1, 0.25, 1025),
    "many bins": lambda x, rois: roi_pool(x[:, :1], rois[:1], (1, 20_000), 0.25),
    "quantized nms": lambda x, rois: nms(quantized(rois[:, 1:]), quantized(rois[:, 1]), 0.3),
    "quantized roi_align": lambda x, rois: roi_align(
        quantized(x[:1]), quantized(rois[rois[:, 0] == 0]), 2, 0.25
    ).int_repr(),
}


@pytest.mark.filterwarnings("ignore:.*quantize")
@pytest.mark.parametrize("call", UNSERVED.values(), ids=UNSERVED)
@pytest.mark.parametrize("autocast", [False, True])
def test_what_we_do_not_serve_stays_with_torchvision(call, autocast):
    x, rois = pooling_input()
    with torch.autocast("cpu", enabled=autocast):
        compare(lambda: [call(x, rois)], "torchvision")


@each_pooling
@pytest.mark.parametrize("mode", [lambda: torch.device("meta"), FakeTensorMode], ids=["meta", "fake"])
def test_tensors_without_data_stay_with_torchvision(pool, mode):
    with patch_torchvision(), profiled() as ran, mode():
        x = torch.empty(2, 4, 16, 17, requires_grad=True)
        assert gradient(pool(x, torch.empty(9, 5)), x)[0].shape == x.shape
    assert libraries(ran) == {"torchvision"}


@each_pooling
@pytest.mark.parametrize("autocast", [False, True])
def test_a_dispatch_mode_works_during_and_after_the_patch(pool, autocast):
    x, rois = pooling_input()

    def call():
        with FlopCounterMode(display=False), torch.autocast("cpu", enabled=autocast):
            return gradient(pool(x * 1, rois), x)[0]

    expected = call()
    for _ in range(2):
        with patch_torchvision():
            assert_near(call(), expected)
        assert torch.equal(call(), expected)


@pytest.mark.parametrize("pool", [roi_align, roi_pool])
def test_a_box_list_longer_than_the_batch_is_an_error(pool):
    with patch_torchvision(), pytest.raises(IndexError, match="at most the batch's 1 images"):
        pool(torch.ones(1, 1, 4, 4), [random_boxes(1)] * 2, 2)


@pytest.mark.parametrize(
    ("names", "options", "scales", "fused"),
    [
        ("0123", {}, None, True),
        ("2", {}, None, True),
        ("32x1y", {}, None, True),
        ("0123", {"canonical_scale": 56, "canonical_level": 3}, None, True),
        ("02", {}, None, False),
        ("0123", {}, [0.2, 0.1, 0.05, 0.025], False),
    ],
    ids=["all", "one", "absent names", "canonical", "a gap", "scales set by hand"],
)
def test_multiscale(names, options, scales, fused, device_backend):
    device = device_backend.device
    maps = {str(i): torch.randn(2, 3, 64 >> i, 80 >> i).to(device).requires_grad_() for i in range(4)}
    sides = torch.tensor([20, 111, 112, 150, 223, 224, 447, 448, 600.0], device=device)[:, None]
    boxes = [sides * torch.tensor([0, 0, 1, 1], device=device), random_boxes(6, 200).to(device)]
    used = [level for name, level in maps.items() if name in names]

    def call():
        pooler = ops.MultiScaleRoIAlign(list(names), 3, 2, **options)
        if scales:
            pooler.scales, pooler.map_levels = scales, ops.poolers.LevelMapper(2, 5)
        out = pooler(maps, boxes, [(256, 300), (200, 320)])
        return out, *gradient(out, used)

    assert ("roiops::roi_align" not in compare(call, "roiops")) == fused


def test_multiscale_with_two_maps_of_one_stride_is_fused(device_backend):
    """As in MobileNet. torchvision pools nothing from the second, whose gradient is zeros."""
    maps = {name: torch.randn(3, 2, 8, 10).to(device_backend.device).requires_grad_() for name in "01"}
    boxes = [random_boxes(count, 600).to(device_backend.device) for count in (4, 0, 7)]

    def call():
        out = ops.MultiScaleRoIAlign(["0", "1"], 3, 2)(maps, boxes, [(256, 320)] * 3)
        return out, *gradient(out, list(maps.values()))

    assert "roiops::pyramid_roi_align" in compare(call, "roiops")
