"""What holds for every pooling op. Each is a row of `POOLING_OPS`."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.helpers import (
    FLOATS,
    INF,
    INTEGERS,
    LAYOUTS,
    NAN,
    WORKING,
    allocations,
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
    whole_numbers,
    with_gradient,
)
from tests.ops.tables import each_pooling_kernel, each_pooling_op


@functools.cache
def problem(op, shape, count, side, bins, dtype):
    """Features with many ties, RoIs, and the reference's output and gradient."""
    features, rois = whole_numbers(*shape, reach=20, dtype=dtype), random_rois(count, shape, side)
    return features, rois, with_gradient(op.reference, features, rois, bins, 1.0)


def assert_matches_reference(op, device, shape, count, side, bins, dtype=torch.float32, layout="contiguous"):
    features, rois, expected = problem(op, shape, count, side, bins, dtype)
    features, rois = LAYOUTS[layout](features.to(device)), rois.to(device)
    found = with_gradient(op.public, features, rois, bins, 1.0)
    assert_near(found, expected)
    assert found[0].is_contiguous()
    assert_same(op.public(features, rois, bins, 1.0), found[0])  # without a gradient, other kernels run


def numbered_images(count, device, dtype=torch.float32):
    return torch.arange(count, device=device).to(dtype).reshape(-1, 1, 1, 1).repeat(1, 1, 4, 4)


# Shape, RoIs, their longest side, bins.
PATHS = {
    "in_place": ((2, 1, 9, 70), 3, 2, (1, 2)),
    "in_place_three_channels": ((1, 3, 24, 40), 2, 1, (1, 1)),
    "a_channel_block_each": ((1, 24, 30, 60), 3, 5, (3, 3)),
    "one_channel_block_for_all": ((2, 20, 9, 19), 24, None, (4, 4)),
    "deep_channel_block_and_a_remainder": ((1, 139, 5, 17), 5, None, (2, 3)),
    "deep_channel_block_not_full": ((1, 123, 4, 18), 6, None, (4, 4)),
    "narrower_than_a_vector": ((2, 17, 11, 3), 6, None, (3, 2)),
    "one_cell": ((2, 9, 1, 1), 4, 3, (2, 2)),
    "one_column": ((1, 33, 21, 1), 4, 9, (5, 1)),
    "one_row": ((1, 33, 1, 37), 4, 20, (1, 9)),
    "one_bin": ((1, 64, 12, 17), 7, None, (1, 1)),
    "packs_over_several_blocks": ((1, 264, 4, 5), 2, None, (7, 8)),
    "packs_in_two_channel_blocks": ((2, 72, 6, 9), 3, None, (3, 5)),
    "over_128_rois": ((2, 2, 8, 15), 150, 3, (1, 1)),
    "several_patches": ((1, 3, 13, 17), 2, None, (9, 10)),
    "thirty_by_thirty": ((1, 5, 12, 35), 1, None, (30, 30)),
}


@each_pooling_op
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("path", PATHS)
def test_every_path(op, device, path, layout):
    assert_matches_reference(op, device, *PATHS[path], layout=layout)


@each_pooling_op
@on("emulated", "cuda")
@pytest.mark.parametrize("path", PATHS)
def test_every_path_with_the_deterministic_backward(op, device, path, deterministic):
    assert_matches_reference(op, device, *PATHS[path])


