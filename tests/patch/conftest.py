import pytest

from roiops._adapters import EVERY, Patch


@pytest.fixture(autouse=True)
def unpatched_afterwards():
    yield
    for adapter in EVERY:
        if isinstance(adapter.owner, Patch):
            adapter.owner.undo()
