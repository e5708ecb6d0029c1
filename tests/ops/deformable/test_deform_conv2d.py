import pytest
import torch
import torchvision
from torch.autograd import gradcheck, gradgradcheck

import roiops
from roiops import reference
from roiops._ops.deformable import convolution
from roiops._ops.deformable.deform_conv2d import forward_op
from tests.ops.deformable.helpers import assert_within_rounding, convolution_inputs, with_gradients
from tests.ops.helpers import (
    FLOATS,
    INF,
    LAYOUTS,
    NAN,
    assert_near,
    assert_refuses,
    assert_same,
    each_dtype,
    each_refusal,
    moved,
    natively,
    normal,
    on,
    spoiled,
    threads,
)


def convolve(library=roiops, window=(1, 1, 1)):
    def function(input, offset, weight, bias=None, mask=None):
        return library.deform_conv2d(input, offset, weight, bias, *window, mask)

    return function


def assert_as(oracle, tensors, device, wanted=None, window=(1, 1, 1)):
    expected = with_gradients(convolve(oracle, window), tensors, wanted=wanted)
    assert_within_rounding(with_gradients(convolve(roiops, window), tensors, device, wanted), expected)


def at_offsets(cells, offsets, device, mask=1.0, slope_at_edge=True):
    """An image for each `(dy, dx)`, whose one output is its first cell moved so. With the sum's gradients."""
    images = torch.tensor(cells).repeat(len(offsets), 1, 1, 1)
    tensors = [images, torch.tensor(offsets)[..., None, None], torch.full((len(offsets), 1, 1, 1), mask)]
    input, offset, mask = leaves = [each.to(device).requires_grad_() for each in tensors]
    out = forward_op(
        input, offset, input.new_ones(1, 1, 1, 1), None, mask, [9, 9], [0, 0], [1, 1], slope_at_edge
    )
    return [each.flatten().tolist() for each in (out, *torch.autograd.grad(out.sum(), leaves))]


def test_small_values(device):
    out, of_input, of_offset, of_mask = at_offsets([[1.0, 2], [4, 8]], [[0, 0.75], [1.5, 1.5]], device, 2.0)
    assert out == [3.5, 4] and of_mask == [1.75, 2]
    assert of_input == [0.5, 1.5, 0, 0, 0, 0, 0, 0.5]
    assert of_offset == [10.5, 2, -8, -8]


@pytest.mark.parametrize(("slope_at_edge", "slopes"), [(True, [1.5, 0, 0, 2.5]), (False, [0] * 4)])
def test_one_cell_before_the_map_torchvision_has_a_slope_and_mmcv_has_none(device, slope_at_edge, slopes):
    found = at_offsets([[1.0, 2], [4, 8]], [[-1, 0.5], [0.5, -1]], device, 1.0, slope_at_edge)
    assert found == [[0, 0], [0] * 8, slopes, [0, 0]]


@pytest.mark.parametrize("mask", [1.0, NAN, INF])
def test_a_sample_off_the_map_adds_nothing_and_has_no_gradient(device, mask):
    outside = [-1.001, 2, 3e9, -3e9, 1e38, INF, -INF, NAN]
    offsets = [pair for each in outside for pair in ([each, 0.5], [0.5, each])]
    for values in at_offsets([[NAN, INF], [1, NAN]], offsets, device, mask):
        assert set(values) == {0}


def test_a_corner_off_the_map_is_not_read_from_the_cells_beside_it(device):
    cells = [[NAN] * 4, [2, NAN, NAN, 4], [2, NAN, NAN, 4], [NAN] * 4]
    out, _, of_offset, of_mask = at_offsets(cells, [[1.5, -0.5], [1.5, 3.5]], device)
    assert out == of_mask == [1, 2] and of_offset == [0, 2, 0, -4]


def test_offsets_that_are_not_finite(device, either_backward):
    input, offset, *rest = convolution_inputs()
    assert_as(reference, [input, spoiled(offset), *rest], device)


def test_without_offsets_it_is_a_plain_convolution_with_torchvisions_slopes(each_device):
    input, offset, weight, bias, _ = convolution_inputs()
    found = with_gradients(convolve(), [input, offset * 0, weight, bias], each_device)
    plain = with_gradients(lambda *x: torch.conv2d(*x, padding=1), [input, weight, bias])
    assert_within_rounding(found[:2] + found[3:], plain)
    assert_as(torchvision.ops, [input, offset * 0, weight, bias], each_device)