@each_pooling_op
@each_dtype([torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize(
    "path",
    ["in_place", "deep_channel_block_not_full", "packs_over_several_blocks", "packs_in_two_channel_blocks"],
)
def test_dtypes(op, device, path, layout, dtype):
    assert_matches_reference(op, device, *PATHS[path], dtype, layout)


@each_pooling_kernel
@each_dtype([torch.float16, torch.float32])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(op, device, layout, dtype):
    assert_matches_reference(op, device, (2, 64, 4, 17), 4, None, (2, 3), dtype, layout)


@each_pooling_op
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("path", ["in_place_three_channels", "packs_over_several_blocks"])
def test_layouts_when_sparse_and_when_crowded(op, each_device, path, layout):
    assert_matches_reference(op, each_device, *PATHS[path], layout=layout)


@each_pooling_op
@on("cpu")
@each_dtype([torch.float16, torch.float32, torch.float64])
def test_every_channel_count(op, device, dtype):
    features, rois, (out, _) = problem(op, (1, 140, 4, 18), 6, None, (3, 3), dtype)
    for channels in range(1, 141):
        for arrange in (torch.Tensor.contiguous, channels_last):
            part = arrange(features[:, :channels]).requires_grad_(channels % 2 == 0)
            assert_near(op.public(part, rois, 3, 1.0).detach(), out[:, :channels])


@each_pooling_kernel
@pytest.mark.parametrize("dim", range(4))
def test_expanded_features(op, device, dim):
    shape = (2, 64, 4, 9)
    features, rois = (
        normal(*shape).to(device).narrow(dim, 0, 1).expand(shape),
        random_rois(4, shape).to(device),
    )
    found = with_gradient(op.public, features, rois, 2, 1.0)
    assert_near(found, with_gradient(op.public, features.contiguous(), rois, 2, 1.0))


@each_pooling_op
@settings(max_examples=20)
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 80), st.integers(1, 10), st.integers(1, 20)),
    count=st.integers(1, 5),
    side=st.sampled_from([None, 1, 5, 60]),
    bins=st.tuples(st.integers(1, 5), st.integers(1, 9)),
    dtype=st.sampled_from(FLOATS),
    layout=st.sampled_from(list(LAYOUTS)),
)
def test_random_problems(op, each_device, shape, count, side, bins, dtype, layout):
    assert_matches_reference(op, each_device, shape, count, side, bins, dtype, layout)


@each_pooling_op
def test_gradcheck_with_overlapping_rois(op, each_device):
    features = torch.randperm(40).reshape(2, 1, 4, 5).double().to(each_device).requires_grad_()
    rois = torch.tensor([[0, 0, 0, 8, 6], [0, 1.2, 1.4, 7.1, 9], [1, -3, 0, 4, 4], [0, 0, 0, 8, 6]])

    def pool(features):
        return op.public(features, rois.to(each_device), 2, 0.5)

    assert torch.autograd.gradcheck(pool, features, nondet_tol=1e-12)
    assert torch.autograd.gradgradcheck(pool, features, nondet_tol=1e-12, fast_mode=True)


@each_pooling_kernel
@pytest.mark.parametrize("view", [channels_last, spaced, lambda grad: grad[:1, :1, :1, :1].expand_as(grad)])
def test_output_gradient_may_have_any_strides(op, each_device, view):
    features, rois = normal(2, 5, 6, 7).to(each_device), random_rois(4, (2, 5, 6, 7)).to(each_device)
    grad = view(whole_numbers(4, 5, 2, 3, reach=9, seed=3).to(each_device))
    found = with_gradient(op.public, features, rois, (2, 3), 1.0, grad=grad)
    assert_near(found, with_gradient(op.public, features, rois, (2, 3), 1.0, grad=grad.contiguous()))


@each_pooling_kernel
@pytest.mark.parametrize("count", [0, 2, 30])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_gradient_has_the_layout_of_the_features(op, each_device, memory_format, count):
    features = normal(2, 5, 6, 7).to(each_device).contiguous(memory_format=memory_format)
    rois = random_rois(count, features.shape).to(each_device)
    assert with_gradient(op.public, features, rois, 2, 1.0)[1].stride() == features.stride()


@each_pooling_kernel
@natively
@pytest.mark.parametrize("as_list", [False, True])
def test_boxes_get_no_gradient(op, each_device, as_list):
    features, rois = normal(1, 2, 6, 7).to(each_device), random_rois(3, (1, 2, 6, 7)).to(each_device)
    rois.requires_grad_()
    boxes = [rois[:, 1:]] if as_list else rois
    assert not op.public(features, boxes, 2, 1.0).requires_grad
    op.public(features.requires_grad_(), boxes, 2, 1.0).sum().backward()
    assert rois.grad is None
    assert features.grad.any()


@each_pooling_kernel
@natively
def test_output_may_be_changed_in_place(op, each_device):
    features, rois = normal(1, 2, 6, 7).to(each_device), random_rois(3, (1, 2, 6, 7)).to(each_device)
    found = with_gradient(lambda x: op.public(x, rois, 2, 1.0).relu_().view(3, -1), features)
    assert_near(found, with_gradient(lambda x: op.reference(x, rois, 2, 1.0).relu().view(3, -1), features))


