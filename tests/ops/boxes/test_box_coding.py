"""`encode_boxes` and `decode_boxes`."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.models.detection._utils import BoxCoder

import roiops
from roiops import decode_boxes, encode_boxes, reference
from tests.ops.helpers import (
    FLOATS,
    INF,
    NAN,
    WORKING,
    assert_near,
    assert_refuses,
    assert_same,
    each_dtype,
    each_refusal,
    natively,
    normal,
    random_boxes,
    with_gradient,
)

WEIGHTS = (10.0, 8.0, 5.0, 3.0)
# A corner is a difference of numbers of up to some hundred pixels, so its error does not shrink with it.
PIXELS = {"rtol": 1e-5, "atol": 2e-4}


@each_dtype([*FLOATS, torch.uint8, torch.int64])
def test_a_worked_example(each_device, dtype):
    anchors = torch.tensor([[100, 200, 120, 240]], dtype=dtype, device=each_device)
    boxes = torch.tensor([[100, 200, 140, 220]], dtype=dtype, device=each_device)
    work = dtype if dtype == torch.float64 else torch.float32
    deltas = torch.tensor([[0.5, -0.25, math.log(2), -math.log(2)]], dtype=work, device=each_device)
    weighted = deltas * deltas.new_tensor(WEIGHTS)
    assert_near([encode_boxes(boxes, anchors), encode_boxes(boxes, anchors, WEIGHTS)], [deltas, weighted])
    assert_near(
        [decode_boxes(deltas, anchors), decode_boxes(weighted, anchors, WEIGHTS)], [boxes.to(work)] * 2
    )


@each_dtype(WORKING)
def test_growth_is_capped_after_the_weights_are_taken_out(each_device, dtype):
    deltas = torch.tensor([[0, 0, 25, INF], [0, 0, 5 * math.log(62), -INF]], dtype=dtype, device=each_device)
    anchors = torch.tensor([[-8, -8, 8, 8]] * 2, device=each_device)
    boxes, gradient = with_gradient(
        decode_boxes, deltas, anchors, WEIGHTS, grad=torch.tensor([[0, 0, 1, 1]] * 2)
    )
    assert_near(boxes, torch.tensor([[-500, -500, 500, 500], [-496, 0, 496, 0]], dtype=dtype))
    assert_near(gradient, torch.tensor([[1.6, 2, 0, 0], [1.6, 2, 99.2, 0]], dtype=dtype))


def test_a_nan_delta_spoils_only_its_own_axis(each_device):
    deltas = torch.tensor([[0, 0, NAN, 0], [0, NAN, 0, 0]], device=each_device)
    boxes = decode_boxes(deltas, torch.tensor([[1, 2, 3, 4]] * 2, device=each_device))
    assert_same(boxes, torch.tensor([[NAN, 2, NAN, 4], [1, NAN, 3, NAN]]))


@given(
    count=st.sampled_from([0, 1, 5, 86, 257]),
    tail=st.sampled_from([(4,), (12,), (1, 4), (3, 4)]),
    dtypes=st.tuples(st.sampled_from(FLOATS), st.sampled_from([*WORKING, torch.int32])),
    weights=st.tuples(*[st.floats(1, 20)] * 4),
)
def test_decoding_and_its_gradient_match_the_reference(each_device, count, tail, dtypes, weights):
    deltas, anchors = normal(count, *tail, dtype=dtypes[0]), random_boxes(count, dtype=dtypes[1])
    found = with_gradient(decode_boxes, deltas.to(each_device), anchors.to(each_device), weights)
    expected = with_gradient(reference.decode_boxes, deltas, anchors, weights)
    assert_near(found[0], expected[0], **PIXELS)
    assert_near(found[1], expected[1], rtol=max(torch.finfo(dtypes[0]).eps, 1e-5), atol=2e-4)


@given(
    count=st.sampled_from([0, 1, 5, 256, 257]),
    dtypes=st.tuples(*[st.sampled_from([*FLOATS, torch.int32])] * 2),
    weights=st.tuples(*[st.floats(0.1, 20)] * 4),
)
def test_encoding_matches_the_reference_and_decoding_undoes_it(each_device, count, dtypes, weights):
    boxes, anchors = (random_boxes(count, seed=seed, dtype=dtype) for seed, dtype in enumerate(dtypes))
    deltas = encode_boxes(boxes.to(each_device), anchors.to(each_device), weights)
    assert_near(deltas, reference.encode_boxes(boxes, anchors, weights))
    assert_near(decode_boxes(deltas, anchors.to(each_device), weights), boxes.to(deltas.dtype), **PIXELS)


def assert_matches_torchvision(boxes, anchors, device):
    coder, deltas = BoxCoder(WEIGHTS), normal(len(anchors), 12) * 4
    assert_near(
        encode_boxes(boxes.to(device), anchors.to(device), WEIGHTS),
        coder.encode_single(boxes, anchors),
        rtol=1e-5,
        atol=1e-4,
    )
    assert_near(
        decode_boxes(deltas.to(device), anchors.to(device), WEIGHTS),
        coder.decode_single(deltas, anchors),
        **PIXELS,
    )


def test_matches_torchvision(each_device):
    assert_matches_torchvision(random_boxes(300), random_boxes(300, seed=1), each_device)


@natively
def test_matches_torchvision_on_real_proposals(each_device, proposals):
    assert_matches_torchvision(proposals["boxes"][:2000], proposals["rois_train"][:, 1:], each_device)


@pytest.mark.parametrize("tail", [(4,), (8,), (2, 4)], ids=str)
def test_gradcheck(each_device, tail):
    deltas, anchors = normal(2, *tail).double().to(each_device), random_boxes(2).to(each_device)
    deltas[0, ..., -1] = 30  # past the cap

    def decode(deltas):
        return decode_boxes(deltas, anchors, WEIGHTS)

    assert torch.autograd.gradcheck(decode, deltas.requires_grad_())
    assert torch.autograd.gradgradcheck(decode, deltas)


def test_boxes_and_anchors_get_no_gradient(each_device):
    anchors, deltas = random_boxes(3).to(each_device).requires_grad_(), normal(3, 4).to(each_device)
    assert not encode_boxes(anchors, anchors).requires_grad
    assert not decode_boxes(deltas, anchors).requires_grad
    decode_boxes(deltas.requires_grad_(), anchors).sum().backward()
    assert anchors.grad is None
    assert deltas.grad.any()


ARGUMENTS = {"first": torch.ones(3, 4), "anchors": random_boxes(3), "weights": WEIGHTS}
BAD_VALUES = [
    ({"first": torch.ones(2, 4)}, ValueError, r"^(boxes|deltas).*3.*got \[2, 4\]"),
    ({"first": torch.ones(3, 5)}, ValueError, r"^(boxes|deltas).*got \[3, 5\]"),
    ({"first": torch.ones(3, 4, 2)}, ValueError, r"^(boxes|deltas).*got \[3, 4, 2\]"),
    ({"first": torch.ones(())}, ValueError, r"^(boxes|deltas).*got \[\]"),
    ({"first": torch.ones(3, 4).bool()}, TypeError, "^(boxes|deltas).*got torch.bool"),
    ({"anchors": torch.ones(3, 5)}, ValueError, r"anchors.*got \[3, 5\]"),
    ({"anchors": torch.ones(3, 4, device="meta")}, ValueError, "anchors.*device.*got meta"),
    ({"weights": (1.0, 1.0)}, ValueError, "weights must be four"),
    ({"weights": (1.0, 1.0, 0.0, 1.0)}, ValueError, "weights.*positive.*got 0"),
    ({"weights": (1.0, 1.0, 1.0, NAN)}, ValueError, "weights.*got nan"),
    ({"weights": (1e-60, 1.0, 1.0, 1.0)}, ValueError, "weights.*got 1e-60"),
]
BAD_TYPES = [
    ({"first": None}, TypeError, "^(boxes|deltas) must be a tensor"),
    ({"anchors": []}, TypeError, "anchors must be a tensor, got list"),
    ({"weights": 1.0}, TypeError, "weights.*got 1.0"),
    ({"weights": (1, 1, 1, "1")}, TypeError, "weights.*got '1'"),
]
both_ops = pytest.mark.parametrize("name", ["encode_boxes", "decode_boxes"])


@both_ops
@each_refusal(BAD_VALUES + BAD_TYPES)
def test_bad_input(name, changes, error, message):
    assert_refuses(getattr(roiops, name), ARGUMENTS, changes, error, message)


@both_ops
@each_refusal(BAD_VALUES)
def test_bad_input_to_the_registered_ops(name, changes, error, message):
    assert_refuses(getattr(torch.ops.roiops, name), ARGUMENTS, changes, error, message)
