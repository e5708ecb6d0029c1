"""Pooling from several levels."""

import functools
import math

import pytest
import torch
import torchvision

import roiops
from roiops import MultiScaleRoIAlign, pyramid_roi_align, pyramid_roi_pool, reference
from tests.ops.helpers import (
    FLOATS,
    NAN,
    assert_near,
    assert_refuses,
    assert_same,
    channels_last,
    each_dtype,
    each_refusal,
    moved,
    natively,
    normal,
    seeded,
    whole_numbers,
)

SCALES = [1 / 4, 1 / 8, 1 / 16, 1 / 32]
each_op = pytest.mark.parametrize("name", ["pyramid_roi_pool", "pyramid_roi_align"])


def levels(height, width, channels=1, images=1, strides=(4, 8, 16, 32), fill=normal):
    return [fill(images, channels, math.ceil(height / s), math.ceil(width / s), seed=s) for s in strides]


def boxes_of_all_sizes(count, height, width, longest, seed=0):
    draws = torch.rand(count, 4, generator=seeded(seed))
    centres, reach = (
        draws[:, :2] * torch.tensor([width, height]),
        longest / 2 * 0.1 ** draws[:, 2:3] * (0.7 + draws[:, 2:] * 0.3),
    )
    return torch.cat([centres - reach, centres + reach], dim=1)


def with_gradients(function, features, *rest, **options):
    features = [level.detach().requires_grad_() for level in features]
    out = function(features, *rest, **options)
    grad = whole_numbers(*out.shape, reach=4, seed=1).to(out)
    return out.detach(), torch.autograd.grad(out, features, grad, materialize_grads=True)


@functools.cache
def problem(name, channels, count, dtype):
    features = levels(40, 72, channels, 2, fill=functools.partial(whole_numbers, reach=20, dtype=dtype))
    rois = torch.cat([torch.arange(count)[:, None] % 2, boxes_of_all_sizes(count, 40, 72, 110)], dim=1)
    rois[:4, 3:] = rois[:4, 1:3].clamp_(0, 30) + torch.tensor([[10], [20], [40], [80]])  # one on each level
    return (
        features,
        rois,
        with_gradients(getattr(reference, name), features, rois, (4, 5), SCALES, canonical_scale=32),
    )


@each_op
@pytest.mark.parametrize(("channels", "count"), [(3, 8), (64, 8), (3, 30), (64, 30)])
def test_matches_the_reference(device, either_backward, name, channels, count):
    features, rois, expected = problem(name, channels, count, torch.float32)
    assert all(gradient.any() for gradient in expected[1])
    assert_near(
        with_gradients(
            getattr(roiops, name), *moved([features, rois], device), (4, 5), SCALES, canonical_scale=32
        ),
        expected,
    )


@each_op
@each_dtype(FLOATS)
@pytest.mark.parametrize("transposed", [(0, 1, 2, 3), (0, 2), (1,)], ids=str)
def test_dtypes_and_layouts(each_device, name, dtype, transposed, deterministic):
    features, rois, expected = problem(name, 64, 8, dtype)
    features = [
        channels_last(level) if i in transposed else level
        for i, level in enumerate(moved(features, each_device))
    ]
    found = with_gradients(
        getattr(roiops, name), features, rois.to(each_device), (4, 5), SCALES, canonical_scale=32
    )
    assert_near(found, expected)