@each_pooling_op
@pytest.mark.parametrize(("dtype", "total"), [(torch.float16, 3000), (torch.bfloat16, 3008)], ids=str)
@pytest.mark.parametrize("ordered", [False, True], ids=["default", "deterministic"])
def test_gradients_are_summed_in_float32_and_rounded_once(op, each_device, request, ordered, dtype, total):
    if ordered:
        request.getfixturevalue("deterministic")
    features = torch.ones(1, 1, 1, 1, dtype=dtype, device=each_device)
    rois = torch.zeros(30, 5, device=each_device)
    _, gradient = with_gradient(op.public, features, rois, 10, 1.0, grad=torch.ones(30, 1, 10, 10))
    assert gradient.dtype == dtype
    assert gradient.item() == total


@each_pooling_op
@each_dtype([torch.float16, torch.float32])
def test_deterministic_backward_repeats(op, device, deterministic, dtype):
    shape = (2, 3, 6, 9)
    features, rois, grad = normal(*shape, dtype=dtype), random_rois(40, shape), normal(40, 3, 3, 3) * 100
    runs = [
        with_gradient(op.public, features.to(device), rois.to(device), 3, 1.0, grad=grad) for _ in range(3)
    ]
    assert_same(runs[1:], runs[:-1])


@each_pooling_op
@each_dtype(FLOATS)
def test_deterministic_backward_is_right_when_crowded(op, each_device, deterministic, dtype):
    assert_matches_reference(op, each_device, *PATHS["one_channel_block_for_all"], dtype)


@each_pooling_kernel
@natively
@each_dtype(FLOATS + INTEGERS)
def test_boxes_have_their_own_dtype(op, each_device, dtype):
    features = normal(2, 3, 9, 9, dtype=torch.float16).to(each_device)
    rois = torch.tensor([[1.0, 3, 10, 100, 127], [0, 0, 40, 77, 90]], device=each_device)
    assert_same(op.public(features, rois.to(dtype), 2, 1 / 16), op.public(features, rois, 2, 1 / 16))


@each_pooling_op
@each_dtype([torch.float16, torch.bfloat16])
def test_geometry_is_not_rounded_to_the_features_dtype(op, each_device, dtype):
    features = whole_numbers(1, 2, 2, 4200, reach=50).to(each_device)
    rois = torch.tensor([[0.0, 4097, 0, 4101, 1]], device=each_device)
    assert_same(op.public(features.to(dtype), rois, 2, 1.0), op.public(features, rois, 2, 1.0).to(dtype))


@each_pooling_kernel
@natively
@pytest.mark.parametrize("counts", [(2, 0, 3), (0, 0, 1), (2,), (0, 0), ()], ids=str)
@pytest.mark.parametrize("container", [list, tuple])
def test_a_box_list_numbers_its_images(op, each_device, container, counts):
    features = normal(3, 2, 6, 7).to(each_device)
    rois = random_rois(sum(counts), features.shape).to(each_device)
    rois[:, 0] = torch.tensor([image for image, count in enumerate(counts) for _ in range(count)])
    boxes = container(rois[:, 1:].split(counts) if counts else [])
    expected = with_gradient(op.public, features, rois, 2, 1.0)
    assert_near(with_gradient(op.public, features, boxes, 2, 1.0), expected)
    assert_same(op.module(features, boxes, 2, 1.0), expected[0])


@each_pooling_kernel
@natively
@each_dtype([torch.bfloat16, torch.uint8])
def test_narrow_box_lists_reach_all_of_300_images(op, each_device, dtype):
    boxes = [torch.tensor([[1, 1, 2, 2]], dtype=dtype, device=each_device)] * 300
    assert_near(op.public(numbered_images(300, each_device), boxes, 1, 1.0).flatten(), torch.arange(300.0))


@each_pooling_kernel
@natively
def test_a_box_list_may_mix_dtypes(op, each_device):
    boxes = [torch.tensor([[1, 1, 2, 2]], dtype=dtype, device=each_device) for dtype in FLOATS + INTEGERS]
    assert_near(op.public(numbered_images(11, each_device), boxes, 1, 1.0).flatten(), torch.arange(11.0))


@each_pooling_kernel
@natively
@pytest.mark.parametrize(
    ("size", "scale"),
    [(2, 1), ([2, 2], 1.0), (torch.Size([2, 2]), np.float32(1)), (np.int64(2), torch.tensor(1.0))],
)
def test_forms_of_size_and_scale(op, each_device, size, scale):
    features, rois = normal(1, 2, 6, 7).to(each_device), random_rois(3, (1, 2, 6, 7)).to(each_device)
    expected = op.registered(features, rois, [2, 2], 1.0)
    assert_same(
        [op.public(features, rois, size, scale), op.module(features, rois, size, scale)], [expected] * 2
    )


