"""`base_anchors`, `grid_anchors` and `AnchorGenerator`."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.models.detection import anchor_utils, image_list

from roiops import AnchorGenerator, base_anchors, grid_anchors, reference
from tests.ops.helpers import (
    FLOATS,
    INF,
    NAN,
    assert_near,
    assert_refuses,
    assert_same,
    assert_threads_change_nothing,
    each_dtype,
    each_refusal,
    natively,
    on,
    random_boxes,
)

RATIOS = (0.5, 1, 2)


def test_torchvision_anchors_are_ratio_major_and_the_default():
    expected = [[-23, -11, 23, 11], [-45, -23, 45, 23], [-16, -16, 16, 16], [-32, -32, 32, 32]]
    assert_same(base_anchors([32, 64], [0.5, 1]), torch.tensor(expected, dtype=torch.float32))
    assert_same(base_anchors([32, 64], [0.5, 1], "torchvision"), base_anchors([32, 64], [0.5, 1]))


def test_torchvision_anchors_round_half_to_even():
    assert base_anchors([1, 3, 5, 7], [1])[:, 2].tolist() == [0, 2, 2, 4]


def test_detectron2_anchors_are_size_major_and_not_rounded():
    expected = [[-5, -1.25, 5, 1.25], [-2.5, -2.5, 2.5, 2.5], [-32, -8, 32, 8], [-16, -16, 16, 16]]
    assert_same(base_anchors([5, 32], [0.25, 1], "detectron2"), torch.tensor(expected))
    assert_near(
        base_anchors([32], [2], "detectron2"), torch.tensor([[-11.313708, -22.627417, 11.313708, 22.627417]])
    )


def test_caffe_anchors_are_the_papers():
    expected = [
        [[-84, -40, 99, 55], [-176, -88, 191, 103], [-360, -184, 375, 199]],
        [[-56, -56, 71, 71], [-120, -120, 135, 135], [-248, -248, 263, 263]],
        [[-36, -80, 51, 95], [-80, -168, 95, 183], [-168, -344, 183, 359]],
    ]
    assert_same(base_anchors([128, 256, 512], RATIOS, "caffe"), torch.tensor(expected).reshape(9, 4).float())


@given(
    sizes=st.lists(st.integers(1, 1024) | st.floats(1, 1024), min_size=1, max_size=5),
    ratios=st.lists(st.sampled_from([1 / 3, 0.5, 1, 2, 3]) | st.floats(0.05, 20), min_size=1, max_size=5),
)
def test_base_anchors_match_torchvision(sizes, ratios):
    assert_same(base_anchors(sizes, ratios), anchor_utils.AnchorGenerator().generate_anchors(sizes, ratios))


@pytest.mark.parametrize("form", [tuple, np.array, torch.tensor])
def test_sizes_and_ratios_may_be_any_sequence(form):
    assert_same(base_anchors(form([32, 64]), form([0.5, 2])), base_anchors([32, 64], [0.5, 2]))


@each_refusal(
    [
        ({"sizes": []}, ValueError, "sizes.*at least one"),
        ({"sizes": [32, 0]}, ValueError, "sizes.*positive.*got 0"),
        ({"sizes": [INF]}, ValueError, "sizes.*got inf"),
        ({"sizes": "32"}, TypeError, "sizes.*got '32'"),
        ({"sizes": [[32]]}, TypeError, r"sizes.*got \[32\]"),
        ({"ratios": [-1]}, ValueError, "aspect_ratios.*got -1"),
        ({"ratios": [NAN]}, ValueError, "aspect_ratios.*got nan"),
        ({"ratios": None}, TypeError, "aspect_ratios.*got None"),
        ({"convention": "yolo"}, ValueError, "convention.*'caffe', got 'yolo'"),
    ]
)
def test_base_anchors_refuses(changes, error, message):
    arguments = {"sizes": [32], "ratios": [1], "convention": "caffe"}
    assert_refuses(base_anchors, arguments, changes, error, message)


@each_dtype([*FLOATS, torch.int64])
def test_grid_anchors_go_by_row_then_column_then_base_anchor(each_device, dtype):
    base = torch.tensor([[-1, -2, 1, 2], [0, 0, 5, 5]], dtype=dtype, device=each_device)
    expected = [
        [[-1, -2, 1, 2], [0, 0, 5, 5], [9, -2, 11, 2], [10, 0, 15, 5]],
        [[-1, 4097, 1, 4101], [0, 4099, 5, 4104], [9, 4097, 11, 4101], [10, 4099, 15, 4104]],
    ]
    assert_same(grid_anchors(base, 2, (4099, 10)), torch.tensor(expected).reshape(8, 4).float())


def test_the_offset_is_a_fraction_of_the_stride(each_device):
    anchors = grid_anchors(torch.tensor([[-1.0, -1, 1, 1]], device=each_device), (1, 2), [16, 8], offset=0.5)
    assert anchors.tolist() == [[3, 7, 5, 9], [11, 7, 13, 9]]


@given(
    count=st.integers(0, 10),
    size=st.tuples(st.integers(0, 20), st.integers(0, 20)),
    stride=st.integers(1, 64) | st.tuples(st.floats(0.1, 100), st.floats(0.1, 100)),
    offset=st.floats(-1, 1),
)
def test_grid_anchors_match_the_reference(each_device, count, size, stride, offset):
    base = random_boxes(count) - 50
    found = grid_anchors(base.to(each_device), size, stride, offset)
    assert_same(found, reference.grid_anchors(base, size, stride, offset))


@on("cpu", fixture="device_backend")
def test_threads_share_a_large_grid(device_backend):
    assert_threads_change_nothing(lambda: grid_anchors(random_boxes(9), (103, 120), 16))


@natively
def test_grid_anchors_carry_no_gradient(each_device):
    assert not grid_anchors(torch.ones(1, 4, device=each_device).requires_grad_(), 2, 16).requires_grad


ARGUMENTS = {"base": torch.ones(3, 4), "grid_size": [2, 2], "stride": [16.0, 16.0], "offset": 0.0}
BAD_VALUES = [
    ({"base": torch.ones(4)}, ValueError, r"base.*got \[4\]"),
    ({"base": torch.ones(3, 5)}, ValueError, r"base.*got \[3, 5\]"),
    ({"base": torch.ones(3, 4).bool()}, TypeError, "base.*got torch.bool"),
    ({"grid_size": [-2, -2]}, ValueError, "grid_size.*negative.*-2"),
    ({"grid_size": [2, 2, 2]}, ValueError, r"grid_size.*\[2, 2, 2\]"),
    ({"grid_size": [2**15, 2**15]}, ValueError, "grid_size.*at most.*got 3,221,225,472"),
    ({"grid_size": [2**62, 4]}, ValueError, "grid_size.*at most"),
    ({"stride": [16.0]}, ValueError, r"stride.*\[16.0\]"),
    ({"stride": [16.0, 0.0]}, ValueError, "stride.*positive.*got 0"),
    ({"stride": [NAN, 16.0]}, ValueError, "stride.*got nan"),
    ({"stride": [1e300, 16.0]}, ValueError, r"stride.*got 1e\+300"),
    ({"offset": INF}, ValueError, "offset.*finite, got inf"),
]
BAD_TYPES = [
    ({"base": [[0, 0, 1, 1]]}, TypeError, "base must be a tensor, got list"),
    ({"grid_size": (2, 2.5)}, TypeError, "grid_size.*got 2.5"),
    ({"stride": None}, TypeError, "stride.*got None"),
    ({"offset": "centre"}, TypeError, "offset.*got 'centre'"),
]


@each_refusal(BAD_VALUES + BAD_TYPES)
def test_grid_anchors_refuses(changes, error, message):
    assert_refuses(grid_anchors, ARGUMENTS, changes, error, message)


@each_refusal(BAD_VALUES)
def test_the_registered_op_refuses(changes, error, message):
    assert_refuses(torch.ops.roiops.grid_anchors, ARGUMENTS, changes, error, message)


def test_a_generator_for_one_level(each_device):
    generator = AnchorGenerator([128, 256], RATIOS, 16, offset=0.5, convention="caffe")
    assert generator.num_anchors == [6]
    for size in [(3, 5), (2, 1), (0, 4), (3, 5)]:
        expected = reference.grid_anchors(base_anchors([128, 256], RATIOS, "caffe"), size, 16, 0.5)
        features = torch.empty(2, 8, *size, device=each_device)
        assert generator(features).device == each_device
        assert_same(generator(features), expected)
        assert_same(generator([features]), [expected])
        generator(features).zero_()  # a later call must not see this


@pytest.mark.parametrize(
    ("sizes", "ratios", "their_sizes", "their_ratios"),
    [
        ([32, 64], RATIOS, ((32,), (64,)), (RATIOS, RATIOS)),
        ([[32, 40], [64]], [[1], RATIOS], ((32, 40), (64,)), ((1,), RATIOS)),
    ],
)
def test_a_pyramid_matches_torchvision(each_device, sizes, ratios, their_sizes, their_ratios):
    maps = [torch.empty(1, 2, 64 // stride, 96 // stride) for stride in (8, 16)]
    theirs = anchor_utils.AnchorGenerator(their_sizes, their_ratios)
    (expected,) = theirs(image_list.ImageList(torch.empty(1, 3, 64, 96), [(64, 96)]), maps)
    ours = AnchorGenerator(sizes, ratios, [8, 16])
    assert ours.num_anchors == theirs.num_anchors_per_location()
    assert_same(torch.cat(ours([level.to(each_device) for level in maps])), expected)


@natively
@each_dtype([torch.float16, torch.bfloat16, torch.float64])
def test_anchors_stay_exact_whatever_is_cast(each_device, dtype):
    generator = AnchorGenerator([333, 517], RATIOS, 16, convention="detectron2")
    expected = reference.grid_anchors(base_anchors([333, 517], RATIOS, "detectron2"), (2, 84), 16)
    features = torch.empty(1, 1, 2, 84, dtype=dtype, device=each_device)
    with torch.autocast(each_device.type, torch.bfloat16):
        assert_same(generator(features), expected)
        assert_same(AnchorGenerator([333, 517], RATIOS, 16, convention="detectron2")(features), expected)
    assert_same(generator(features.float()), expected)
    model = torch.nn.Sequential(generator).to(each_device, dtype)
    assert_same([model(features), copy.deepcopy(model).float()(features)], [expected] * 2)
    assert not model.state_dict()


@natively
def test_a_generator_built_on_the_meta_device_and_loaded_by_assignment(each_device):
    with torch.device("meta"):
        built_there = AnchorGenerator([32], [1], 16)
    for generator in (built_there, AnchorGenerator([32], [1], 16).to("meta")):
        generator.load_state_dict({}, assign=True)
        assert generator(torch.empty(1, 1, device=each_device)).tolist() == [[-16, -16, 16, 16]]


def test_one_nested_list_serves_every_level():
    maps, ratios = [torch.empty(2, 3), torch.empty(1, 2)], [0.5, 1, 2]
    for sizes, each in [([[32], [64]], [[32], [64]]), ([[32, 64]], [[32, 64]] * 2)]:
        found = AnchorGenerator(sizes, [ratios], [4, 8], convention="detectron2")(maps)
        assert_same(found, AnchorGenerator(each, [ratios] * 2, [4, 8], convention="detectron2")(maps))


@natively
def test_a_generator_built_on_the_meta_device(each_device):
    with torch.device("meta"):
        generator = AnchorGenerator([32], [1], 16)
    assert generator.to_empty(device=each_device)(torch.empty(1, 1, device=each_device)).tolist() == [
        [-16, -16, 16, 16]
    ]


@each_refusal(
    [
        ({"sizes": [32, 64, 128]}, ValueError, "sizes.*2 strides, got 3"),
        ({"sizes": [[32], []]}, ValueError, "sizes.*at least one"),
        ({"ratios": [[1]] * 3}, ValueError, "aspect_ratios.*2 strides, got 3"),
        ({"strides": [8, 0]}, ValueError, "strides.*got 0"),
        ({"strides": None}, TypeError, "strides.*got None"),
        ({"offset": NAN}, ValueError, "offset.*got nan"),
        ({"features": torch.ones(1, 1, 2, 2)}, ValueError, "features must be 2 maps.*got 1"),
        ({"features": [torch.ones(2, 2), (2, 2)]}, TypeError, "features.*got tuple"),
        ({"features": [torch.ones(2, 2), torch.ones(5)]}, ValueError, r"features.*\[5\]"),
        ({"features": None}, TypeError, "features.*NoneType"),
        ({"features": {"p3": torch.ones(2, 2), "p4": torch.ones(1, 1)}}, TypeError, "features.*dict"),
    ]
)
def test_a_generator_refuses(changes, error, message):
    def generate(*arguments):
        return AnchorGenerator(*arguments[:-1])(arguments[-1])

    maps = [torch.ones(2, 2), torch.ones(1, 1)]
    arguments = {"sizes": [32, 64], "ratios": [1], "strides": [8, 16], "offset": 0, "features": maps}
    assert_refuses(generate, arguments, changes, error, message)
