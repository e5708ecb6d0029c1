"""What holds for every op in `torch.ops.roiops`."""

from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

import roiops
from roiops import reference
from roiops._runtime import native
from roiops._runtime.transforms import tensors_in
from roiops._samples import results
from tests import emulator
from tests.ops.helpers import assert_near, assert_same, misaligned, moved, natively, on, spaced
from tests.ops.tables import (
    CALLS,
    SAMPLES,
    each_fixed_shape_stage,
    each_function,
    each_registered_op,
    run_sample,
)


def test_every_op_has_samples():
    assert set(CALLS) == {name for name in roiops.__all__ if not name.startswith("patch")} - {"base_anchors"}
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("roiops::")]
    assert {name.removeprefix("roiops::") for name in names} == set(SAMPLES)


@each_function
def test_outputs_and_gradients_are_those_of_the_reference(device, name):
    op, calls = CALLS[name]
    for arguments in calls:
        assert_near(results(op, moved(arguments, device)), results(getattr(reference, name), arguments))


@each_function
@pytest.mark.parametrize(
    "form",
    [lambda x: (-x)._neg_view(), lambda x: torch._efficientzerotensor(x.shape, dtype=x.dtype), lambda x: x],
    ids=["negated", "lazy zeros", "plain"],
)
def test_the_way_around_the_dispatcher_changes_nothing(name, form):
    op, ((first, *rest), *_) = CALLS[name]
    first = tree_map_only(torch.Tensor, form, first)
    found = op(first, *rest)
    with torch.autograd.profiler.profile() as profile:
        assert_same(found, op(first, *rest))
    assert f"roiops::{name}" in {event.name for event in profile.function_events}


@each_function
def test_function_modes_see_each_op(name):
    class Watcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            seen.append(function)
            return function(*arguments, **(options or {}))

    seen, (op, (arguments, *_)) = [], CALLS[name]
    with Watcher():
        op(*arguments)
    assert getattr(torch.ops.roiops, name) in seen


@each_registered_op
def test_opcheck(device_backend, name):
    # Tracing takes the same route whatever the kernel, so the emulator's module needs only the quick checks.
    repeated = device_backend.kind == "emulated" or emulator.SANITIZED
    quick = {"test_utils": ("test_schema", "test_faketensor")} if repeated else {}
    # These ops' own gradients are the reference's. Tracing those is slow, and no compiler asks for it.
    differentiated = name not in ("ms_deform_attn_backward", "deform_conv2d_backward")
    for arguments in SAMPLES[name]:
        op = getattr(torch.ops.roiops, name).default
        first, *rest = moved(arguments, device_backend.device)
        first = tree_map_only(
            torch.Tensor, lambda x: x.requires_grad_(differentiated and x.is_floating_point()), first
        )
        assert set(torch.library.opcheck(op, (first, *rest), **quick).values()) == {"SUCCESS"}


@each_fixed_shape_stage
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_shapes_are_known_without_data(name, device):
    for sample in SAMPLES[name]:
        with FakeTensorMode():  # with no shape environment, a size that depends on the data would raise
            fakes = tree_map_only(
                torch.Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype, device=device), sample
            )
            found = tree_leaves(getattr(roiops, name)(*fakes))
        expected = [(x.shape, x.stride(), x.dtype, device) for x in run_sample(name, sample)]
        assert [(x.shape, x.stride(), x.dtype, x.device.type) for x in found] == expected


@each_registered_op
@pytest.mark.parametrize(
    "view", [spaced, misaligned, lambda x: (-x)._neg_view()], ids=["spaced", "offset", "negated"]
)
def test_every_tensor_may_be_a_view(each_device, deterministic, name, view):
    arguments = moved(SAMPLES[name][0], each_device)
    assert_same(run_sample(name, tree_map_only(torch.Tensor, view, arguments)), run_sample(name, arguments))


@each_registered_op
def test_arguments_are_left_alone_and_results_stay_on_their_device(each_device, name):
    for sample in SAMPLES[name]:
        arguments = moved(sample, each_device)
        assert {output.device for output in run_sample(name, arguments)} == {each_device}
        assert_same(tensors_in(arguments), tensors_in(sample))


@each_registered_op
def test_no_result_depends_on_an_earlier_call_or_on_fresh_memory(each_device, name, request):
    first = [run_sample(name, moved(sample, each_device)) for sample in SAMPLES[name]]
    request.getfixturevalue("deterministic")  # torch now fills new tensors with NaN or the largest integer
    second = [run_sample(name, moved(sample, each_device)) for sample in reversed(SAMPLES[name])]
    assert_near(second[::-1], first)


@natively
@each_registered_op
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_changes_nothing(each_device, deterministic, name, dtype):
    for sample in SAMPLES[name]:
        with torch.autocast(each_device.type, dtype):
            found = run_sample(name, moved(sample, each_device))
        assert_same(found, run_sample(name, moved(sample, each_device)))


@each_registered_op
def test_inference_mode(each_device, either_backward, name):
    expected = run_sample(name, moved(SAMPLES[name][0], each_device))
    with torch.inference_mode():
        found = run_sample(name, moved(SAMPLES[name][0], each_device))
    adds_in_any_order = name.endswith("_backward") and not torch.are_deterministic_algorithms_enabled()
    (assert_near if adds_in_any_order else assert_same)(found, expected[: len(found)])


@each_registered_op
def test_default_dtype_and_device_change_nothing(each_device, deterministic, name):
    arguments = moved(SAMPLES[name][0], each_device)
    expected = run_sample(name, arguments)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            found = run_sample(name, arguments)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same(found, expected)


@natively
@each_registered_op
@pytest.mark.parametrize("missing", [1, 2**30], ids=["last_byte", "all"])
def test_a_tensor_that_outgrows_its_storage_is_refused(each_device, name, missing):
    for position, leaf in enumerate(tree_leaves(SAMPLES[name][0])):
        if isinstance(leaf, torch.Tensor):
            arguments = moved(SAMPLES[name][0], each_device)
            tree_leaves(arguments)[position].untyped_storage().resize_(max(leaf.nbytes - missing, 0))
            with pytest.raises(ValueError, match="storage"):
                run_sample(name, arguments)


@natively
@each_function
def test_a_freed_tensor_is_refused_before_torch_touches_it(each_device, name):
    op, calls = CALLS[name]
    for sample in calls:
        for position, leaf in enumerate(tree_leaves(sample)):
            if isinstance(leaf, torch.Tensor):
                arguments = moved(sample, each_device)
                tree_leaves(arguments)[position].untyped_storage().resize_(0)
                with pytest.raises(ValueError, match="storage"):
                    op(*arguments)


@on("cpu", fixture="device_backend")
def test_other_devices_are_refused(device_backend):
    tensor = mock.Mock(is_cpu=False, is_cuda=False, device=torch.device("mps"))
    with pytest.raises(ValueError, match=r"CPU or on CUDA.*mps"):
        native.device_guard(tensor)