@each_pooling_kernel
@pytest.mark.parametrize(
    ("shape", "count"), [((2, 3, 4, 5), 0), ((0, 3, 4, 5), 0), ((2, 3, 0, 0), 0), ((2, 0, 4, 5), 2)], ids=str
)
def test_empty_input_gives_empty_output(op, each_device, shape, count):
    features = torch.ones(shape, dtype=torch.float16, device=each_device)
    out, gradient = with_gradient(op.public, features, torch.zeros(count, 5, device=each_device), (2, 3), 1.0)
    assert (out.shape, out.dtype) == ((count, shape[1], 2, 3), torch.float16)
    assert_same(gradient, torch.zeros_like(features))


@each_pooling_kernel
@on("cpu", "emulated", fixture="device_backend")
@each_dtype(WORKING)
@pytest.mark.parametrize("corner", [0, NAN])
@pytest.mark.parametrize("image", [1000, 1, -1, 0.9, -0.5, 2.0**32, NAN, INF, -INF])
def test_bad_image_index(op, device_backend, image, corner, dtype):
    features = torch.ones(1, 2, 4, 4, dtype=dtype)
    rois = torch.tensor([[0, 0, 0, 3, 3], [image, corner, 0, 3, 3]], dtype=dtype)
    if device_backend.kind == "cpu":
        error, message = (ValueError if image % 1 > 0 or image != image else IndexError), r"boxes\[1\].*image"
    else:
        error, message = RuntimeError, "device-side assert"
    for call in (op.public, op.registered):
        for needs_grad in (False, True):
            with pytest.raises(error, match=message):
                call(features.requires_grad_(needs_grad), rois, [2, 2], 1.0)


@each_pooling_kernel
@on("cpu", "emulated", fixture="device_backend")
def test_an_image_index_is_checked_before_it_is_rounded(op, device_backend):
    rois = torch.tensor([[0.999999999, 0, 0, 3, 3]], dtype=torch.float64)
    with pytest.raises(
        ValueError if device_backend.kind == "cpu" else RuntimeError, match=r"image|device-side"
    ):
        op.public(torch.ones(2, 1, 4, 4), rois, 2, 1.0)


@each_pooling_op
@pytest.mark.parametrize("bins", [1, 8], ids=["sparse", "crowded"])
@pytest.mark.parametrize(("channels", "dtype"), [(3, torch.float64), (64, torch.bfloat16)], ids=str)
def test_a_roi_that_is_not_finite_gives_nan_and_no_gradient(op, device, channels, dtype, bins):
    features = channels_last(whole_numbers(1, channels, 4, 6, reach=9, dtype=dtype).to(device))
    bad = [[0, NAN, 0, NAN, 3], [0, 0, 0, INF, 3], [0, 0, -INF, 3, 3], [0, 0, 0, 3, NAN]]
    rois = torch.tensor([*bad[:2], [0, 1, 1, 4, 3], *bad[2:]], device=device)
    grad = torch.full((5, channels, bins, bins), NAN).index_fill(0, torch.tensor(2), 1)
    out, gradient = with_gradient(op.public, features, rois, bins, 1.0, grad=grad)
    assert out[[0, 1, 3, 4]].isnan().all()
    assert_near(
        (out[2:3], gradient), with_gradient(op.public, features, rois[2:3], bins, 1.0, grad=grad[2:3])
    )
    assert op.public(features, rois[:2], bins, 1.0).isnan().all()


@each_pooling_op
@pytest.mark.parametrize("distance", [50, 3e9, 1e19, 1e38])
def test_a_roi_far_off_the_map_gives_zeros(op, device, distance):
    near, far = distance, 2 * distance
    rois = torch.tensor([[0, near, near, far, far], [0, -far, -far, -near, -near], [0, 0, near, 3, far]])
    found = with_gradient(op.public, torch.full((1, 9, 4, 4), NAN, device=device), rois.to(device), 2, 1.0)
    assert_same(found, (torch.zeros(3, 9, 2, 2), torch.zeros(1, 9, 4, 4)))


@each_pooling_kernel
@on("cpu", "emulated", fixture="device_backend")
@each_dtype([torch.bfloat16, torch.float32])
def test_autocast_copies_nothing(op, device_backend, dtype):
    features, rois = normal(1, 8, 64, 64, dtype=dtype), random_rois(2, (1, 8, 64, 64), side=9)
    with torch.autocast("cpu", torch.float16), allocations() as sizes:
        out = op.public(features, rois, 2, 1.0)
    assert out.dtype == dtype
    assert sizes == [out.nbytes]


