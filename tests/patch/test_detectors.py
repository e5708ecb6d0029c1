"""Patched detectors give torchvision's detections, losses and gradients."""

import math

import pytest
import torch
from torchvision import tv_tensors
from torchvision.models.detection import roi_heads
from torchvision.models.detection.image_list import ImageList

import roiops
from roiops import patch_torchvision
from roiops._adapters.torchvision.detection import matching
from tests.patch.detectors import KINDS, assert_same, batch, build, compare, detect, train
from tests.patch.helpers import libraries, profiled, random_boxes
from tests.patch.replacing import outcomes

every_kind = pytest.mark.parametrize("kind", KINDS)
every_family = pytest.mark.parametrize("kind", ["Mask", "RetinaNet", "FCOS", "SSD"])


def last_stage(model):
    return getattr(model, "roi_heads", model)


@every_kind
def test_detections(kind, device_backend):
    model, (images, _) = build(kind, device_backend.device), batch(kind, 3, device_backend.device)
    found = compare(lambda: detect(model, images))
    assert all(len(found[f"scores {i}"].unique()) >= 10 for i in range(3))
    assert len(torch.cat([found[f"labels {i}"] for i in range(3)]).unique()) > 1


@every_kind
def test_losses_gradients_and_random_draws(kind, device_backend):
    model, data = build(kind, device_backend.device), batch(kind, 3, device_backend.device, (3, 0, 5))
    if device_backend.kind == "cuda" and kind.startswith("SSD"):
        data = batch(kind, 3, device_backend.device, (1, 0, 1))  # there, competing claims to an anchor race
    assert all(value.isfinite().all() for value in compare(lambda: train(model, *data)).values())


@every_family
@pytest.mark.parametrize("count", [1, 3])
def test_images_of_one_size(kind, count):
    model, (images, targets) = build(kind), batch(kind, count, same_size=True)
    compare(lambda: detect(model, torch.stack(images)) | train(model, images, targets))


@every_kind
def test_a_batch_with_no_objects(kind):
    model, data = build(kind), batch(kind, objects=[0])
    compare(lambda: train(model, *data), passes_on=kind in ("FCOS", "SSD", "SSDlite"))


@pytest.mark.parametrize("kind", ["Faster", "RetinaNet", "FCOS", "SSD"])
def test_true_boxes_that_overlap_no_anchor_repeat_or_are_tiny_or_huge(kind):
    model, (images, targets) = build(kind), batch(kind, objects=[4])
    targets[0]["boxes"][1] += 900
    targets[1]["boxes"][2], targets[1]["labels"][:3] = targets[1]["boxes"][0], torch.tensor([1, 0, 2])
    targets[1]["boxes"][[1, 3]] = torch.tensor([[31.0, 7, 33, 10], [0, 0, 73, 53]])
    compare(lambda: train(model, images, targets))


def test_ssd_with_too_few_negatives():
    model, data = build("SSD"), batch("SSD")
    model.neg_to_pos_ratio = 1000.5
    compare(lambda: train(model, *data))


def test_fcos_matches_a_crowded_batch_in_groups(monkeypatch):
    model, data = build("FCOS"), batch("FCOS", 5, objects=(2, 3, 9, 0, 1))
    monkeypatch.setattr(matching, "_PAIRS", 3500)
    assert list(matching._groups([2, 3, 9, 0, 1], 6)) == [slice(0, 2), slice(2, 3), slice(3, 5)]
    compare(lambda: train(model, *data))


@every_family
def test_bad_targets_raise_as_in_torchvision(kind):
    def message(targets):
        with pytest.raises((AssertionError, IndexError, RuntimeError)) as error:
            model(images, targets)
        return error.type, str(error.value)

    model, (images, flat), (_, unknown) = build(kind), batch(kind), batch(kind)
    flat[1]["boxes"][2, 3] = flat[1]["boxes"][2, 1]
    unknown[0]["labels"][:] = 9
    expected = message(flat), message(None), message(unknown)[0]
    assert "at index 1" in expected[0][1]
    with patch_torchvision():
        assert (message(flat), message(None), message(unknown)[0]) == expected


@every_family
@pytest.mark.parametrize(
    ("settings", "passes_on"),
    [
        ({"score_thresh": 1.0}, False),
        ({"score_thresh": -1, "topk_candidates": 3, "detections_per_img": 10**12}, False),
        ({"score_thresh": 0.4, "nms_thresh": 0.1, "topk_candidates": 10**12}, False),
        ({"detections_per_img": -2}, True),
        ({"detections_per_img": 0}, True),
        ({"nms_thresh": -1.0}, True),
        ({"score_thresh": torch.tensor(0.35)}, True),
    ],
    ids=str,
)
def test_settings_of_the_last_stage(kind, settings, passes_on):
    model, (images, _) = build(kind), batch(kind)
    vars(last_stage(model)).update(settings)
    if kind == "Mask":
        model.rpn._post_nms_top_n["testing"] = 9
    compare(lambda: detect(model, images), passes_on=passes_on)


