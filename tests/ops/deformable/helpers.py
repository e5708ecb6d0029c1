"""Inputs and comparisons for both deformable ops."""

import torch

from tests.ops.helpers import assert_near, normal, seeded, whole_numbers

SHAPES = [(5, 7), (1, 3), (6, 2)]


def attention_inputs(shapes=SHAPES, points=(3, 2), images=2, queries=5, heads=2, channels=3, seed=0):
    """Value, locations and weights. `points` is `(L, P)` or `(K,)`. Some locations are off the map."""
    each = (images, queries, heads, *points)
    value = normal(images, sum(height * width for height, width in shapes), heads, channels, seed=seed)
    return [value, torch.rand(*each, 2, generator=seeded(seed + 1)) * 1.4 - 0.2, normal(*each, seed=seed + 2)]


def convolution_inputs(
    channels=4, outputs=4, size=(5, 6), kernel=(3, 3), pixels=None, groups=1, heads=1, images=2
):
    """Input, offset, weight, bias and mask. `pixels` is the output's size, and `heads` the offset groups."""
    taps, pixels = heads * kernel[0] * kernel[1], pixels or size
    weight = normal(outputs, channels // groups, *kernel, seed=2)
    return [
        normal(images, channels, *size),
        normal(images, 2 * taps, *pixels, seed=1) * 1.5,
        weight / weight[0].numel() ** 0.5,
        normal(outputs, seed=3),
        normal(images, taps, *pixels, seed=4),
    ]


def with_gradients(function, tensors, device="cpu", wanted=None):
    """The output, and the gradient of each tensor, or of those at the places `wanted`."""
    wanted = range(len(tensors)) if wanted is None else wanted
    leaves = [each.detach().to(device).requires_grad_(place in wanted) for place, each in enumerate(tensors)]
    out = function(*leaves)
    grad = whole_numbers(*out.shape, reach=4, seed=1).to(out)
    return [out.detach(), *torch.autograd.grad(out, [leaves[place] for place in wanted], grad)]


def assert_within_rounding(found, expected, dtype=None):
    """A sum's error follows the size of its terms. `dtype` is the coarsest one that it passes through."""
    for ours, plain in zip(found, expected, strict=True):
        eps = max(torch.finfo(each).eps for each in (plain.dtype, dtype or expected[0].dtype))
        largest = plain.nan_to_num(0, 0, 0).abs().max().item() if plain.numel() else 0
        assert_near(ours, plain, rtol=0, atol=largest * eps * (2 if eps > 1e-4 else 32))
