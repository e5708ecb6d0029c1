"""The less usual ways to give an argument, all of which torchvision takes."""

from inspect import signature

import numpy as np
import pytest
import torch

import roiops
from tests.ops.helpers import assert_same, moved
from tests.ops.tables import CALLS, FUNCTIONS, each_function

POOLING = [name for name in FUNCTIONS if "output_size" in signature(CALLS[name][0]).parameters]


@each_function
@pytest.mark.parametrize(
    "form",
    [
        lambda x: torch.tensor([x], dtype=torch.float64),
        lambda x: torch.tensor(x, dtype=torch.float64),
        np.array,
        np.float64,
    ],
    ids=["one element", "no dimension", "array", "numpy"],
)
def test_a_number_may_be_a_tensor_or_an_array(name, form):
    op, (arguments, *_) = CALLS[name]
    assert_same(op(*(form(x) if type(x) is float else x for x in arguments)), op(*arguments))


@pytest.mark.parametrize("name", POOLING)
@pytest.mark.parametrize("form", [np.array, torch.tensor, torch.Size, lambda size: [*np.array(size)]])
def test_an_output_size_may_be_an_array(name, form):
    op, ((features, boxes, _, *rest), *_) = CALLS[name]
    assert_same(op(features, boxes, form([2, 3]), *rest), op(features, boxes, (2, 3), *rest))


def test_class_ids_may_be_flags(each_device):
    boxes, scores, classes, threshold = moved(CALLS["batched_nms"][1][0], each_device)
    expected = roiops.batched_nms(boxes, scores, (classes > 0).long(), threshold)
    assert_same(roiops.batched_nms(boxes, scores, classes > 0, threshold), expected)


def test_an_empty_list_of_boxes_needs_no_columns(each_device):
    none, expected = torch.empty(0, device=each_device), torch.empty(0, dtype=torch.int64)
    assert_same(roiops.nms(none, none, 0.5), expected)
    assert_same(roiops.batched_nms(none, none, none, 0.5), expected)
