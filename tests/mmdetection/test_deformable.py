"""Deformable attention and convolution through the link, against formulas of mmcv's definitions."""

import itertools

import pytest
import torch
from mmcv import _ext, ops
from mmcv.ops.multi_scale_deform_attn import MultiScaleDeformableAttnFunction
from torch.nn.functional import conv2d
from torch.testing import assert_close

from roiops._adapters import MMCV_OPS
from tests.mmdetection.helpers import doubles, with_gradients
from tests.patch.attention import CELLS, SHAPES, STARTS, stir
from tests.patch.helpers import libraries, profiled


@pytest.fixture(autouse=True)
def on_our_kernels():
    with profiled() as ran:
        yield
    assert libraries(ran) == {"roiops"}


def bilinear(maps, y, x):
    """`[B, C, H, W]` at `[B, ...]` places in cells. As in mmcv, it is flat from a cell before the map on."""
    height, width = maps.shape[2:]
    total = 0
    for row, column in itertools.product((y.floor(), y.floor() + 1), (x.floor(), x.floor() + 1)):
        row, column = row.detach(), column.detach()
        inside = (row >= 0) & (row < height) & (column >= 0) & (column < width) & (y > -1) & (x > -1)
        share = torch.where(row > y, y - row + 1, row + 1 - y) * torch.where(
            column > x, x - column + 1, column + 1 - x
        )
        cells = ((row * width + column) * inside).long().flatten(1)[:, None]
        total = total + maps.flatten(2).take_along_dim(cells, dim=2) * (share * inside).flatten(1)[:, None]
    return total.unflatten(2, y.shape[1:])


def test_the_attention_layer(device, monkeypatch):
    """On a CPU it calls mmcv's Python function, which the link replaces too."""
    layer = stir(ops.MultiScaleDeformableAttention(16, 2, 2, 3, dropout=0, batch_first=True))
    inputs = torch.randn(2, 9, 16), torch.randn(2, CELLS, 16), torch.rand(2, 9, 2, 2)
    levels = {"spatial_shapes": torch.tensor(SHAPES), "level_start_index": torch.tensor(STARTS)}

    def attend(query, value, points):
        return layer(query, value=value, reference_points=points, **levels)

    found = with_gradients(attend, *inputs)
    for row in MMCV_OPS.table():
        monkeypatch.setattr(row, "ours", lambda *_: None)
    monkeypatch.setattr("mmcv.ops.multi_scale_deform_attn.IS_CUDA_AVAILABLE", False)
    assert_close(found, with_gradients(attend, *inputs), atol=1e-4, rtol=1e-4)


def test_deformable_attention(device):
    shapes, starts = torch.tensor([[4, 6], [3, 2]]), torch.tensor([0, 24])
    inputs = doubles(2, 30, 3, 4), 0.5 + 0.4 * doubles(2, 7, 3, 2, 5, 2), doubles(2, 7, 3, 2, 5)

    def expected(value, places, weights):
        heads = [0, 0, 0]
        for head, (level, (height, width)) in itertools.product(range(3), enumerate(shapes.tolist())):
            maps = value[:, starts[level] :][:, : height * width, head].mT.reshape(2, 4, height, width)
            x, y = places[:, :, head, level].unbind(-1)
            samples = bilinear(maps, y * height - 0.5, x * width - 0.5)
            heads[head] += torch.einsum("bcqp,bqp->bqc", samples, weights[:, :, head, level])
        return torch.cat(heads, dim=2)

    def attend(value, places, weights):
        return MultiScaleDeformableAttnFunction.apply(value, shapes, starts, places, weights, 64).mul_(1)

    assert_close(with_gradients(attend, *inputs), with_gradients(expected, *inputs))
    halves = [each.half() for each in inputs]
    with torch.autocast(device, torch.float16):
        found = with_gradients(attend, *halves)
    assert_close(found, with_gradients(lambda *some: expected(*(x.double() for x in some)).half(), *halves))


