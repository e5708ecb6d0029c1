"""`enable_grad` inside `inference_mode` records nothing, as with torch's own ops."""

import pytest
import torch

from roiops._runtime.transforms import each_tensor, tensors_in
from tests.ops.helpers import assert_same, moved
from tests.ops.tables import CALLS, each_public_op


@each_public_op
@pytest.mark.parametrize("made_inside", [False, True])
def test_enable_grad_changes_nothing(each_device, name, made_inside):
    op, calls = CALLS[name]
    for sample in calls:
        with torch.inference_mode(made_inside):
            arguments = each_tensor(
                lambda x: moved(x, each_device).requires_grad_(x.is_floating_point()), sample
            )
        with torch.inference_mode():
            expected = op(*arguments)
            with torch.enable_grad():
                found, of_torch = op(*arguments), tensors_in(arguments)[0] * 2
        assert {output.requires_grad for output in tensors_in(found)} == {of_torch.requires_grad} == {False}
        assert_same(found, expected)
