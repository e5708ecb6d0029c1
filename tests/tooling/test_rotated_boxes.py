"""Rotated IoU and NMS under torch's compilers and exporters."""

import pytest
import torch
from torch.fx import symbolic_trace

import roiops
from roiops._samples import results
from tests.ops.helpers import assert_near, assert_same, normal
from tests.ops.rotated_boxes import corners_of, random_rotated
from tests.tooling.models import Calls

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")


class Model(torch.nn.Module):
    def forward(self, boxes, others, corners, scores):
        return (
            roiops.box_iou_rotated(boxes, others),
            roiops.box_iou_rotated(boxes, boxes + 1, paired=True, over="first"),
            roiops.box_iou(boxes, others, "cxcywhr"),
            roiops.box_iou(boxes, others, "xywhr"),
            roiops.box_iou(corners, corners + 1, "xyxyxyxy"),
            roiops.nms_rotated(boxes, scores, 0.2),
            roiops.batched_nms_rotated(boxes, scores, scores > 0, 0.2, 4),
        )


def inputs(count, others):
    boxes, others = random_rotated(count, 40).float(), random_rotated(others, 40, seed=1).float()
    return boxes, others, corners_of(boxes).flatten(1), normal(count)


def exported(model):
    count, others = torch.export.Dim("count"), torch.export.Dim("others")
    sizes = [{0: size} for size in (count, others, count, count)]
    return torch.export.export(model, inputs(9, 7), dynamic_shapes=sizes).module()


CONVERSIONS = {
    "compile": lambda model: torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager"),
    "export": exported,
    "script": torch.jit.script,
    "trace": lambda model: torch.jit.trace(model, inputs(9, 7)),
    "fx": symbolic_trace,
}


@pytest.mark.parametrize("how", CONVERSIONS)
def test_one_graph_serves_every_size_forward_and_backward(how):
    model = Model()
    converted = CONVERSIONS[how](model)
    assert_near(results(converted, inputs(9, 7)), results(model, inputs(9, 7)))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_near(results(converted, inputs(30, 41)), results(model, inputs(30, 41)))


def test_the_format_may_be_an_input_of_an_fx_graph():
    traced, boxes = symbolic_trace(roiops.box_iou), inputs(9, 7)[0]
    for some, fmt in ((boxes, "xywhr"), (boxes[:, :4], "xywh")):
        assert_same(traced(some, some, fmt), roiops.box_iou(some, some, fmt))


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("box_iou_rotated", lambda boxes: roiops.box_iou(boxes, boxes, "cxcywhr")),
        ("nms_rotated", lambda boxes: roiops.nms_rotated(boxes, boxes[:, 0], 0.5)),
    ],
)
def test_onnx_export_names_the_op_that_it_cannot_say(name, call):
    pytest.importorskip("onnxscript")
    with pytest.raises(torch.onnx.OnnxExporterError, match=f"roiops.{name} has no form in standard ONNX"):
        torch.onnx.export(Calls(call).eval(), inputs(9, 7)[:1], verbose=False)