WINDOW = STRIDE, PADDING, DILATION = (2, 1), (1, 2), (1, 2)  # with a 3 x 2 kernel, 7 x 6 cells become 4 x 8


def deformed(x, offset, weight, mask=None):
    """Two groups of weights, and four of offsets with a channel each."""
    moves, taps = offset.unflatten(1, (4, 3, 2, 2)), []
    for channel, i, j in itertools.product(range(4), range(3), range(2)):
        y = torch.arange(4)[:, None] * STRIDE[0] - PADDING[0] + i * DILATION[0] + moves[:, channel, i, j, 0]
        across = torch.arange(8) * STRIDE[1] - PADDING[1] + j * DILATION[1] + moves[:, channel, i, j, 1]
        taps.append(bilinear(x[:, channel, None], y, across))
    columns = torch.cat(taps, dim=1) * (1 if mask is None else mask)
    return conv2d(columns, weight.flatten(1)[:, :, None, None], groups=2)


@pytest.mark.parametrize("spread", [1.5, 0])  # training starts from offsets of 0
def test_deformable_convolution(device, spread):
    x, offset, weight = doubles(2, 4, 7, 6), spread * doubles(2, 48, 4, 8), doubles(6, 2, 3, 2)
    expected = with_gradients(deformed, x, offset, weight)
    assert_close(
        with_gradients(lambda *all: ops.deform_conv2d(*all, *WINDOW, 2, 4), x, offset, weight), expected
    )
    only_weight = with_gradients(lambda weight: ops.deform_conv2d(x, offset, weight, *WINDOW, 2, 4), weight)
    assert_close(only_weight[1], expected[3])
    with pytest.raises(ValueError, match=r"offset must be \[2, 24, 4, 8\]"):
        ops.deform_conv2d(x, offset, weight, *WINDOW, 2, 2)


@pytest.mark.parametrize("size", [(4, 8), (9, 11)])  # DyHead passes the offsets of a finer level
@pytest.mark.parametrize("spread", [1.5, 0])
def test_modulated_deformable_convolution(device, spread, size):
    inputs = (
        doubles(2, 4, 7, 6),
        spread * doubles(2, 48, *size),
        doubles(2, 24, *size),
        doubles(6, 2, 3, 2),
        doubles(6),
    )

    def expected(x, offset, mask, weight, bias):
        offset, mask = (each.flatten(1)[:, : each.shape[1] * 32].view(2, -1, 4, 8) for each in (offset, mask))
        return deformed(x, offset, weight, mask) + bias[:, None, None]

    found = with_gradients(lambda *all: ops.modulated_deform_conv2d(*all, *WINDOW, 2, 4), *inputs)
    assert_close(found, with_gradients(expected, *inputs))


@pytest.mark.parametrize("layer", [ops.DeformConv2dPack, ops.ModulatedDeformConv2dPack])
def test_deformable_convolution_under_autocast(device, layer):
    layer, x = layer(4, 4, 3, padding=1), torch.randn(2, 4, 6, 6)
    with torch.autocast(device, torch.bfloat16):
        found = with_gradients(layer, x)
    assert found[0].dtype == torch.bfloat16
    assert_close(found, with_gradients(layer, x), atol=0.05, rtol=0.02, check_dtype=False)


def test_the_gradient_of_the_weight_is_scaled_and_added(device):
    x, offset, grad, none = doubles(1, 1, 4, 4), doubles(1, 2, 4, 4), doubles(1, 1, 4, 4), doubles(0)
    once, twice = doubles(1, 1, 1, 1).zero_(), doubles(1, 1, 1, 1).fill_(5)
    for total, scale in ((once, 1), (twice, 2)):
        _ext.deform_conv_backward_parameters(
            x, offset, grad, total, none, none, 1, 1, 1, 1, 0, 0, 1, 1, 1, 1, scale, 1
        )
    assert once.any()
    assert_close(twice, 5 + 2 * once)
