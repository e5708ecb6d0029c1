"""How many ops and waits for the device a patched detector makes outside its network."""

import pytest
import torch
from torch import nn
from torchvision.ops import nms

from benchmarks.launches import count
from roiops import patch_torchvision
from tests.patch.detectors import KINDS, RCNNS, batch, build, detect

every_kind = pytest.mark.parametrize("kind", KINDS)


def warm_count(model, step):
    step()  # the poolers work out their strides once
    return count(model, step)


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (lambda x: x.view(2, 2).T[0], (0, 0, 0)),
        (lambda x: x.view(2, 2).T.flatten() + 1, (2, 0, 0)),
        (lambda x: x.sum().item(), (2, 1, 0)),
        (lambda x: x.tolist(), (1, 1, 0)),
        (lambda x: x[x > 0], (2, 1, 0)),
        (lambda x: x.__setitem__(x > 0, 1), (2, 0, 0)),
        (lambda x: torch.where(x), (1, 1, 0)),
        (lambda x: nms(x[None], x[:1], 0.5), (1, 1, 0)),
        (lambda x: x[[0, 2]], (2, 0, 1)),
        (lambda x: torch.tensor(0.5, device=x.device), (1, 0, 1)),
        (lambda x: (torch.arange(2) + 1).to(x.device).to(x.device), (3, 0, 1)),
        (lambda x: torch.tensor([1]).to(x.device, non_blocking=True), (1, 0, 0)),
    ],
)
def test_the_counter(step, expected):
    model, x = nn.ModuleDict({"backbone": nn.Tanh()}), torch.ones(4)
    counts = count(model, lambda: step(model.backbone(x)))
    assert (counts.ops, counts.reads, counts.uploads) == expected


@every_kind
def test_inference_on_two_images_takes_90_ops_and_2_syncs_at_most(kind, device_backend):
    model, (images, _) = build(kind, device_backend.device), batch(kind, 2, device_backend.device)
    with patch_torchvision():
        counts = warm_count(model, lambda: detect(model, images))
    assert counts.ops <= 90 and counts.syncs <= 2


@every_kind
@pytest.mark.parametrize("same_size", [False, True])
def test_each_further_image_adds_only_its_resizing_padding_and_masks(kind, same_size):
    model, (images, _) = build(kind), batch(kind, 7, same_size=same_size)
    with patch_torchvision():
        few, many = (warm_count(model, lambda n=n: detect(model, images[:n])) for n in (2, 7))
    once = 7 * (kind in RCNNS)  # to number the RoIs, and to pad them if the images have unequal numbers
    assert many.ops - few.ops <= 5 * (2 * (not same_size) + (kind == "Mask")) + once
    assert many.syncs == few.syncs


@every_kind
def test_training_takes_half_of_what_the_ops_alone_leave(kind):
    model, data = build(kind).train(), batch(kind)
    with patch_torchvision(detectors=False):
        before = warm_count(model, lambda: model(*data))
    with patch_torchvision():
        after = count(model, lambda: model(*data))
    assert after.ops <= before.ops / 2 and after.reads <= before.reads / 2 and not after.uploads
