"""torch.export."""

import io

import pytest
import torch

from tests.ops.helpers import assert_same
from tests.tooling.models import FEW, FIRST, LATER, Everything, dynamic_shapes


@pytest.mark.parametrize("strict", [False, True])
def test_a_saved_program_serves_every_size(strict):
    model, file = Everything(), io.BytesIO()
    torch.export.save(torch.export.export(model, FIRST, dynamic_shapes=dynamic_shapes(), strict=strict), file)
    file.seek(0)
    loaded = torch.export.load(file).module()
    for arguments in [FIRST, *LATER, *FEW]:
        assert_same(loaded(*arguments), model(*arguments))
