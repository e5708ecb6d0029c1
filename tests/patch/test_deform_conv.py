"""torchvision's deformable convolution under the patch."""

import io

import pytest
import torch
from torchvision import ops

import roiops
from tests.patch.attention import with_gradients
from tests.patch.helpers import assert_near, libraries, profiled
from tests.patch.test_routing import RAW, compare

WINDOW = (2, 1), (1, 2), (1, 2)  # with a 3 x 2 kernel, 7 x 6 cells become 4 x 8
SIDES = [side for pair in WINDOW for side in pair]
CALLS = {
    "modulated": lambda x, offset, weight, bias, mask: ops.deform_conv2d(
        x, offset, weight, bias, *WINDOW, mask
    ),
    "plain": lambda x, offset, weight, bias, mask: ops.deform_conv2d(x, offset, weight, None, *WINDOW),
    "raw": lambda x, offset, weight, bias, mask: RAW.deform_conv2d(
        x, weight, offset, mask, bias, *SIDES, 2, 4, True
    ),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def inputs(spread=1.5, device="cpu"):
    torch.manual_seed(0)
    found = [torch.randn(shape) for shape in ((2, 4, 7, 6), (2, 48, 4, 8), (6, 2, 3, 2), (6,), (2, 24, 4, 8))]
    found[1] *= spread
    return [each.to(device) for each in found]


def results(call, given):
    return [each for each in with_gradients(call, given) if each is not None]


@each_call
@pytest.mark.parametrize("spread", [1.5, 0])  # a fresh layer's border taps lie exactly a cell before the map
def test_results_and_gradients(call, spread, device_backend):
    compare(lambda: results(call, inputs(spread, device_backend.device)), "roiops")


@pytest.mark.parametrize("use_mask", [True, False])
def test_the_raw_backward_op(use_mask):
    (x, offset, weight, bias, mask), grad = inputs(), torch.randn(2, 6, 4, 8)
    arguments = grad, x, weight, offset, mask if use_mask else torch.zeros(2, 1), bias, *SIDES, 2, 4, use_mask
    compare(lambda: RAW._deform_conv2d_backward(*arguments), "roiops")


@each_call
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_autocast_multiplies_in_float32_and_keeps_the_inputs_dtype(call, dtype, device_backend):
    x, *rest = inputs(device=device_backend.device)
    expected = call(x.to(dtype).float(), *rest).to(dtype)
    with roiops.patch(), torch.autocast(x.device.type, torch.bfloat16), profiled() as ran:
        assert_near(call(x.to(dtype), *rest), expected, 1e-5 if dtype is torch.float32 else 1e-3)
    assert libraries(ran) == {"roiops"}


def test_an_empty_batch_and_a_module():
    layer, (x, offset, _, _, mask) = ops.DeformConv2d(4, 6, (3, 2), *WINDOW, groups=2), inputs()
    compare(lambda: [layer(x, offset, mask)], "roiops")
    compare(lambda: [layer(x[:0], offset[:0])], "torchvision")


def test_bad_input_raises_torchvisions_type_of_error():
    x, offset, weight, bias, mask = inputs()
    with roiops.patch():
        with pytest.raises(RuntimeError, match="offset must be"):
            CALLS["plain"](x, offset[:, :, 1:], weight, bias, mask)
        with pytest.raises(RuntimeError):  # the groups contradict the shapes
            RAW.deform_conv2d(x, weight, offset, mask, bias, *SIDES, 1, 4, True)


def test_a_trace_holds_torchvisions_op_and_runs_ours_while_patched():
    given, file = inputs(), io.BytesIO()
    with roiops.patch():
        torch.jit.save(torch.jit.trace(CALLS["modulated"], tuple(given)), file)
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    assert "torchvision::deform_conv2d" in str(loaded.graph) and "roiops::" not in str(loaded.graph)
    compare(lambda: results(loaded, given), "roiops")


def test_torch_compile():
    torch.compiler.reset()
    compiled = torch.compile(CALLS["modulated"], backend="aot_eager", fullgraph=True)
    expected = results(CALLS["modulated"], inputs())
    with roiops.patch(), profiled() as ran:
        found = results(compiled, inputs())
    assert libraries(ran) == {"roiops"}
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
