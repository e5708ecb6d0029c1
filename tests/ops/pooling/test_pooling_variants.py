"""The rules of test_pooling.py, for the ops that take other boxes or other channels."""

import functools
import math
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import roiops
from roiops import reference
from tests.ops.helpers import (
    FLOATS,
    INF,
    LAYOUTS,
    NAN,
    as_rotated,
    assert_near,
    assert_refuses,
    assert_same,
    channels_last,
    each_dtype,
    each_refusal,
    natively,
    normal,
    on,
    random_rois,
    require_gpu_memory,
    spaced,
    threads,
    whole_numbers,
    with_gradient,
)
from tests.ops.pooling.test_pooling import BAD_TYPES, BAD_VALUES


@dataclass(frozen=True)
class Variant:
    name: str
    options: tuple[int, ...] = ()

    @property
    def rotated(self):
        return self.name == "roi_align_rotated"

    def public(self, input, boxes, bins, scale=1.0):
        return getattr(roiops, self.name)(input, boxes, bins, scale, *self.options)

    def reference(self, input, boxes, bins, scale=1.0):
        return getattr(reference, self.name)(input, boxes, bins, scale, *self.options)

    def shape(self, shape, bins):
        """Of the features that give `shape[1]` channels of output."""
        return (shape[0], shape[1] * (1 if self.rotated else math.prod(bins)), *shape[2:])

    def rois(self, upright):
        upright = torch.as_tensor(upright, dtype=torch.float32)
        return as_rotated(upright, 20 + 77 * torch.arange(len(upright))) if self.rotated else upright


VARIANTS = {
    "rotated": Variant("roi_align_rotated", (2,)),
    "rotated_adaptive": Variant("roi_align_rotated", (-1,)),
    "ps_align": Variant("ps_roi_align", (2,)),
    "ps_align_adaptive": Variant("ps_roi_align", (-1,)),
    "ps_pool": Variant("ps_roi_pool"),
}
each_variant = pytest.mark.parametrize("op", VARIANTS.values(), ids=VARIANTS)
ONE_OF_EACH = {name: op for name, op in VARIANTS.items() if "adaptive" not in name}
each_op = pytest.mark.parametrize("op", ONE_OF_EACH.values(), ids=ONE_OF_EACH)
each_dense_layout = pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
# In float32, the last bit of a cosine moves a sample by some millionths of a cell.
RTOL = {torch.float16: 1e-3, torch.bfloat16: 1e-2, torch.float32: 1e-5, torch.float64: 1e-12}


def assert_close(found, expected):
    dtype = expected[0].dtype
    assert_near(found, expected, rtol=RTOL[dtype], atol=1e-11 if dtype == torch.float64 else 1e-4)


@functools.cache
def problem(op, shape, count, side, bins, dtype):
    features, rois = normal(*op.shape(shape, bins), dtype=dtype), op.rois(random_rois(count, shape, side))
    return features, rois, with_gradient(op.reference, features, rois, bins)


def assert_matches_reference(op, device, shape, count, side, bins, dtype=torch.float32, layout="contiguous"):
    features, rois, expected = problem(op, shape, count, side, bins, dtype)
    found = with_gradient(op.public, LAYOUTS[layout](features.to(device)), rois.to(device), bins)
    assert_close(found, expected)
    assert found[0].is_contiguous()


# Shape with the output's channels, RoIs, their longest side, bins.
PATHS = {
    "one_channel": ((2, 1, 9, 30), 3, 8, (1, 2)),
    "in_place": ((1, 7, 24, 40), 2, 3, (1, 1)),
    "crowded": ((2, 21, 9, 19), 12, None, (3, 3)),
    "many_channels": ((1, 139, 5, 17), 4, None, (1, 2)),
    "narrower_than_a_vector": ((2, 9, 11, 3), 4, None, (3, 2)),
    "one_cell": ((2, 5, 1, 1), 4, 3, (2, 2)),
    "one_row": ((1, 6, 1, 37), 3, 20, (1, 9)),
    "over_128_rois": ((2, 3, 8, 15), 150, 3, (1, 1)),
    "many_bins": ((1, 3, 7, 8), 2, None, (9, 10)),
    "large_bins": ((1, 4, 30, 33), 2, 40, (1, 2)),
}


@each_variant
@each_dense_layout
@pytest.mark.parametrize("path", PATHS)
def test_every_path(op, device, path, layout):
    assert_matches_reference(op, device, *PATHS[path], layout=layout)


@each_variant
@pytest.mark.parametrize("path", PATHS)
def test_every_path_in_deterministic_mode(op, each_device, deterministic, path):
    """Torch then also fills new tensors with NaN."""
    assert_matches_reference(op, each_device, *PATHS[path])


