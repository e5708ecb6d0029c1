"""What users stored with a release still opens, and gives the values that it gave then.

Each folder of `stored/` is named after the commit that wrote its programs: see `store.py`. The values in both
were computed by 11e6708.
"""

import inspect
import io
import pickle
import subprocess
import sys

import pytest
import torch
from torch.utils._pytree import tree_leaves

import roiops
from roiops._pickles import new_module
from tests.ops.helpers import assert_near, assert_same
from tests.ops.tables import CALLS
from tests.tooling.store import STORED

pytestmark = [
    pytest.mark.skipif(torch.__version__ < "2.14", reason="torch 2.14 wrote the files"),
    pytest.mark.filterwarnings("ignore:.*torch.jit"),
]
LOADERS = {
    ".pickle": lambda file: torch.load(file, weights_only=False),
    ".jit": torch.jit.load,
    ".pt2": lambda file: torch.export.load(file).module(),
}


def each_file(*patterns):
    files = sorted(file for pattern in patterns for file in STORED.glob(f"*/{pattern}"))
    assert files
    return pytest.mark.parametrize("file", files, ids=lambda file: f"{file.parent.name}/{file.name}")


@each_file(*(f"*{suffix}" for suffix in LOADERS))
def test_a_program_gives_its_stored_values(file):
    arguments, expected = torch.load(file.with_name("values.pt"))
    assert_near(tree_leaves(LOADERS[file.suffix](file)(*arguments)), expected)


@each_file("calls.pt")
def test_pickled_functions_give_their_stored_values(file):
    for function, arguments, expected in torch.load(file, weights_only=False):
        assert_near(function(*arguments), expected)


def test_an_old_pickle_opens_before_roiops_is_imported():
    script = "import sys, torch; torch.load(sys.argv[1], weights_only=False)"
    subprocess.run([sys.executable, "-c", script, STORED / "11e6708" / "calls.pt"], check=True)


@pytest.mark.parametrize("name", CALLS)
def test_a_new_pickle_uses_the_public_name(name):
    op, (arguments, *_) = CALLS[name]
    data = pickle.dumps(op, protocol=0)
    assert f"roiops.{name}".encode() in data.replace(b"\n", b".")
    assert b"_ops" not in data
    assert_same(pickle.loads(data)(*arguments), op(*arguments))
    assert inspect.getsource(getattr(roiops, name)).startswith((f"def {name}(", f"class {name}("))


class Subclass(roiops.RoIPool):
    pass


def test_a_users_subclass_keeps_its_own_name():
    assert type(pickle.loads(pickle.dumps(Subclass(2, 0.5)))) is Subclass


def test_weights_only_loads_a_module_if_its_class_is_allowed():
    torch.save(roiops.RoIPool(2, 0.5), file := io.BytesIO())
    with pytest.raises(pickle.UnpicklingError, match="RoIPool"):
        torch.load(io.BytesIO(file.getvalue()))
    with torch.serialization.safe_globals([roiops.RoIPool]):
        assert torch.load(io.BytesIO(file.getvalue())).spatial_scale == 0.5


def test_weights_only_loads_an_old_module_if_its_path_is_allowed():
    old = b"\x80\x02croiops._roi_pool\nRoIPool\n)\x81."
    with torch.serialization.safe_globals([(roiops.RoIPool, "roiops._roi_pool.RoIPool")]):
        assert type(torch._weights_only_unpickler.load(io.BytesIO(old))) is roiops.RoIPool


@pytest.mark.parametrize("name", ["roiops.FromALaterRelease", "roiops.nms"])
def test_a_pickle_of_an_unknown_module_is_refused(name):
    with pytest.raises(ValueError, match=name):
        new_module(name)
