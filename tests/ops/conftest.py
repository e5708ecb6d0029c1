import numpy as np
import pytest
import torch

from tests import backends


def pytest_collection_modifyitems(items):
    """The CPU has one backward kernel, so there `either_backward` needs only its stricter mode."""

    def repeats(item):
        on_cpu = backends.of_case(item).startswith("cpu")
        return on_cpu and item.callspec.params.get("either_backward") == "default"

    items[:] = [item for item in items if not repeats(item)]


@pytest.fixture
def device(backend):
    """Runs the test on every back end."""
    return backend.device


@pytest.fixture
def each_device(device_backend):
    """Runs the test on one back end of each kind."""
    return device_backend.device


@pytest.fixture
def cuda(device_backend):
    if device_backend.kind != "cuda":
        pytest.skip("needs a GPU")
    return device_backend.device


@pytest.fixture(params=["a", "b"])
def proposals(request, data_folder):
    """One image's real RPN output: boxes, scores, keep, rois_train and rois_test."""
    with np.load(data_folder / "rpn_proposals.npz") as arrays:
        return {key[2:]: torch.from_numpy(arrays[key]) for key in arrays if key[:2] == f"{request.param}_"}


@pytest.fixture(params=["default", "deterministic"])
def either_backward(request):
    """On CUDA these take different kernels. In deterministic mode torch also fills new tensors with NaN."""
    if request.param == "deterministic":
        request.getfixturevalue("deterministic")
