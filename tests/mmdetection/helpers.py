import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

needs_mmrotate = pytest.mark.skipif(
    os.environ.get("ROIOPS_MMCV") != "onedl", reason="no release of MMRotate accepts this MMDetection"
)


def shipped(package, path):
    """A config or a tool that comes with the package."""
    return Path(find_spec(package).origin).parent / ".mim" / path


def python(*arguments, first_on_path=None, **variables):
    """Runs a new process, and returns what it printed."""
    if first_on_path:
        variables["PYTHONPATH"] = f"{first_on_path}{os.pathsep}{os.environ['PYTHONPATH']}"
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **variables})
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def boxes_on_a_grid(count, field=64, longest=32):
    """Whole coordinates, so that IoUs tie and mmcv's shift of each class rounds nothing."""
    corners = torch.randint(field, (count, 2))
    return torch.cat([corners, corners + torch.randint(1, longest, (count, 2))], dim=1).float()


def rotated_boxes(count, field=64.0, longest=32.0):
    return torch.rand(count, 5) * torch.tensor([field, field, longest, longest, 7]) + torch.tensor(
        [0, 0, 1, 1, -3.5]
    )


def with_gradients(function, *inputs):
    """The result, and the gradients of a fixed weighting of it."""
    leaves = [each.detach().requires_grad_() for each in inputs]
    out = function(*leaves)
    weights = torch.arange(out.numel()).cos().view(out.shape).to(out.dtype)
    return out.detach(), *torch.autograd.grad(out, leaves, weights)


def doubles(*shape):
    return torch.randn(*shape, dtype=torch.float64)
