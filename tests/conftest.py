import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests import backends, rotation

# Full garbage collections go through all of torch's objects, and by default take a tenth of a run.
gc.set_threshold(*gc.get_threshold()[:2], 1000)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[
        HealthCheck.function_scoped_fixture,
        HealthCheck.too_slow,
        HealthCheck.differing_executors,
    ],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--backends",
        help=f"only tests on these comma-separated back ends, or prefixes: {', '.join(backends.ALL)}",
    )
    parser.addoption(
        "--sanitizers",
        choices=["only", "except"],
        help="only the cases that `make sanitize` runs, or the rest and the emulated ones of test_cuda*.py",
    )
    parser.addoption(
        "--rotate", action="store_true", help="share each op test's cases out among the back ends, as CI does"
    )


def _is_sanitized(item):
    if "past_2_to_the_31" in item.name:  # an overflow shows in their values, and ASan is slow on gigabytes
        return False
    tests_kernels = item.nodeid.startswith(("tests/ops/", "tests/emulator/"))
    return tests_kernels and backends.of_case(item) in rotation.SANITIZED


def _is_chosen(item, options):
    if options.backends and not backends.of_case(item).startswith(tuple(options.backends.split(","))):
        return False
    if options.sanitizers == "except" and rotation.runs_again_for_races(item):
        return True
    return not options.sanitizers or _is_sanitized(item) == (options.sanitizers == "only")


def pytest_collection_modifyitems(config, items):
    dropped = rotation.left_out(items) if config.option.rotate else set()
    dropped |= {item for item in items if not _is_chosen(item, config.option)}
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


def pytest_collection_finish():
    gc.freeze()  # so that the collections which tests ask for skip the modules and the tests themselves


@pytest.fixture(params=backends.ALL)
def backend(request):
    """Every CPU instruction set, each setting of the emulator, and CUDA. Use `backend.device`."""
    with backends.use(request.param) as chosen:
        yield chosen


@pytest.fixture(params=backends.ONE_OF_EACH)
def device_backend(request):
    """One CPU instruction set, one thread order and CUDA: for slow tests and those of the Python layer."""
    with backends.use(request.param) as chosen:
        yield chosen


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="session")
def data_folder():
    if not os.environ.get("ROIOPS_DATA"):
        pytest.skip("ROIOPS_DATA does not name a folder of real data")
    return Path(os.environ["ROIOPS_DATA"])