@each_op
@each_dense_layout
@each_dtype([torch.float16, torch.bfloat16, torch.float64])
def test_dtypes(op, device, either_backward, layout, dtype):
    for path in ("one_channel", "many_channels"):
        assert_matches_reference(op, device, *PATHS[path], dtype, layout)


@each_op
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(op, each_device, layout):
    for path, dtype in (("one_channel", torch.float32), ("crowded", torch.float32), ("in_place", torch.half)):
        assert_matches_reference(op, each_device, *PATHS[path], dtype, layout)


@each_variant
@settings(max_examples=15)
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 40), st.integers(1, 10), st.integers(1, 20)),
    count=st.integers(1, 5),
    side=st.sampled_from([None, 1, 5, 40]),
    bins=st.tuples(st.integers(1, 4), st.integers(1, 5)),
    dtype=st.sampled_from(FLOATS),
    layout=st.sampled_from(list(LAYOUTS)),
)
def test_random_problems(op, each_device, shape, count, side, bins, dtype, layout):
    assert_matches_reference(op, each_device, shape, count, side, bins, dtype, layout)


@each_variant
def test_gradcheck_with_overlapping_rois(op, each_device):
    features = normal(*op.shape((2, 1, 3, 4), (1, 2))).double().to(each_device).requires_grad_()
    rois = op.rois([[0, 0, 0, 8, 6], [0, 1.2, 1.4, 7.1, 9], [1, -3, 0, 4, 4], [0, 0, 0, 8, 6]])

    def pool(features):
        return op.public(features, rois.to(each_device), (1, 2), 0.5)

    assert torch.autograd.gradcheck(pool, features, nondet_tol=1e-12)
    assert torch.autograd.gradgradcheck(pool, features, nondet_tol=1e-12, fast_mode=True)


@each_op
@pytest.mark.parametrize("dim", range(4))
def test_expanded_features_and_a_spaced_gradient(op, each_device, dim):
    shape = op.shape((2, 5, 4, 9), (2, 2))
    features = normal(*shape).to(each_device).narrow(dim, 0, 1).expand(shape)
    rois, grad = op.rois(random_rois(4, shape)).to(each_device), normal(4, 5, 2, 2).to(each_device)
    found = with_gradient(op.public, features, rois, 2, grad=spaced(grad))
    assert_close(found, with_gradient(op.public, features.contiguous(), rois, 2, grad=grad))


@each_op
@pytest.mark.parametrize("count", [0, 3])
def test_the_gradient_has_the_layout_of_the_features(op, each_device, count):
    features = channels_last(normal(2, 8, 6, 7).to(each_device))
    rois = op.rois(random_rois(count, features.shape)).to(each_device)
    assert with_gradient(op.public, features, rois, 2)[1].stride() == features.stride()


@each_op
@pytest.mark.parametrize(("dtype", "total"), [(torch.float16, 2100), (torch.bfloat16, 2096)], ids=str)
def test_gradients_are_summed_in_float32_and_rounded_once(op, each_device, either_backward, dtype, total):
    features = torch.ones(1, 1, 2, 2, dtype=dtype, device=each_device)
    rois = op.rois([[0, 0, 0, 0.1, 0.1]] * 2100).to(each_device)
    gradient = with_gradient(op.public, features, rois, 1, grad=torch.ones(2100, 1, 1, 1))[1]
    assert_same(gradient.flatten(), torch.tensor([total, 0, 0, 0], dtype=dtype))


@each_variant
def test_deterministic_backward_repeats(op, each_device, deterministic):
    shape = op.shape((2, 3, 6, 9), (2, 2))
    features, rois = normal(*shape).to(each_device), op.rois(random_rois(40, shape)).to(each_device)
    runs = [with_gradient(op.public, features, rois, 2, grad=normal(40, 3, 2, 2) * 100) for _ in range(3)]
    assert_same(runs[1:], runs[:-1])


@on("cpu", fixture="device_backend")
@each_variant
@each_dense_layout
@pytest.mark.parametrize(("channels", "dtype"), [(1, torch.float32), (37, torch.float32), (5, torch.half)])
def test_threads_change_nothing(op, device_backend, channels, dtype, layout):
    shape = op.shape((3, channels, 10, 24), (2, 3))
    features, rois = LAYOUTS[layout](normal(*shape, dtype=dtype)), op.rois(random_rois(1300, shape, 9))
    with threads(1):
        expected = with_gradient(op.public, features, rois, (2, 3))
    with threads(5):
        assert_same(with_gradient(op.public, features, rois, (2, 3)), expected)


