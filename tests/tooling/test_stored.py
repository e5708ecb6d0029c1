"""What users stored with a release still opens, and gives the values that it gave then.

Each folder of `stored/` is named after the commit that wrote its programs: see `store.py`. The values in both
were computed by 11e6708.
"""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.ops.helpers import assert_near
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
