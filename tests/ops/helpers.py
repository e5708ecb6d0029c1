"""Inputs and comparisons that the op tests share. Random inputs are made on the CPU, from a seed."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

from benchmarks.timing import threads
from tests import backends

NAN, INF = float("nan"), float("inf")
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint16, torch.uint64]
WORKING = [torch.float32, torch.float64]


def on(*kinds, fixture="backend"):
    """Narrows a back end fixture to some of "cpu", "emulated" and "cuda"."""
    names = backends.ALL if fixture == "backend" else backends.ONE_OF_EACH
    return pytest.mark.parametrize(fixture, [name for name in names if name.startswith(kinds)], indirect=True)


# For inputs that are too large to emulate, and for what Python settles before any kernel runs.
natively = on("cpu", "cuda", fixture="device_backend")


def each_dtype(dtypes, name="dtype"):
    return pytest.mark.parametrize(name, dtypes, ids=lambda dtype: str(dtype).removeprefix("torch."))


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def normal(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=seeded(seed)).to(dtype)


def whole_numbers(*shape, reach, seed=0, dtype=torch.float32):
    """From -reach to reach. They often tie, and their sums are exact in any order."""
    return torch.randint(-reach, reach + 1, shape, generator=seeded(seed)).to(dtype)


def random_boxes(count, field=100, sides=(2, 40), seed=0, dtype=torch.float32):
    draws = torch.rand(count, 4, generator=seeded(seed), dtype=torch.float64)
    corners = draws[:, :2] * field
    return torch.cat([corners, corners + sides[0] + draws[:, 2:] * (sides[1] - sides[0])], dim=1).to(dtype)


def in_a_row(count, step, side=10):
    """Squares that each lie `step` to the right of the last."""
    return torch.arange(count)[:, None] * torch.tensor([step, 0.0, step, 0]) + torch.tensor(
        [0, 0, side, side]
    )


def special_scores(*shape, seed=0):
    """Few values, so that most tie, and among them each that sorts in a way of its own."""
    pool = torch.tensor([NAN, -NAN, -INF, INF, -3, -0.0, 0, 1, 2])
    return pool[torch.randint(len(pool), shape, generator=seeded(seed))]


def spoiled(values, seed=0):
    """Boxes or deltas with one value in 20 made NaN or infinite, or 0, which may invert a box."""
    pool = values.new_tensor([NAN, INF, -INF, -0.0])
    draws = torch.randint(20 * len(pool), values.shape, generator=seeded(seed))
    return torch.where(draws < len(pool), pool[draws % len(pool)], values)


def random_rois(count, shape, side=None, seed=0):
    """RoIs in cells of a map of `shape`, in no order of image. Some reach over its edges."""
    images, _, height, width = shape
    draws = torch.rand(count, 5, generator=seeded(seed))
    extent = torch.tensor([width, height])
    centres, reach = draws[:, 1:3] * extent, draws[:, 3:] * (side or extent) / 2
    return torch.cat([(draws[:, :1] * images).floor(), centres - reach, centres + reach], dim=1)


def as_rotated(rois, degrees):
    """Upright RoIs as rotated ones."""
    low, high = rois[:, 1:3], rois[:, 3:]
    angles = torch.as_tensor(degrees).to(rois).expand(rois.shape[0])
    return torch.cat([rois[:, :1], (low + high) / 2, high - low, angles[:, None]], dim=1)


def misaligned(tensor):
    """The same values and strides, one element past an aligned address."""
    return tensor.new_empty(tensor.numel() + 1).as_strided(tensor.shape, tensor.stride(), 1).copy_(tensor)


def spaced(tensor):
    """The same values, with a gap after each."""
    return torch.stack([tensor, torch.full_like(tensor, 99)], dim=-1)[..., 0]


def channels_last(tensor):
    return tensor.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)


def _cropped(tensor, arrange, padding):
    """A view into a larger tensor, whose other elements would win any maximum."""
    view = arrange(torch.nn.functional.pad(tensor, padding, value=1000))
    for dim, before in zip((3, 2, 1), padding[::2], strict=False):
        view = view.narrow(dim, before, tensor.shape[dim])
    return view


# Each keeps the values of an [N, C, H, W] tensor. Apply it on the device: a transfer would undo some.
LAYOUTS = {
    "contiguous": torch.Tensor.contiguous,
    "channels_last": channels_last,
    "misaligned": misaligned,
    "misaligned_channels_last": lambda x: misaligned(channels_last(x)),
    "transposed": lambda x: x.mT.contiguous().mT,
    "images_last": lambda x: x.permute(1, 2, 3, 0).contiguous().permute(3, 0, 1, 2),
    "spaced": spaced,
    "cropped": lambda x: _cropped(x, torch.Tensor.contiguous, (1, 2, 2, 1)),
    "cropped_channels_last": lambda x: _cropped(x, channels_last, (1, 2, 2, 1, 8, 8)),
    "odd_pitch_channels_last": lambda x: _cropped(x, channels_last, (0, 0, 0, 0, 0, 1)),
}


def with_gradient(function, first, *rest, grad=None):
    """The output, and the gradient of `first` for an output gradient of `grad` or of small whole numbers."""
    first = first.detach().requires_grad_()
    out = function(first, *rest)
    grad = whole_numbers(*out.shape, reach=4, seed=1) if grad is None else grad
    return out.detach(), torch.autograd.grad(out, first, grad.to(out))[0]


def assert_same(found, expected):
    """Equal shapes, dtypes and values, on whichever devices. NaN equals NaN."""
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


def assert_near(found, expected, **tolerances):
    torch.testing.assert_close(found, expected, equal_nan=True, check_device=False, **tolerances)


def moved(values, device):
    """A copy of a tensor on `device`, or of each tensor in nested lists. Meta tensors stay as they are."""
    if isinstance(values, (list, tuple)):
        return type(values)(moved(value, device) for value in values)
    if not isinstance(values, torch.Tensor) or values.is_meta:
        return values
    return values.detach().to(device, copy=True).requires_grad_(values.requires_grad)


def assert_refuses(function, arguments, changes, error, message, device="cpu"):
    """`function` takes `arguments`, but not with `changes` made to them."""
    function(*moved(list(arguments.values()), device))
    with pytest.raises(error, match=message):
        function(*moved(list({**arguments, **changes}.values()), device))


def each_refusal(cases):
    return pytest.mark.parametrize(("changes", "error", "message"), cases, ids=[case[2] for case in cases])


def assert_threads_change_nothing(call):
    with threads(1):
        expected = call()
    for count in (2, 5):
        with threads(count):
            assert_same(call(), expected)
    with threads(2), ThreadPoolExecutor(3) as pool:
        for result in [pool.submit(call) for _ in range(3)]:
            assert_same(result.result(), expected)


@contextmanager
def allocations():
    """Yields a list that, afterwards, holds the size of each block that torch allocated on the CPU."""
    sizes = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        yield sizes
    events = run.profiler.kineto_results.events()
    sizes += [event.nbytes() for event in events if event.name() == "[memory]" and event.nbytes() > 0]


def require_gpu_memory(device, gigabytes):
    if device.type == "cuda":
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info(device)[0] < gigabytes * 2**30:
            pytest.skip(f"needs {gigabytes} GB of free GPU memory")
