"""The package ships its types, and the stubs describe the core."""

import ast
import re
from importlib.resources import files

import pytest

from roiops import _core

STUBS = ast.parse((files("roiops") / "_core.pyi").read_text()).body


def declared(statements):
    """Each public name, with a function's parameters."""
    names = {}
    for node in statements:
        if isinstance(node, ast.FunctionDef):
            names[node.name] = [
                each.arg for each in node.args.args + node.args.kwonlyargs if each.arg != "self"
            ]
        elif isinstance(node, ast.AnnAssign):
            names[node.target.id] = None
    return names


def found(module):
    """The same, from the signature that pybind11 puts first in each docstring."""
    return {
        name: re.findall(r"(\w+): ", value.__doc__.splitlines()[0]) if callable(value) else None
        for name, value in vars(module).items()
        if not name.startswith("_")
    }


def test_the_package_is_marked_as_typed():
    assert (files("roiops") / "py.typed").is_file()


def test_the_stubs_name_all_that_the_core_holds_besides_its_ops():
    ops = {
        name
        for name in found(_core)
        if re.match(rf"{name}\(\*, .*\) -> None", getattr(_core, name).__doc__ or "")
    }
    others = {name: parameters for name, parameters in found(_core).items() if name not in ops}
    assert declared(STUBS) == {**others, "__getattr__": ["name"]}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_stubs_match_each_device(device):
    if getattr(_core, device) is None:
        pytest.skip("built without CUDA")
    classes = {node.name: node.body for node in STUBS if isinstance(node, ast.ClassDef)}
    assert declared(classes[f"_{device.title()}"]) == found(getattr(_core, device))
