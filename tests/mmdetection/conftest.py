"""These tests need the real packages, which `make mmcv-check` installs and links."""

import os

import pytest
import torch

if not os.environ.get("ROIOPS_MMCV"):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(params=["cpu", *["cuda"] * torch.cuda.is_available()])
def device(request):
    """Tensors that a test makes are on it."""
    torch.manual_seed(0)
    with torch.device(request.param), torch.backends.cudnn.flags(allow_tf32=False):
        yield request.param