@pytest.mark.parametrize(
    ("kernel", "window", "pixels"),
    [
        ((1, 1), (1, 0, 1), (5, 6)),
        ((3, 3), (2, 1, 1), (3, 3)),
        ((7, 7), (1, 3, 1), (5, 6)),
        ((2, 3), ((2, 1), (0, 3), (1, 2)), (2, 8)),
        ((5, 1), ((1, 7), (2, 0), (2, 1)), (1, 1)),
    ],
    ids=str,
)
def test_any_window_equals_torchvision(device, either_backward, kernel, window, pixels):
    tensors = [each.double() for each in convolution_inputs(kernel=kernel, pixels=pixels)]
    assert_as(torchvision.ops, tensors, device, window=window)
    assert_as(torchvision.ops, tensors[:3], device, window=window)


@pytest.mark.parametrize(("groups", "heads"), [(1, 3), (3, 1), (2, 2), (2, 3), (12, 4), (4, 12)])
def test_groups_and_offset_groups_are_independent(device, groups, heads):
    assert_as(torchvision.ops, convolution_inputs(12, 24, (3, 4), groups=groups, heads=heads), device)


@natively
@pytest.mark.parametrize("given", [[0, 1, 2], [0, 1, 2, 3], [0, 1, 2, 4], [0, 1, 2, 3, 4]], ids=str)
def test_first_and_second_derivatives(each_device, deterministic, given):
    tensors = convolution_inputs(2, 2, (2, 3), (2, 1), (1, 3), groups=2, heads=2, images=1)
    leaves = [
        x.to(each_device, torch.float64).requires_grad_() if at in given else None
        for at, x in enumerate(tensors)
    ]
    assert gradcheck(convolve(window=(1, 0, 1)), leaves)
    assert gradgradcheck(convolve(window=(1, 0, 1)), leaves, fast_mode=True)


@each_dtype(FLOATS)
def test_every_number_of_channels(device, either_backward, dtype):
    for channels in [1, 3, 4, 8, 13, 16, 32, 40, 64, 67, 136]:
        tensors = convolution_inputs(channels, 3, (3, 4), images=1)
        assert_as(reference, [each.to(dtype) for each in tensors], device)


@natively
def test_a_product_large_enough_for_onednn(each_device):
    assert_as(reference, convolution_inputs(64, 72, (11, 13), images=1), each_device)


@each_dtype(FLOATS)
def test_each_tensor_may_have_its_own_dtype(each_device, dtype):
    input, *rest = convolution_inputs(16)
    for turn in range(4):
        others = [each.to(FLOATS[(place + turn) % 4]) for place, each in enumerate(rest)]
        assert_as(reference, [input.to(dtype), *others], each_device)


@each_dtype([torch.float16, torch.bfloat16])
def test_autocast_sets_the_dtype_of_the_input_and_leaves_offsets_exact(each_device, deterministic, dtype):
    tensors = convolution_inputs()
    with torch.autocast(each_device.type, dtype):
        found = with_gradients(convolve(), tensors, each_device)
        assert convolve()(*moved([x.double() for x in tensors], each_device)).dtype == torch.float64
    assert_same(found, with_gradients(lambda x, *rest: convolve()(x.to(dtype), *rest), tensors, each_device))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(each_device, layout):
    tensors = moved(convolution_inputs(8, heads=2), each_device)
    assert_as(reference, [LAYOUTS[layout](x) if x.dim() == 4 else x for x in tensors], each_device)


def test_offsets_and_mask_may_be_slices_of_one_tensor_or_shared(each_device):
    input, offset, weight, bias, mask = moved(convolution_inputs(), each_device)
    offset, mask = torch.cat([offset, mask], dim=1).split([18, 9], dim=1)
    assert_as(reference, [input, offset, weight, bias, mask], each_device)
    assert_as(reference, [input, offset[:1, :, :1, :1].expand_as(offset), weight, bias, mask], each_device)


@each_dtype([torch.float16, torch.float32])
@pytest.mark.parametrize(("most", "tiles"), [(1, 36), (7, 6), (12, 3), (25, 2)])
def test_several_tiles(device, either_backward, monkeypatch, dtype, most, tiles):
    for name, value in {"CPU_TILE": 0, "CUDA_TILE": 0, "_MIN_TILE_PIXELS": most}.items():
        monkeypatch.setattr(convolution, name, value)
    tensors = [each.to(dtype) for each in convolution_inputs(8, 4, (3, 4), groups=2, heads=2, images=3)]
    call = convolution.Convolution([3, 4, 3, 4], *moved(tensors, device), *[[1, 1]] * 3, True)
    assert len(call.tiles) == tiles
    assert_as(reference, tensors, device)


@pytest.mark.parametrize("wanted", [[0], [1], [2], [3], [4], [0, 2], [1, 4], [0, 4]], ids=str)
def test_only_some_gradients(device, either_backward, wanted):
    assert_as(reference, convolution_inputs(size=(3, 4)), device, wanted)