@each_pooling_op
@pytest.mark.parametrize(
    ("shape", "arrangement"),
    [
        ((33, 1, 8192, 8192), (0, 1, 2, 3)),
        ((1, 33, 8192, 8192), (0, 1, 2, 3)),
        ((1, 64, 4200, 8192), (0, 2, 3, 1)),
        ((1, 1, 33000, 65536), (0, 1, 2, 3)),
    ],
    ids=["images", "channels", "channels_last", "rows"],
)
def test_reading_past_2_to_the_31(op, each_device, shape, arrangement):
    require_gpu_memory(each_device, 5)
    features = torch.empty_permuted(shape, arrangement, dtype=torch.float16, device=each_device)
    corner = whole_numbers(1, shape[1], 8, 8, reach=50, dtype=torch.float16)
    features[-1:, :, -8:, -8:] = corner  # the other pages are never touched, so they take no memory
    roi = torch.tensor([[0.0, 2, 2, 6, 6]])
    far = roi + torch.tensor([shape[0] - 1, *[shape[3] - 8, shape[2] - 8] * 2])
    assert_near(op.public(features, far.to(each_device), 2, 1.0), op.reference(corner, roi, 2, 1.0))


@each_pooling_kernel
def test_neighbouring_cells_past_2_to_the_31(op, each_device):
    """They lie 4 GiB apart, and the pages between them are never touched."""
    require_gpu_memory(each_device, 5)
    cells, rois = torch.tensor([[[[1.0, 3]]]]).half(), torch.tensor([[0.0, 0, 0, 1, 0]])
    features = torch.empty_strided(cells.shape, (1, 1, 1, 2**31), dtype=cells.dtype, device=each_device)
    found = op.public(features.copy_(cells), rois.to(each_device), (1, 2), 1.0)
    assert_near(found, op.reference(cells, rois, (1, 2), 1.0))


@each_pooling_kernel
@natively
def test_gradient_past_2_to_the_31(op, each_device):
    require_gpu_memory(each_device, 20)
    image = channels_last(normal(1, 2, 512, 512, dtype=torch.float16)).to(each_device)
    roi = torch.tensor([[4096.0, 500, 500, 508, 508]], device=each_device)
    out, gradient = with_gradient(op.public, image.expand(4097, -1, -1, -1), roi, 2, 1.0)  # 4 GiB
    assert_near(
        (out, gradient[-1:]),
        with_gradient(op.reference, image, roi * roi.new_tensor([0, 1, 1, 1, 1]), 2, 1.0),
    )


@each_pooling_op
@natively
def test_a_map_too_large_for_one_channel_block(op, each_device):
    features = normal(1, 64, 1, 600).to(each_device).expand(1, 64, 600, 600)
    rois = torch.tensor([[0.0, 0, 0, 599, 599], [0, 3, 3, 9, 9]], device=each_device)
    assert_near(op.public(features, rois, 2, 1.0)[:, :2], op.reference(features[:, :2], rois, 2, 1.0))


@each_pooling_op
@natively
def test_the_largest_output_size(op, each_device):
    features, rois = torch.full((1, 1, 4, 4), 3.0, device=each_device), torch.tensor([[0.0, 1, 1, 2, 2]])
    for size in ((16384, 1), (1, 16384)):
        assert_near(op.public(features, rois.to(each_device), size, 1.0), torch.full((1, 1, *size), 3.0))