@natively
@each_op
@pytest.mark.parametrize("counts", [(2, 0, 3), (0, 0), ()], ids=str)
def test_a_box_list_numbers_its_images_and_gets_no_gradient(op, each_device, counts):
    features = normal(3, 8, 6, 7).to(each_device)
    rois = op.rois(random_rois(sum(counts), features.shape)).to(each_device)
    rois[:, 0] = torch.tensor([image for image, count in enumerate(counts) for _ in range(count)])
    boxes = list(rois.requires_grad_()[:, 1:].split(counts)) if counts else []
    assert_near(with_gradient(op.public, features, boxes, 2), with_gradient(op.public, features, rois, 2))
    assert not op.public(features, boxes, 2).requires_grad


@each_op
@pytest.mark.parametrize(
    ("shape", "count"), [((2, 3, 4, 5), 0), ((0, 3, 4, 5), 0), ((2, 3, 0, 0), 0), ((2, 0, 4, 5), 2)], ids=str
)
def test_empty_input_gives_empty_output(op, each_device, shape, count):
    features = torch.ones(op.shape(shape, (2, 3)), dtype=torch.float16, device=each_device)
    out, gradient = with_gradient(op.public, features, op.rois(torch.zeros(count, 5)).to(each_device), (2, 3))
    assert (out.shape, out.dtype) == ((count, shape[1], 2, 3), torch.float16)
    assert_same(gradient, torch.zeros_like(features))


@on("cpu", "emulated", fixture="device_backend")
@each_op
@pytest.mark.parametrize("channels", [4, 80])
@pytest.mark.parametrize(
    ("image", "error"), [(1, IndexError), (-1, IndexError), (0.5, ValueError), (NAN, ValueError)]
)
def test_bad_image_index(op, device_backend, image, error, channels):
    rois, cpu = op.rois([[0, 0, 0, 3, 3], [image, 0, 0, 3, 3]]), device_backend.kind == "cpu"
    features = torch.ones(1, channels, 4, 4)
    grad, backward = op.public(features, rois[[0, 0]], 2), getattr(torch.ops.roiops, f"{op.name}_backward")
    for call in (
        lambda: op.public(features, rois, 2),
        lambda: backward(grad, rois, [1, 4, 4], False, [1.0], 1.0, *op.options),
    ):
        with pytest.raises(
            error if cpu else RuntimeError, match=r"boxes\[1\].*image" if cpu else "device-side"
        ):
            call()


@each_op
@pytest.mark.parametrize(("channels", "dtype"), [(1, torch.float64), (33, torch.bfloat16)], ids=str)
def test_a_roi_that_is_not_finite_gives_nan_and_no_gradient(
    op, each_device, either_backward, channels, dtype
):
    features = normal(*op.shape((1, channels, 4, 6), (2, 2)), dtype=dtype).to(each_device)
    good = op.rois([[0, 1, 1, 4, 3]]).to(each_device)
    rois = good.repeat(good.shape[1], 1)
    rois.diagonal()[1:] = torch.tensor([NAN, INF, -INF, NAN, INF])[: len(rois) - 1]
    grad = torch.full((len(rois), channels, 2, 2), NAN).index_fill(0, torch.tensor(0), 1)
    out, gradient = with_gradient(op.public, features, rois, 2, grad=grad)
    assert out[1:].isnan().all()
    assert_close((out[:1], gradient), with_gradient(op.public, features, good, 2, grad=grad[:1]))


@each_variant
@pytest.mark.parametrize("channels", [1, 18])
def test_a_cell_of_no_weight_is_neither_read_nor_written(op, device, either_backward, channels):
    shape = op.shape((1, channels, 7, 9), (2, 2))
    features, grad = whole_numbers(*shape, reach=9), whole_numbers(4, channels, 2, 2, reach=4)
    features[normal(*shape) > 1.5], features[normal(*shape) < -2], grad[:2, :, 1] = NAN, INF, INF
    rois = torch.tensor([[0.0, 1, 1, 5, 5], [0, -4, 3, 4, 11], [0, 5, 3, 9, 7], [0, 2.5, 1, 4.5, 3]])
    rois = as_rotated(rois, [0, 90, 180, -90]) if op.rotated else rois
    found = with_gradient(op.public, features.to(device), rois.to(device), 2, grad=grad)
    assert_near(found, with_gradient(op.reference, features, rois, 2, grad=grad))


