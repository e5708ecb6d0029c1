"""The real launch path, with torch's side of it faked."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import roiops
from roiops import _native
from tests import emulator

BOXES = torch.tensor([[0.0, 0, 2, 2], [1, 1, 3, 3]])
CALLS = {
    "roi_pool": lambda: (
        roiops.roi_pool(torch.ones(1, 1, 4, 4, requires_grad=True), [BOXES], 2).sum().backward()
    ),
    "nms": lambda: roiops.nms(BOXES, torch.ones(2), 0.5),
    "padded_nms": lambda: roiops.padded_nms(BOXES[None], torch.ones(1, 2), 0.5, 3),
    "propose": lambda: roiops.propose(
        BOXES, torch.ones(1, 2), BOXES[None], torch.ones(1, 2), 1, 2, level_sizes=[1, 1]
    ),
    "match_boxes": lambda: roiops.match_boxes(BOXES, BOXES, 0.3, 0.7, True),
    "grid_anchors": lambda: roiops.grid_anchors(BOXES, 2, 16),
    "box_iou": lambda: roiops.box_iou(BOXES, BOXES),
    "encode_boxes": lambda: roiops.encode_boxes(BOXES, BOXES),
    "decode_boxes": lambda: roiops.decode_boxes(BOXES, BOXES),
}


@pytest.mark.parametrize("name", CALLS)
def test_each_launch_is_on_the_current_stream_inside_a_device_guard(name):
    launches = []

    @contextmanager
    def guard(device):
        stream.return_value += 16
        yield
        launches.append((device, emulator.controls().emulator_last_stream() == stream.return_value))

    with (
        mock.patch.multiple(_native, core=emulator.core(), uses_cuda=lambda tensor: True),
        mock.patch.object(torch.cuda, "device", guard),
        mock.patch.object(
            torch._C, "_cuda_getCurrentRawStream", create=True, return_value=id(name)
        ) as stream,
    ):
        CALLS[name]()
    assert set(launches) == {(BOXES.device, True)}