@pytest.mark.parametrize("kind", ["Faster", "RetinaNet", "SSD"])
def test_nms_in_a_detector_at_an_iou_that_equals_the_threshold(kind):
    """The IoU of two detections is a float32, and the threshold is the double just below it."""

    def found():
        return {key: value for key, value in detect(model, images).items() if key.endswith("0")}

    model, images = build(kind).eval(), batch(kind)[0][:1]
    model.transform.postprocess = lambda result, *_: result
    last_stage(model).nms_thresh = 1.0
    with patch_torchvision():
        boxes, labels = found()["boxes 0"], found()["labels 0"]
        iou = (roiops.box_iou(boxes, boxes) * (labels[:, None] == labels)).triu(1)
        last_stage(model).nms_thresh = math.nextafter(iou.max().item(), 0)
        assert not torch.equal(found()["boxes 0"], boxes)
        last_stage(model).nms_thresh = iou.max().item()
        assert torch.equal(found()["boxes 0"], boxes)


@pytest.mark.parametrize(
    "settings", [{"score_thresh": 0.6}, {"score_thresh": 2}, {"min_size": 14}, {"nms_thresh": 0.2}], ids=str
)
def test_settings_of_the_rpn(settings, device_backend):
    def proposals():
        seen = []
        with model.rpn.register_forward_hook(lambda _, __, out: seen.extend(out[0])):
            return detect(model, images) | dict(enumerate(seen))

    model, (images, _) = build("Mask", device_backend.device), batch("Mask", 2, device_backend.device)
    usual = len(proposals()[0])
    vars(model.rpn).update(settings)
    assert len(compare(proposals, passes_on=settings == {"score_thresh": 2})[0]) < usual
    with patch_torchvision(), profiled() as ran:
        detect(model, images)
    assert ("roiops::propose" in ran) == (device_backend.kind != "cpu")


def test_scores_at_the_thresholds():
    """The RPN keeps a score that equals its threshold, and the last stage drops one."""
    model, (images, _) = build("Faster"), batch("Faster")
    model.rpn.head.cls_logits.register_forward_hook(lambda _, __, out: -(out + 0.3).relu())
    model.rpn._pre_nms_top_n["testing"], model.rpn.score_thresh = 10**4, 0.5
    model.roi_heads.box_predictor.cls_score.register_forward_hook(lambda _, __, out: out * 0)
    for threshold, count in ((0.25, 0), (0.2499, 12)):
        model.roi_heads.score_thresh = threshold
        with patch_torchvision():
            assert len(detect(model, images)["scores 0"]) == count


def test_tiny_detections_are_dropped():
    model, (images, _) = build("Faster"), batch("Faster")
    with torch.no_grad():
        model.roi_heads.box_predictor.bbox_pred.bias[[6, 11]] = -60
    assert compare(lambda: detect(model, images))["labels 0"].unique().tolist() == [3]


@pytest.mark.parametrize("kind", ["RetinaNet", "FCOS", "SSD"])
def test_nan_scores_take_no_place(kind):
    def spoil(_, __, out):
        out["cls_logits"][:, ::3, 1] = torch.nan

    model, (images, _) = build(kind), batch(kind)
    model.head.register_forward_hook(spoil)
    assert len(compare(lambda: detect(model, images), passes_on=kind != "SSD")["scores 0"]) >= 10


@every_kind
def test_detections_carry_a_gradient_and_may_be_changed_in_place(kind):
    def attack():
        results = {}
        for index, found in enumerate(model(images)):
            found["boxes"] *= 2
            for key in ("boxes", "scores", "masks", "keypoints_scores"):
                if key in found:
                    (gradient,) = torch.autograd.grad(
                        found[key].square().sum(), images[index], retain_graph=True
                    )
                    results |= {f"{key} {index}": found[key], f"gradient of {key} {index}": gradient}
        return results

    model, images = build(kind).eval(), [image.requires_grad_() for image in batch(kind)[0]]
    assert all(value.any() for value in compare(attack).values())


@every_kind
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_changing_one_images_results_leaves_a_loss_on_anothers_valid(kind, mode):
    def learn():
        with mode():
            detections = model(images)
        weight, loss = torch.tensor(0.5, requires_grad=True), 0
        for found in detections:
            for key, values in found.items():
                if key in ("boxes", "scores"):
                    values *= weight
                loss = loss + (values.clamp_(max=20) * weight).square().sum()
        return {"loss": loss, "gradient": torch.autograd.grad(loss, weight)[0]}

    model, images = build(kind).eval(), batch(kind)[0]
    assert all(value > 0 for value in compare(learn).values())


@every_family
def test_inference_mode(kind):
    model, images = build(kind), batch(kind)[0]
    with torch.inference_mode():
        compare(lambda: detect(model, images))