@each_variant
@pytest.mark.parametrize("channels", [1, 9])
def test_a_roi_far_off_the_map_gives_zeros(op, each_device, either_backward, channels):
    rois = op.rois([[0, at, at, 1.25 * at, 1.25 * at] for at in (50, 3e9, 1e19, 1e38, -1e38)])
    features = torch.full(op.shape((1, channels, 4, 4), (2, 2)), NAN, device=each_device)
    found = with_gradient(op.public, features, rois.to(each_device), 2)
    assert_same(found, (torch.zeros(5, channels, 2, 2), torch.zeros_like(features)))


@each_variant
@pytest.mark.parametrize("channels", [1, 9])
@pytest.mark.parametrize("reach", [1e5, 1e9, 1e30, 1.5e38])
def test_any_finite_box_gives_a_finite_result(op, each_device, either_backward, reach, channels):
    rois = op.rois([[0, -reach, -reach, reach, reach], [0, reach, 0, -reach, 3], [0, -reach, 0, 2, 3]] * 2)
    features = torch.ones(op.shape((1, channels, 4, 4), (3, 3)), device=each_device)
    out, gradient = with_gradient(op.public, features, rois.to(each_device), 3)
    assert 0 <= out.min() <= out.max() <= 1
    assert gradient.isfinite().all()


@each_op
@pytest.mark.parametrize(
    ("shape", "arrangement"),
    [
        ((9, 4, 8192, 8192), (0, 1, 2, 3)),
        ((1, 36, 8192, 8192), (0, 1, 2, 3)),
        ((1, 64, 4200, 8192), (0, 2, 3, 1)),
    ],
    ids=["images", "channels", "channels_last"],
)
def test_reading_past_2_to_the_31(op, each_device, shape, arrangement):
    require_gpu_memory(each_device, 6)
    features = torch.empty_permuted(shape, arrangement, dtype=torch.float16, device=each_device)
    corner = whole_numbers(1, shape[1], 8, 8, reach=50, dtype=torch.float16)
    features[-1:, :, -8:, -8:] = corner  # the other pages are never touched, so they take no memory
    roi = torch.tensor([[0.0, 2, 2, 6, 6]])
    far = roi + torch.tensor([shape[0] - 1, *[shape[3] - 8, shape[2] - 8] * 2])
    roi, far = (as_rotated(each, 90) if op.rotated else each for each in (roi, far))
    assert_near(op.public(features, far.to(each_device), 2), op.reference(corner, roi, 2))


@natively
@each_op
@each_dense_layout
@each_dtype([torch.float16, torch.float32])
def test_a_gradient_of_several_pieces_is_written_in_full(op, each_device, deterministic, dtype, layout):
    """Only the middle of the map is in reach, so the reference can do with that."""
    shape = op.shape((1, 36 if op.rotated else 3, 600, 600 if not op.rotated else 80), (2, 2))
    middle, rois = normal(1, shape[1], 40, 40, dtype=dtype), random_rois(3, (1, 1, 8, 8), 16) + 16
    rois[:, 0], rois[0, 1:] = 0, torch.tensor([8, 8, 32, 32])
    rois = as_rotated(rois.round(), 90) if op.rotated else rois.round()
    padding = (0, shape[3] - 40, 180, 380)
    shift = torch.tensor([0, 0, 180, 0, 0, 0] if op.rotated else [0, 0, 180, 0, 180])
    features = LAYOUTS[layout](torch.nn.functional.pad(middle, padding).to(each_device))
    out, gradient = with_gradient(op.reference, middle, rois, 2)
    found = with_gradient(op.public, features, (rois + shift).to(each_device), 2)
    assert_close(found, (out, torch.nn.functional.pad(gradient, padding)))


@each_op
@each_refusal([case for case in BAD_VALUES + BAD_TYPES if "boxes" not in case[0]])
def test_bad_arguments(op, changes, error, message):
    arguments = {
        "input": torch.ones(1, 4, 4, 4),
        "boxes": op.rois(torch.zeros(3, 5)),
        "size": 1,
        "scale": 1.0,
    }
    assert_refuses(op.public, arguments, changes, error, message)


@pytest.mark.parametrize("name", ["roi_align_rotated", "ps_roi_align"])
@each_refusal(
    [({"ratio": 1025}, ValueError, "sampling_ratio.*1,025"), ({"ratio": 2.5}, TypeError, "sampling_ratio")]
)
def test_bad_sampling(name, changes, error, message):
    boxes = Variant(name).rois(torch.zeros(1, 5))
    arguments = {"input": torch.ones(1, 4, 4, 4), "boxes": boxes, "size": 2, "scale": 1.0, "ratio": -(2**40)}
    assert_refuses(getattr(roiops, name), arguments, changes, error, message)
