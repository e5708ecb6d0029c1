"""Rotated and position-sensitive pooling under torch.compile, torch.export and ONNX."""

import pytest
import torch
from torch.export import Dim

import roiops
from tests.ops.helpers import INF, NAN, as_rotated, assert_near, assert_same, normal, random_rois
from tests.tooling.models import Calls
from tests.tooling.test_compile import fresh_compiler  # noqa: F401


def position_sensitive(features, rois):
    return [
        roiops.ps_roi_pool(features, rois, (2, 3), 0.5),
        roiops.ps_roi_align(features, rois, (3, 2), 0.5, 2),
        roiops.ps_roi_align(features, rois, (2, 3), 0.5),
    ]


def every_variant(features, rois):
    rotated = as_rotated(rois, 30.0)
    return [
        *position_sensitive(features, rois),
        roiops.roi_align_rotated(features, [rotated[:, 1:]], 2, 0.5),
        roiops.pyramid_roi_align_rotated([features, 2 * features], rotated, 2, [0.5, 0.25], 2, 16.0, 2),
    ]


def sample(count, height, width):
    return normal(2, 12, height, width), random_rois(count, (2, 1, 2 * height, 2 * width))


FIRST, LATER = sample(7, 9, 11), sample(4, 13, 8)
DYNAMIC = (({2: Dim.DYNAMIC, 3: Dim.DYNAMIC}, {0: Dim.DYNAMIC}),)


def test_one_compiled_graph_serves_every_size_forward_and_backward():
    def run(function, features, rois):
        features = features.clone().requires_grad_()
        outputs = function(features, rois)
        return outputs, torch.autograd.grad(outputs, features, [normal(*out.shape) for out in outputs])

    compiled = torch.compile(every_variant, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_near(run(compiled, *FIRST), run(every_variant, *FIRST))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_near(run(compiled, *LATER), run(every_variant, *LATER))


def test_an_exported_program_serves_every_size():
    program = torch.export.export(Calls(every_variant), FIRST, dynamic_shapes=DYNAMIC)
    assert_same(program.module()(*LATER), every_variant(*LATER))


def test_position_sensitive_pooling_becomes_standard_nodes():
    from tests.tooling.test_onnx import export_function  # which skips this test if ONNX is missing

    exported = export_function(position_sensitive, *FIRST, dynamic_shapes=DYNAMIC)
    odd = [
        [1, 1, 3, 13, 15],
        [0, -21, -13, 50, 47],
        [1, 99, 99, 120, 120],
        [0, 8, 8, 8, 8],
        [1, 13, 22, 4, 2],
    ]
    odd = torch.tensor([*odd, [0, NAN, 0, 9, 9], [0, 0, 0, INF, 9]])
    for arguments in (FIRST, LATER, (LATER[0], odd), (LATER[0], odd[:0])):
        assert_near(exported(*arguments), position_sensitive(*arguments))


def test_rotated_pooling_says_that_it_has_no_onnx_form():
    from tests.tooling.test_onnx import export_function

    with pytest.raises(torch.onnx.OnnxExporterError, match=r"roiops\.roi_align_rotated has no form"):
        export_function(
            lambda x, rois: roiops.roi_align_rotated(x, rois, 2), FIRST[0], as_rotated(FIRST[1], 30)
        )