@every_family
def test_double_precision(kind):
    model, (images, targets) = build(kind).double(), batch(kind)
    images = [image.double() for image in images]
    compare(lambda: detect(model, images), 1e-10)
    compare(lambda: train(model, images, targets), 1e-5, passes_on=None)  # float32 targets
    for target in targets:
        target["boxes"] = target["boxes"].double()
    compare(lambda: train(model, images, targets), 1e-10)


@every_family
@pytest.mark.parametrize("how", ["autocast float16", "autocast bfloat16", "float16"])
def test_half_precision(kind, how, device_backend):
    """Scores tie here, and torchvision leaves the order of ties open, so this compares the sorted scores."""

    def run():
        with torch.autocast(device.type, dtype, enabled=automatic):
            found = detect(model, images)
            torch.manual_seed(2)
            losses = model.train()(images, targets) if automatic else {}
        return {name: (value.dtype, value.shape[1:]) for name, value in found.items()}, found, losses

    device, automatic, dtype = device_backend.device, "autocast" in how, getattr(torch, how.split()[-1])
    model, (images, targets) = build(kind, device), batch(kind, 2, device)
    if not automatic:
        model, images = model.half(), [image.half() for image in images]
    with patch_torchvision(detectors=False):  # torchvision's own ops lack some of these dtypes
        kinds, found, losses = run()
    with patch_torchvision(), outcomes() as rows:
        our_kinds, our_found, our_losses = run()
    assert any(name.endswith("postprocess_detections") for name in rows.served)
    assert our_kinds == kinds
    assert_same({0: our_found["scores 0"][:8]} | our_losses, {0: found["scores 0"][:8]} | losses, 0.02)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_masks_in_half_precision_boxes(dtype):
    torch.manual_seed(0)
    masks, boxes = torch.rand(20, 1, 7, 7), random_boxes(20, 200).to(dtype)
    compare(lambda: {"masks": roi_heads.paste_masks_in_image(masks, boxes, (310, 310))})


@pytest.mark.parametrize("kind", ["Keypoint", "Mask", "SSD"])
@pytest.mark.parametrize("same_size", [False, True])
@pytest.mark.parametrize(
    "settings",
    [{}, {"min_size": (40, 52, 64), "size_divisible": 7}, {"_skip_resize": True}, {"image_std": [0.5]}],
    ids=str,
)
def test_the_transform_gives_the_same_bits(kind, same_size, settings):
    def run():
        torch.manual_seed(0)
        batched, resized = transform(images, targets)
        results = {
            "pixels": batched.tensors,
            "sizes": torch.tensor(batched.image_sizes),
            "next": torch.rand(1),
        }
        assert batched.tensors.is_contiguous()
        return results | {(i, key): value for i, each in enumerate(resized) for key, value in each.items()}

    transform, (images, targets) = build(kind).transform, batch(kind, 3, same_size=same_size)
    vars(transform).update(settings)
    compare(run, 0, passes_on="image_std" in settings)
    assert_same(targets[0], batch(kind, 3, same_size=same_size)[1][0], 0)


@pytest.mark.parametrize("kind", ["Faster", "SSD", "SSDlite"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_anchors_have_the_same_bits_and_follow_changes(kind, dtype):
    def run():
        return dict(enumerate(generator(images, maps)))

    model = build(kind)
    generator = getattr(model, "rpn", model).anchor_generator
    images = ImageList(torch.empty(2, 0, 2300, 301), [(1, 1)] * 2)
    maps = [torch.empty(2, 0, 37 >> level, 23 >> level, dtype=dtype) for level in range(5)]
    before = compare(run, 0)
    getattr(generator, "cell_anchors" if kind == "Faster" else "_wh_pairs")[1].mul_(4)
    generator.clip = False
    assert not torch.equal(compare(run, 0)[0], before[0])


def test_the_tensors_of_transforms_v2_and_grey_images():
    model, (images, targets) = build("Mask"), batch("Mask")
    for image, target in zip(images, targets, strict=True):
        target["boxes"] = tv_tensors.BoundingBoxes(
            target["boxes"].long(), format="XYXY", canvas_size=image.shape[1:]
        )
        target["masks"], target["name"] = tv_tensors.Mask(target["masks"]), "a"
    compare(lambda: train(model, [tv_tensors.Image(image) for image in images], targets), passes_on=True)
    compare(lambda: detect(model, [images[0][:1], images[1]]), passes_on=True)


@every_family
def test_training_after_inference_mode_and_nothing_stays_on_the_model(kind):
    def attributes():
        return [sorted(vars(module)) for module in model.modules()], list(model.state_dict())

    model, (images, targets) = build(kind), batch(kind)
    before, expected = attributes(), train(build(kind), images, targets)
    with patch_torchvision(), profiled() as ran:
        with torch.inference_mode():
            model.eval()(images)
        assert_same(train(model, images, targets), expected)
    assert attributes() == before and libraries(ran) == {"roiops"}
