"""Whole detectors through the link, and the same under the patch."""

import pytest
import torch
from mmdet.structures import DetDataSample
from mmdet.structures.mask import BitmapMasks
from mmengine.registry import MODELS, DefaultScope
from mmengine.structures import InstanceData
from torch.testing import assert_close

import roiops
from tests.mmdetection.helpers import needs_mmrotate
from tests.mmdetection.models import CONFIGS, small_config

SIZE = (128, 160)
each_model = pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[needs_mmrotate] * (at[0] == "mmrotate")) for name, at in CONFIGS.items()],
)


def batch(name):
    samples = []
    for shift in (0, 9):
        if CONFIGS[name][0] == "mmrotate":
            from mmrotate.structures import RotatedBoxes

            boxes = RotatedBoxes(torch.tensor([[50.0 + shift, 40, 60, 30, 0.4], [100, 80, 70, 50, -0.9]]))
        else:
            boxes = torch.tensor([[10.0 + shift, 12, 70, 60], [40, 20, 155, 125]])
        sample = DetDataSample(metainfo={"img_shape": SIZE, "ori_shape": SIZE, "scale_factor": (1.0, 1.0)})
        sample.gt_instances = InstanceData(bboxes=boxes, labels=torch.tensor([1, 3]))
        if name == "mask_rcnn":
            sample.gt_instances.masks = BitmapMasks((torch.rand(2, *SIZE) > 0.5).byte().numpy(), *SIZE)
        samples.append(sample)
    return {"inputs": list(torch.randint(256, (2, 3, *SIZE), dtype=torch.uint8)), "data_samples": samples}


@pytest.fixture
def model(name):
    with DefaultScope.overwrite_default_scope(CONFIGS[name][0]):
        __import__(f"{CONFIGS[name][0]}.models")
        torch.manual_seed(0)
        yield MODELS.build(small_config(name).model).to("cuda" if torch.cuda.is_available() else "cpu")


def losses_and_gradients(model, name):
    torch.manual_seed(1)
    model.train().zero_grad()
    total, losses = model.parse_losses(model(**model.data_preprocessor(batch(name), True), mode="loss"))
    total.backward()
    return losses, {key: value.grad for key, value in model.named_parameters() if value.requires_grad}


@each_model
def test_a_training_step(model, name):
    losses, gradients = expected = losses_and_gradients(model, name)
    assert all(loss.isfinite() for loss in losses.values()) and losses["loss"] > 0
    assert all(each is not None and each.isfinite().all() for each in gradients.values())
    with roiops.patch_mmcv():
        assert_close(losses_and_gradients(model, name), expected, atol=1e-4, rtol=1e-3)
    with torch.no_grad():
        length = torch.stack([each.norm() for each in gradients.values()]).norm()
        for key, value in model.named_parameters():
            value -= 1e-3 / length * gradients.get(key, 0)
    assert losses_and_gradients(model, name)[0]["loss"] < losses["loss"]


@each_model
def test_inference(model, name):
    def detections():
        torch.manual_seed(1)
        images = 1 if name == "guided_anchoring" else 2  # mmcv's masked convolution takes only one
        data = {key: value[:images] for key, value in batch(name).items()}
        with torch.no_grad():
            found = [each.pred_instances for each in model.eval().test_step(data)]
        return [{key: getattr(value, "tensor", value) for key, value in each.items()} for each in found]

    expected = detections()
    assert all(len(each["scores"]) > 1 for each in expected)
    with roiops.patch_mmcv():
        assert_close(detections(), expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("name", ["mask_rcnn"])
def test_a_training_step_in_mixed_precision(model, name):
    with torch.autocast(next(model.parameters()).device.type, torch.bfloat16):
        expected, _ = losses_and_gradients(model, name)
        with roiops.patch_mmcv():
            found, _ = losses_and_gradients(model, name)
    assert found["loss"].isfinite()
    assert_close(found, expected, atol=0, rtol=0.1)
