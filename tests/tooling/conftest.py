import os

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads it on import


@pytest.fixture
def each_device(device_backend):
    return device_backend.device
