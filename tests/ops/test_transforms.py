"""torch.func, and the vectorised forms of torch.autograd."""

import pytest
import torch
from torch.autograd.functional import hessian, jacobian
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

from roiops import reference
from roiops._runtime.transforms import each_tensor, tensors_in
from roiops._samples import results, samples
from tests.ops.helpers import assert_near, assert_same, moved, natively
from tests.ops.tables import CALLS, FUNCTIONS, each_function

SMALL = samples(count=8, channels=1)
each_with_gradient = pytest.mark.parametrize(
    "name",
    [
        name
        for name in FUNCTIONS
        for op, calls in [SMALL[name]]
        if len(results(op, calls[0])) > len(tensors_in(op(*calls[0])))
    ],
)


def of_a_gain(op, arguments):
    """`op` as a small function of three numbers, which mix into its first argument."""

    def function(gain):
        first = each_tensor(lambda x: x * gain[0] + x.sin() * gain[1] + gain[2], arguments[0])
        return op(first, *arguments[1:]).flatten()[::5][:24]

    return function


@natively
@each_with_gradient
def test_first_and_second_derivatives_by_every_route(each_device, name):
    op, (arguments, *_) = SMALL[name]
    arguments = each_tensor(lambda x: x.double(), arguments)
    gain = torch.tensor([1.1, 0.2, 0.3], dtype=torch.float64)
    plain, ours = of_a_gain(getattr(reference, name), arguments), of_a_gain(op, moved(arguments, each_device))
    first, second = jacobian(plain, gain), hessian(lambda gain: plain(gain).square().sum(), gain)
    gain = gain.to(each_device)
    assert first.any() and second.any()
    assert_near(jacobian(ours, gain, vectorize=True), first)
    assert_near(torch.func.jacrev(ours)(gain), first)
    assert_near(torch.func.vjp(ours, gain)[1](torch.ones_like(ours(gain)))[0], first.sum(0))
    assert_near(torch.func.grad(lambda gain: ours(gain).sum())(gain), first.sum(0))
    assert_near(torch.func.vmap(torch.func.jacrev(ours))(gain.expand(2, 3)), first.expand(2, -1, -1))
    assert_near(hessian(lambda gain: ours(gain).square().sum(), gain, vectorize=True), second)
    assert_near(torch.func.jacrev(torch.func.grad(lambda gain: ours(gain).square().sum()))(gain), second)


@each_with_gradient
def test_forward_mode_is_refused(name):
    op, (arguments, *_) = SMALL[name]
    with pytest.raises(NotImplementedError, match="no forward-mode"):
        torch.func.jacfwd(of_a_gain(op, arguments))(torch.ones(3))


@each_with_gradient
def test_checkpointing_changes_nothing(name):
    op, (arguments, *_) = SMALL[name]
    assert_same(
        results(lambda *some: checkpoint(op, *some, use_reentrant=False), arguments), results(op, arguments)
    )


@each_with_gradient
def test_boxes_or_points_that_change_before_the_backward_pass_are_noticed(name):
    op, (arguments, *_) = SMALL[name]
    first, *rest = moved(arguments, "cpu")
    out = op(each_tensor(torch.Tensor.requires_grad_, first), *rest)
    tensors_in(rest)[0].mul_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        out.sum().backward()


@natively
@each_function
def test_vmap_is_a_loop_over_any_argument(each_device, name):
    op, calls = CALLS[name]
    for arguments in moved(calls[:2], each_device):
        for position in [index for index, value in enumerate(arguments) if tensors_in(value)]:

            def call(value, arguments=arguments, position=position):
                outputs = tensors_in(op(*arguments[:position], value, *arguments[position + 1 :]))
                return outputs[0]

            pair = [arguments[position], each_tensor(lambda x: x.roll(1, 0), arguments[position])]
            expected = [call(value) for value in pair]
            if expected[0].shape != expected[1].shape:  # NMS kept another number
                pair, expected = pair[:1] * 2, expected[:1] * 2
            batch = tree_map(lambda *parts: torch.stack(parts, 1), *pair)
            assert_same(torch.func.vmap(call, in_dims=1)(batch), torch.stack(expected))