@each_op
@pytest.mark.parametrize(
    ("strides", "expected"),
    [((4, 8, 16, 32), [4, 4, 8, 8, 16, 16, 16, 32, 32]), ((8, 32), [8] * 7 + [32] * 2), ((16,), [16] * 9)],
)
def test_levels_change_at_twice_and_half_the_canonical_side(device, name, strides, expected):
    features = [torch.full((1, 1, 1088 // s, 512 // s), float(s), device=device) for s in strides]
    sides = (0, 111.9, 112, 223.9, 223.99994, 224, 447.9, 448, 500)  # as in torchvision, nearly 224 is enough
    boxes = torch.tensor([[0, 0, side / 2, side * 2] for side in sides])
    found = getattr(roiops, name)(features, [boxes.to(device)], 1, [1 / s for s in strides])
    assert found.flatten().round().tolist() == expected


@each_op
def test_both_derivatives(each_device, name):
    features = [
        (torch.randperm(n * n).reshape(1, 1, n, n).double().to(each_device)).requires_grad_() for n in (4, 2)
    ]
    boxes = [
        torch.tensor([[0.3, 0.2, 2, 2.4], [1, 0, 2.5, 3], [0, 0, 4, 4.2], [-1, 0, 3, 5]], device=each_device)
    ]

    def pool(*features):
        return getattr(roiops, name)(features, boxes, 2, [1.0, 0.5], canonical_scale=3, canonical_level=1)

    assert all(gradient.any() for gradient in torch.autograd.grad(pool(*features).sum(), features))
    assert torch.autograd.gradcheck(pool, features, nondet_tol=1e-12)
    assert torch.autograd.gradgradcheck(pool, features, nondet_tol=1e-12)


@each_op
def test_levels_that_no_box_uses_get_a_zero_gradient(each_device, name):
    rois = torch.tensor([[0, 0, 0, 9, 9], [0, NAN, 0, 900, 900]], device=each_device)
    out, gradients = with_gradients(
        getattr(roiops, name), moved(levels(64, 64), each_device), rois, 2, SCALES
    )
    assert out.isnan().flatten(1).all(dim=1).tolist() == [False, True]
    assert [bool(gradient.any()) for gradient in gradients] == [True, False, False, False]


@each_op
def test_no_boxes(each_device, name):
    features = moved(levels(64, 64, 3), each_device)
    out, gradients = with_gradients(getattr(roiops, name), features, [], 2, SCALES)
    assert out.shape == (0, 3, 2, 2)
    assert_same(gradients, [torch.zeros_like(level) for level in features])


def as_dict(features):
    return {str(index): level for index, level in enumerate(features)}


@natively
@pytest.mark.parametrize("names", [["0", "1", "2", "3"], ["2", "1"], ["2"]], ids=str)
@pytest.mark.parametrize("options", [{}, {"canonical_scale": 100, "canonical_level": 3}], ids=str)
def test_the_module_matches_torchvisions(each_device, names, options):
    features, shapes = levels(608, 800, 4, 2), [(600, 790), (440, 800)]
    boxes = [boxes_of_all_sizes(40, *shape, 900, seed) for seed, shape in enumerate(shapes)]

    def run(kind, device):
        module = kind(names, 7, 2, **options)
        return with_gradients(
            lambda maps: module(as_dict(maps), moved(boxes, device), shapes), moved(features, device)
        )

    assert_near(
        run(MultiScaleRoIAlign, each_device),
        run(torchvision.ops.MultiScaleRoIAlign, "cpu"),
        rtol=1e-5,
        atol=1e-4,
    )


@natively
def test_the_module_finds_the_strides_anew_for_any_image(each_device):
    module = MultiScaleRoIAlign(["0", "1", "2", "3"], 2, 2, canonical_scale=16)
    boxes = [boxes_of_all_sizes(16, 20, 20, 60).to(each_device)]
    for shape in [(20, 1333), (1333, 20), (800, 1216), (20, 20), (33, 40), (65, 65), (97, 3), (32, 32)]:
        for size in (shape, [math.ceil(side / 32) * 32 for side in shape]):
            features = moved(levels(*size), each_device)
            expected = pyramid_roi_align(features, boxes, 2, SCALES, 2, canonical_scale=16)
            assert_same(module(as_dict(features), boxes, [shape]), expected)
    coarser = moved(levels(800, 800, strides=(8, 16, 32, 64)), each_device)
    expected = pyramid_roi_align(coarser, boxes, 2, [scale / 2 for scale in SCALES], 2, canonical_scale=16)
    assert_same(module(as_dict(coarser), boxes, [(800, 800)]), expected)


def test_the_module_takes_the_first_levels_dtype():
    fine, coarse = levels(64, 64, strides=(4, 8))
    out = MultiScaleRoIAlign(["a", "b"], 2, 2)(
        {"a": fine.half(), "b": coarse}, [torch.ones(1, 4)], [(64, 64)]
    )
    assert out.dtype == torch.float16


def test_the_module_names_a_missing_level():
    with pytest.raises(ValueError, match="'p9'"):
        MultiScaleRoIAlign(["0", "p9"], 2, 2)(as_dict(levels(64, 64)), [torch.ones(1, 4)], [(64, 64)])


FINE = torch.ones(1, 2, 4, 4)


@pytest.mark.parametrize("op", [pyramid_roi_pool, pyramid_roi_align])
@each_refusal(
    [
        ({"features": FINE}, TypeError, "features must be a list.*Tensor"),
        ({"features": []}, ValueError, "features.*got none"),
        ({"features": [FINE] * 9}, ValueError, "features.*1 to 8.*9"),
        ({"features": [FINE, None]}, TypeError, r"features\[1\].*NoneType"),
        ({"features": [FINE, FINE.to("meta")]}, ValueError, r"features\[1\].*device"),
        ({"features": [FINE, FINE.half()]}, TypeError, r"features\[1\].*float16"),
        ({"features": [FINE, FINE[:, :1]]}, ValueError, r"features\[1\].*\[1, 1\]"),
        ({"features": [FINE, FINE[:, :, :0]]}, ValueError, "one cell"),
        ({"scales": [1.0]}, ValueError, "scales.*2 levels"),
        ({"scales": [4, 8]}, ValueError, "scales must fall"),
        ({"scales": [0.5, 0.5]}, ValueError, r"scales must fall.*\[0.5, 0.5\]"),
        ({"scales": [1.0, 0.0]}, ValueError, "scales must be positive"),
        ({"scales": 0.5}, TypeError, "scales.*0.5"),
    ]
)
def test_bad_arguments(op, changes, error, message):
    arguments = {"features": [FINE, FINE], "boxes": torch.zeros(1, 5), "size": 2, "scales": [1.0, 0.5]}
    assert_refuses(op, arguments, changes, error, message)


def test_a_name_of_another_type_shows_as_such():
    with pytest.raises(ValueError, match=r"features \['0'\], got \[0\]"):
        roiops.MultiScaleRoIAlign([0], 2, 2)({"0": FINE}, [], [(8, 8)])


def test_a_box_that_is_inverted_along_one_axis_goes_to_the_finest_level(each_device):
    levels = [torch.full((1, 1, 200, 200), value, device=each_device) for value in (1.0, 2.0)]
    boxes = torch.tensor([[0.0, 0, 600, 600], [600, 0, 0, 600]], device=each_device)
    assert roiops.pyramid_roi_align(levels, [boxes], 1, [1 / 4, 1 / 8], 1).flatten().tolist() == [2, 1]