ARGUMENTS = {"input": torch.ones(1, 2, 4, 4), "boxes": torch.zeros(3, 5), "size": [2, 2], "scale": 1.0}
BAD_VALUES = [
    (
        {"input": torch.ones(1, 2, 4, 4, 4)},
        ValueError,
        r"input must be \[N, C, H, W\], got \[1, 2, 4, 4, 4\]",
    ),
    ({"input": torch.ones(2, 4, 4)}, ValueError, r"input.*got \[2, 4, 4\]"),
    ({"input": torch.ones(0, 2, 4, 4)}, ValueError, r"input.*one image.*got \[0, 2, 4, 4\]"),
    ({"input": torch.ones(1, 2, 0, 0)}, ValueError, r"input.*one cell.*got \[1, 2, 0, 0\]"),
    ({"input": torch.ones(1, 2, 4, 0)}, ValueError, r"input.*one cell.*got \[1, 2, 4, 0\]"),
    ({"input": torch.ones(1, 2, 4, 4, dtype=torch.int32)}, TypeError, "input.*float32.*got torch.int32"),
    ({"input": torch.ones(1, 2, 4, 4, dtype=torch.complex64)}, TypeError, "input.*got torch.complex64"),
    ({"input": torch.ones(1, 2, 4, 4).to_sparse()}, TypeError, "input.*dense.*sparse"),
    ({"boxes": torch.zeros(12, 4)}, ValueError, r"boxes must be \[K, 5\].*got \[12, 4\]"),
    ({"boxes": torch.zeros(5)}, ValueError, r"boxes.*got \[5\]"),
    ({"boxes": torch.zeros(3, 5, dtype=torch.bool)}, TypeError, "boxes.*got torch.bool"),
    ({"boxes": torch.zeros(3, 5, device="meta")}, ValueError, "boxes.*device.*got meta"),
    ({"size": [0, 2]}, ValueError, r"output_size.*from 1.*got \[0, 2\]"),
    ({"size": [2, -1]}, ValueError, r"output_size.*got \[2, -1\]"),
    ({"size": [16385, 1]}, ValueError, r"output_size.*16,384.*16385"),
    ({"size": [2**32 + 2, 2]}, ValueError, r"output_size.*4294967298"),
    ({"size": [2, 2, 2]}, ValueError, r"output_size.*\[2, 2, 2\]"),
    *(({"scale": scale}, ValueError, f"spatial_scale.*got {scale}") for scale in (0.0, -1.0, NAN, INF)),
    ({"scale": 1e300}, ValueError, r"spatial_scale.*got 1e\+300"),
]
BAD_TYPES = [
    ({"input": np.ones((1, 2, 4, 4))}, TypeError, "input must be a tensor, got ndarray"),
    ({"boxes": None}, TypeError, "boxes.*got NoneType"),
    ({"boxes": np.zeros((3, 5))}, TypeError, "boxes.*got ndarray"),
    ({"boxes": [[0, 0, 1, 1]]}, TypeError, r"boxes\[0\].*got list"),
    ({"boxes": [torch.zeros(3, 5)]}, ValueError, r"boxes\[0\].*got \[3, 5\]"),
    ({"boxes": [torch.zeros(3, 4, device="meta")]}, ValueError, r"boxes\[0\].*device"),
    ({"boxes": [torch.zeros(3, 4)] * 2}, IndexError, "boxes.*1 images, got 2"),
    ({"boxes": [torch.zeros(3, 4), torch.zeros(0, 4)]}, IndexError, "boxes.*got 2"),
    ({"size": 0}, ValueError, "output_size.*from 1"),
    ({"size": 2.5}, TypeError, "output_size.*integer, got 2.5"),
    ({"size": (2, None)}, TypeError, "output_size.*got None"),
    ({"size": 2**70}, ValueError, "output_size.*1180591620717411303424"),
    ({"scale": "wide"}, TypeError, "spatial_scale.*number, got 'wide'"),
    ({"scale": None}, TypeError, "spatial_scale.*got None"),
]


@each_pooling_kernel
@pytest.mark.parametrize("entry", ["public", "registered"])
@each_refusal(BAD_VALUES)
def test_bad_values(op, entry, changes, error, message):
    assert_refuses(getattr(op, entry), ARGUMENTS, changes, error, message)


@each_pooling_kernel
@pytest.mark.parametrize("entry", ["public", "module"])
@each_refusal(BAD_TYPES)
def test_bad_types(op, entry, changes, error, message):
    assert_refuses(getattr(op, entry), ARGUMENTS, changes, error, message)


@each_pooling_kernel
@natively
@pytest.mark.parametrize(
    ("shape", "count", "message"),
    [
        ((2**24 + 1, 1, 1, 1), 1, "dimension of input.*16,777,216"),
        ((1, 1, 1, 2**24 + 1), 1, "dimension of input.*16,777,216"),
        ((1, 1, 2**16, 2**16), 1, "width of input.*4,294,967,295"),
        ((1, 1, 1, 1), 2**31, "number of boxes"),
    ],
)
def test_limits(op, each_device, shape, count, message):
    zero = torch.zeros((), device=each_device)
    with pytest.raises(ValueError, match=message):
        op.public(zero.expand(shape), zero.expand(count, 5), 1, 1.0)