def test_an_empty_batch(each_device, deterministic):
    tensors = convolution_inputs(images=0)
    expected = [torch.zeros(0, 4, 5, 6), *map(torch.zeros_like, tensors)]
    assert_same(with_gradients(convolve(), tensors, each_device), expected)


@on("cpu")
@pytest.mark.parametrize(("images", "heads"), [(1, 1), (3, 2)])
def test_threads_change_only_the_rounding(backend, images, heads):
    tensors = convolution_inputs(40, 8, (24, 25), heads=heads, images=images)
    found = []
    for count in (1, 5, 5):
        with threads(count):
            found.append(with_gradients(convolve(), tensors))
    assert_within_rounding(found[1], found[0])
    assert_same(found[2], found[1])


@on("emulated", "cuda")
def test_the_deterministic_backward_pass_repeats(device, deterministic):
    assert_same(*(with_gradients(convolve(), convolution_inputs(), device) for _ in range(2)))


@pytest.mark.parametrize("bias", [False, True])
def test_the_module_starts_as_torchvisions_and_shares_its_state(bias):
    def made(library, seed):
        torch.manual_seed(seed)
        return library.DeformConv2d(4, 6, (3, 2), (2, 1), 1, (1, 2), groups=2, bias=bias)

    assert_same(made(roiops, 0).state_dict(), made(torchvision.ops, 0).state_dict())
    ours, theirs = made(roiops, 0), made(torchvision.ops, 1)
    ours.load_state_dict(theirs.state_dict())
    input, offset, _, _, mask = convolution_inputs(kernel=(3, 2), pixels=(3, 6))
    assert_near(ours(input, offset, mask), theirs(input, offset, mask))
    assert (
        f"4, 6, kernel_size=(3, 2), stride=(2, 1), padding=(1, 1), dilation=(1, 2), groups=2, {bias=}"
        in repr(ours)
    )


@pytest.mark.parametrize("groups", [0, 3, 4])
def test_the_modules_groups_must_divide_its_channels(groups):
    with pytest.raises(ValueError, match="groups must divide 4 and 6"):
        roiops.DeformConv2d(4, 6, 3, groups=groups)


@each_refusal(
    [
        ({"input": None}, TypeError, "input must be a tensor"),
        ({"input": normal(4, 5, 6)}, ValueError, r"input must be \[N, C, H, W\]"),
        ({"input": normal(2, 4, 5, 6).long()}, TypeError, "input must be float16"),
        ({"input": normal(2, 4, 0, 6)}, ValueError, "must be as large as the kernel"),
        ({"dilation": 4}, ValueError, r"as large as the kernel \[3, 3\]"),
        ({"weight": normal(4, 3, 3, 3)}, ValueError, r"weight must be .* got \[4, 3, 3, 3\]"),
        ({"weight": normal(3, 2, 3, 3)}, ValueError, r"weight must be .* got \[3, 2, 3, 3\]"),
        ({"weight": normal(4, 0, 3, 3)}, ValueError, r"weight must be .* got \[4, 0, 3, 3\]"),
        ({"offset": normal(2, 18, 5, 5)}, ValueError, r"offset must be \[2, .*, 5, 6\]"),
        ({"offset": normal(2, 19, 5, 6)}, ValueError, r"offset must have 18 channels .* got \[2, 19"),
        ({"offset": normal(2, 54, 5, 6)}, ValueError, r"offset must have 18 channels .* got \[2, 54"),
        ({"mask": normal(2, 18, 5, 6)}, ValueError, r"mask must be \[2, 9, 5, 6\]"),
        ({"mask": normal(2, 9, 5, 6).to("meta")}, ValueError, "mask must be on the device of input"),
        ({"bias": normal(3)}, ValueError, r"bias must be \[4\]"),
        ({"stride": 0}, ValueError, "stride must be two numbers from 1"),
        ({"padding": (1, -1)}, ValueError, "padding must be two numbers from 0"),
        ({"padding": "same"}, TypeError, "padding must be an integer"),
        ({"dilation": (1, 1, 1)}, ValueError, "dilation must be one number or"),
        ({"stride": 2**31}, ValueError, "stride must be two numbers from 1 to 16,777,216"),
    ]
)
def test_refusals(changes, error, message):
    *tensors, mask = convolution_inputs()
    valid = dict(zip(["input", "offset", "weight", "bias"], tensors, strict=True))
    valid |= {"stride": 1, "padding": 1, "dilation": 1, "mask": mask}
    assert_refuses(roiops.deform_conv2d, valid, changes, error, message)
