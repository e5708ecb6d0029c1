"""What `--rotate` promises to keep."""

from itertools import product
from pathlib import Path
from types import SimpleNamespace

from tests import rotation

CPU = ["cpu-baseline", "cpu-avx2", "cpu-wide"]
EMULATED = ["emulated-h100", "emulated-reverse", "emulated-random"]
CASES = set(product(range(6), "abcde"))


class Item:
    def __init__(self, file, backend, size, letter):
        self.path, self.originalname = Path(file), "test_op"
        self.nodeid = f"{file}::test_op[{size}-{backend}-{letter}]"
        self.callspec = SimpleNamespace(params={"backend": backend, "size": size, "letter": letter})


def kept(backends, file="tests/ops/test_op.py"):
    items = [Item(file, backend, *case) for backend in backends for case in sorted(CASES)]
    dropped = rotation.left_out(items)
    return [tuple(item.callspec.params.values()) for item in items if item not in dropped]


def test_each_case_runs_on_each_kind_and_each_value_under_the_sanitizers():
    runs = kept([*CPU, *EMULATED])
    assert len(runs) < 3 * len(CASES)
    assert {backend for backend, *_ in runs} == {*CPU, *EMULATED}
    for kind in (CPU[:2], EMULATED[:2]):
        assert {(size, letter) for backend, size, letter in runs if backend in kind} == CASES
    for sanitized in rotation.SANITIZED:
        values = {value for backend, *case in runs if backend == sanitized for value in case}
        assert values == {value for case in CASES for value in case}


def test_a_gpu_and_an_only_thread_order_stay_whole():
    assert len(kept(["cuda", "cuda-blocks", "emulated-random"])) == 3 * len(CASES)


def test_the_cuda_tests_stay_whole_under_the_sanitizers(monkeypatch):
    monkeypatch.setattr(rotation.emulator, "SANITIZED", True)
    assert len(kept(EMULATED, "tests/ops/test_cuda_op.py")) == 3 * len(CASES)


def test_their_second_run_for_races_sees_each_value():
    runs = kept(EMULATED, "tests/ops/test_cuda_op.py")
    again = [case for backend, *case in runs if backend == "emulated-random"]
    assert len(again) < len(CASES) and len(runs) - len(again) == 2 * len(CASES)
    assert {value for case in again for value in case} == {value for case in CASES for value in case}
