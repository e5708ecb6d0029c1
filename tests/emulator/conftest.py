import pytest

from tests import emulator


@pytest.fixture
def race_detector():
    if not emulator.controls().emulator_can_detect_races():
        pytest.skip("the race detector needs GCC, and a build without the sanitizers")
