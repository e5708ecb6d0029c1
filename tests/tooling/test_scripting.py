"""Every public op and module compiles and traces under TorchScript, as torchvision's do."""

import io

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import roiops
from tests.ops.helpers import assert_same, natively
from tests.ops.tables import CALLS
from tests.tooling.models import FEW, FIRST, LATER, Everything

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")


@natively
@pytest.mark.parametrize("name", CALLS)
def test_scripted_equals_eager(each_device, name):
    eager, calls = CALLS[name]
    scripted = torch.jit.script(eager)
    for arguments in tree_map_only(torch.Tensor, lambda tensor: tensor.to(each_device), calls):
        assert_same(scripted(*arguments), eager(*arguments))


@pytest.mark.parametrize(
    "convert", [torch.jit.script, lambda model: torch.jit.trace(model, FIRST)], ids=["script", "trace"]
)
def test_a_saved_model_serves_every_size(convert):
    model, file = Everything(), io.BytesIO()
    torch.jit.save(convert(model), file)
    file.seek(0)
    loaded = torch.jit.load(file)
    for arguments in [FIRST, *LATER, *FEW]:
        assert_same(tree_leaves(loaded(*arguments)), tree_leaves(model(*arguments)))


def test_a_list_of_rotated_boxes_can_be_traced():
    def pool(features, *boxes):
        return roiops.roi_align_rotated(features, list(boxes), 2)

    features, boxes = CALLS["RoIAlignRotated"][1][1]
    assert_same(
        torch.jit.trace(pool, (features, *boxes))(features, *boxes[::-1]), pool(features, *boxes[::-1])
    )
