"""For the tests of every adapter: what became of each row's calls, and a user's changes to a library."""

import functools
import inspect
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import roiops
from roiops._adapters import EVERY, counting, known
from roiops._adapters.replacement import Function
from roiops._startup.roiops_report import COMPILED, NOT_REPLACED, SERVED


def rows(adapters=EVERY):
    return [row for adapter in adapters if adapter.library in sys.modules for row in adapter.table()]


class Outcomes:
    """The rows that have served a call, and those that have passed one on, each without its module."""

    def __init__(self):
        self.served, self.passed = set(), set()


@contextmanager
def outcomes(adapters=EVERY):
    before, found = counting.counts(), Outcomes()
    yield found
    names = {row.name for row in rows(adapters)}
    for name, outcome in counting.counts() - before:
        if name in names and outcome != COMPILED and not outcome.startswith(NOT_REPLACED):
            (found.served if outcome == SERVED else found.passed).add(name.rpartition(":")[2])


def names_in_tables(adapters):
    """Each row's function, and all that it absorbs."""
    names, waiting = set(), []
    for row in rows(adapters):
        if isinstance(row, Function) and row.module in sys.modules:
            calls = known.versions()[row.name][known.digest(row.find(sys.modules[row.module]))]
            names.add(row.name)
            waiting += [name for path, name in {**calls, **row.absorbs}.items() if path not in row.leaves]
    while waiting:
        if (name := waiting.pop()) not in names and name in known.versions():
            names.add(name)
            waiting += [each for calls in known.versions()[name].values() for each in calls.values()]
    return names


def places_run_by(call, packages):
    """Each `(owner, attribute)` in these packages that holds a function which `call` runs unpatched."""
    ran = set()
    call()
    sys.setprofile(lambda frame, event, _: ran.add(frame.f_code) if event == "call" else None)
    try:
        call()
    finally:
        sys.setprofile(None)
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(packages)]
    classes = {each for module in modules for each in vars(module).values() if inspect.isclass(each)}
    return [
        (owner, attribute)
        for owner in [
            *modules,
            *sorted((each for each in classes if each.__module__.startswith(packages)), key=str),
        ]
        for attribute, each in list(vars(owner).items())
        if inspect.isfunction(function := each.__func__ if type(each) is staticmethod else each)
        if inspect.unwrap(function).__code__ in ran and function.__module__.startswith(packages)
        if attribute not in ("__init__", "_log_api_usage_once", "_assert_has_ops", "_has_ops")
    ]


def name_at(owner, attribute):
    return known.name_of(inspect.unwrap(getattr(owner, attribute)))


def wrapper_calls(owner, attribute, call, patch=None):
    """How often a wrapper runs. `patch` is None, or says whether that comes "before" or "after" it."""
    original, calls = getattr(owner, attribute), []

    @functools.wraps(original)
    def wrapper(*arguments, **options):
        calls.append(attribute)
        return original(*arguments, **options)

    static = type(vars(owner)[attribute]) is staticmethod
    steps = [lambda: mock.patch.object(owner, attribute, staticmethod(wrapper) if static else wrapper)]
    steps = {None: steps, "before": [roiops.patch, *steps], "after": [*steps, roiops.patch]}[patch]
    with ExitStack() as stack:
        for step in steps:
            stack.enter_context(step())
        call()
    return len(calls)


def ignored_wrappers(places, call):
    """The places where a wrapper is called less often with the patch than without."""
    return [
        place
        for index, place in enumerate(places)
        if (usual := wrapper_calls(*place, call))
        if wrapper_calls(*place, call, ("before", "after")[index % 2]) < usual
    ]


@contextmanager
def edited(function, old, new, folder):
    """As if the function's file had been edited before it was imported."""
    source = Path(function.__code__.co_filename).read_text()
    assert old in inspect.getsource(function)
    (path := folder / "edited.py").write_text(source.replace(old, new))
    codes = known.nested_code(compile(path.read_text(), path, "exec", dont_inherit=True))
    before = function.__code__
    function.__code__ = next(each for each in codes if each.co_firstlineno == before.co_firstlineno)
    try:
        yield
    finally:
        function.__code__ = before
