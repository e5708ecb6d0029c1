"""torch.onnx.export, checked by running the file in onnxruntime.

Exports are slow, so the tests share out the opsets, and only the first has dynamic sizes.
"""

import subprocess
import sys

import pytest
import torch
from torch.utils._pytree import tree_leaves

import roiops
from tests.ops.helpers import (
    INF,
    NAN,
    assert_near,
    assert_same,
    normal,
    random_boxes,
    special_scores,
    spoiled,
    whole_numbers,
)
from tests.tooling.models import FEW, FIRST, LATER, STAGES, Calls, Everything, dynamic_shapes

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")


class Exported:
    def __init__(self, model, arguments=(), opset=18, **options):
        proto = torch.onnx.export(model, arguments, verbose=False, opset_version=opset, **options).model_proto
        onnx.checker.check_model(proto, full_check=True)
        assert {entry.domain: entry.version for entry in proto.opset_import} == {"": opset}
        self.nodes = {node.op_type for node in proto.graph.node}
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(
            proto.SerializeToString(), settings, providers=["CPUExecutionProvider"]
        )

    def __call__(self, *arguments):
        feed = {x.name: value.numpy() for x, value in zip(self.session.get_inputs(), arguments, strict=True)}
        return [torch.from_numpy(output) for output in self.session.run(None, feed)]


def export_function(function, *arguments, **options):
    return Exported(Calls(function).eval(), arguments, **options)


def test_every_op_becomes_standard_nodes_that_serve_every_size():
    model = Everything().eval()
    exported = Exported(model, FIRST, dynamic_shapes=dynamic_shapes())
    assert exported.nodes >= {"RoiAlign", "MaxRoiPool", "NonMaxSuppression"}
    for arguments in [FIRST, *LATER, *FEW]:
        assert_near(exported(*arguments), tree_leaves(model(*arguments)), rtol=1e-5, atol=1e-4)
    *pooling, boxes, _, _, classes, deltas = LATER[0]
    for seed in range(8):
        odd = [
            spoiled(boxes.round(), seed),
            spoiled(boxes[:9].round(), seed + 1),
            special_scores(40, seed=seed),
        ]
        arguments = [*pooling, *odd, classes, spoiled(deltas / 4, seed)]
        assert_near(
            exported(*arguments)[STAGES], tree_leaves(model(*arguments))[STAGES], rtol=1e-5, atol=1e-4
        )


def test_pasted_masks_serve_any_number_of_boxes():
    def paste(masks, boxes):
        return roiops.paste_masks(masks, boxes, (31, 45))

    count = {0: torch.export.Dim("count")}
    exported = export_function(paste, normal(3, 1, 6, 6), random_boxes(3), dynamic_shapes=((count, count),))
    for rows in (0, 40):
        arguments = normal(rows, 1, 6, 6), spoiled(random_boxes(rows, 50, (-3, 30)) - 9)
        assert_near(exported(*arguments), [paste(*arguments)])


def detect(features, boxes, scores):
    return roiops.roi_pool(features, [boxes[roiops.nms(boxes, scores, 0.3)]], 2, 0.25)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_converts_and_still_runs(strict):
    arguments = (FIRST[0], FIRST[3], FIRST[5])
    program = torch.export.export(Calls(detect), arguments, strict=strict)
    assert_same(Exported(program)(*arguments)[0], detect(*arguments))
    assert_same(program.module()(*arguments), detect(*arguments))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_the_legacy_exporter_refuses(tmp_path):
    with pytest.raises(torch.onnx.errors.UnsupportedOperatorError, match="roiops::nms"):
        torch.onnx.export(Calls(detect), (FIRST[0], FIRST[3], FIRST[5]), tmp_path / "a.onnx", dynamo=False)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda boxes: roiops.nms(boxes, boxes[:, 0], -0.5), "iou_threshold must be"),
        (lambda boxes: roiops.roi_align(boxes[None, None], [boxes], 2, 0.0), "spatial_scale must be"),
    ],
)
def test_bad_settings_are_refused(function, message):
    with pytest.raises(torch.onnx.OnnxExporterError, match=message):
        export_function(function, FIRST[3])


def test_importing_needs_no_onnx():
    code = "import sys, roiops; assert not {'onnx', 'onnxscript', 'onnxruntime'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def suppress(boxes, scores, classes):
    return [
        roiops.nms(boxes, scores, 0.3),
        roiops.batched_nms(boxes, scores, classes, 0.0),
        roiops.batched_nms(boxes, scores, classes, 0.3, 11),
        roiops.nms(boxes, scores, 2.0),
        roiops.nms(boxes, scores, 0.3, 0),
    ]


@pytest.mark.parametrize(
    ("opset", "box_dtype", "scores", "classes"),
    [
        (
            18,
            torch.float32,
            torch.tensor([NAN, -INF, INF, -3, -0.0, 0, 1]),
            torch.tensor([-5, 0, 2**62, 2**62 + 1]),
        ),
        (
            19,
            torch.float16,
            torch.tensor([1, 1 + 1e-12, -1e300], dtype=torch.float64),
            torch.tensor([NAN, -0.0, 0, 0.5, INF]),
        ),
        (20, torch.int32, torch.tensor([2**60, 2**60 + 1, -1]), torch.tensor([0, 255], dtype=torch.uint8)),
    ],
    ids=["special_scores", "float_classes", "integers"],
)
def test_nms_keeps_its_contract(opset, box_dtype, scores, classes):
    def drawn(seed, count=1001):
        torch.manual_seed(seed)
        boxes = random_boxes(count, field=150, seed=seed).round() - 100
        boxes[1::7] = boxes[1::7].roll(2, dims=1)  # inverted
        boxes[2::11, 2] = boxes[2::11, 0]  # empty
        if box_dtype.is_floating_point:
            boxes[3::13, 0], boxes[4::17, 3], boxes[5::19, 2] = NAN, INF, 60000
        boxes[-2:] = torch.tensor([[500, 0, 510, 10], [500, 0, 510, 3]])  # their IoU is the threshold
        return boxes.to(box_dtype), *(pool[torch.randint(len(pool), (count,))] for pool in (scores, classes))

    exported = export_function(suppress, *drawn(0), opset=opset)
    for seed in range(5):
        assert_same(exported(*drawn(seed)), suppress(*drawn(seed)))


def test_each_image_of_a_batch_gets_its_own_row():
    def stage(boxes, scores):
        return roiops.padded_nms(boxes, scores, 0.3, 8)

    arguments = (random_boxes(18, field=20).view(2, 9, 4), normal(2, 9))
    assert_same(export_function(stage, *arguments, opset=20)(*arguments), stage(*arguments))


def test_select_detections_keeps_its_contract_at_every_size():
    def stage(boxes, scores):
        return [
            *roiops.select_detections(boxes, scores, 0.3, 0.0, 8),
            *roiops.select_detections(boxes[:, :, 0].half(), scores.double(), 0.1, None, 30),
        ]

    def drawn(rows, columns, seed=0):
        boxes = random_boxes(2 * rows * columns, field=20, seed=seed).round().view(2, rows, columns, 4)
        return spoiled(boxes, seed), special_scores(2, rows, columns, seed=seed)

    free = {1: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC}
    exported = export_function(stage, *drawn(9, 3), dynamic_shapes=((free, free),))
    none_pass = (drawn(4, 2)[0], torch.zeros(2, 4, 2))
    for arguments in [drawn(9, 3), drawn(40, 7, 1), drawn(1, 1, 2), drawn(0, 3), none_pass]:
        assert_same(exported(*arguments), stage(*arguments))


def test_a_fixed_shape_stage_refuses_a_dynamic_batch():
    def suppress_each(boxes):
        return roiops.padded_nms(boxes, boxes[..., 0], 0.5, 3)

    with pytest.raises(torch.onnx.OnnxExporterError, match="padded_nms needs a fixed batch size"):
        export_function(suppress_each, normal(2, 5, 4), dynamic_shapes=(({0: torch.export.Dim.DYNAMIC},),))


def pool(features, rois):
    return [
        roiops.roi_pool(features, rois, 2, 0.3),
        roiops.roi_align(features, rois, (2, 3), 0.3),
        roiops.roi_align(features, rois, 2, 0.3, -1, True),
        roiops.roi_align(features, rois, 2, 0.3, 2, True),
        roiops.pyramid_roi_align([features, features[..., ::2, ::2]], rois, 2, [0.25, 0.125], 2, False, 32.0),
    ]


@pytest.mark.parametrize(("opset", "dtype"), [(19, torch.float16), (20, torch.float64)], ids=str)
def test_pooling_keeps_its_contract(opset, dtype):
    features = whole_numbers(2, 3, 9, 11, reach=50, dtype=dtype)
    rois = torch.tensor(
        [
            [1, 3, 4, 19, 20],  # right on the boundary between levels
            [0, -21, -13, 50, 47],
            [1, 200, 200, 230, 230],
            [0, 8, 8, 8, 8],
            [1, 28, 22, 4, 2],
            [1, 28, 2, 4, 22],
            [0, NAN, 0, 9, 9],
            [0, 0, 0, INF, 9],
        ]
    )
    assert_near(export_function(pool, features, rois, opset=opset)(features, rois), pool(features, rois))


def measure(boxes, deltas):
    return [
        roiops.box_iou(boxes, boxes),
        roiops.decode_boxes(deltas, boxes, (10.0, 10.0, 5.0, 0.3)),
        roiops.encode_boxes(deltas.abs().cumsum(2), boxes),
    ]


@pytest.mark.parametrize(("opset", "dtype"), [(19, torch.float64), (20, torch.float16)], ids=str)
def test_box_ops_keep_their_contracts(opset, dtype):
    odd = torch.tensor([[5, 5, 5, 5], [20, 20, 0, 0], [0, 0, NAN, 9], [0, 0, INF, 9]])
    arguments = (torch.cat([random_boxes(5, field=20), odd]).to(dtype), normal(9, 2, 4, dtype=dtype) * 9)
    exported = export_function(measure, *arguments, opset=opset)
    assert_near(exported(*arguments), measure(*arguments))


def test_max_pooling_has_exact_bins_at_every_extent():
    def pooled(features, rois):
        return [roiops.roi_pool(features, rois, size) for size in ((2, 7), (28, 3))]

    features = torch.rand(2, 3, 70, 130, generator=torch.Generator().manual_seed(0))
    starts = (0, -2.5, 0.49999997, 3.5)
    rois = torch.tensor([[end % 2, start, start, end, end / 2] for start in starts for end in range(-4, 140)])
    assert_same(export_function(pooled, features, rois)(features, rois), pooled(features, rois))


def test_where_onnxruntime_differs():
    def both(features, rois):
        return [roiops.roi_pool(features, rois, (1, 7)), roiops.roi_align(features, rois, (1, 7))]

    row = torch.arange(64.0).expand(1, 1, 2, 64).contiguous()
    rois = torch.tensor([[0.0, 0, 0, 56, 0], [0, 30, -9, 40, 1]])
    exported = export_function(both, row, rois)

    def compared(features, op, *place):
        return [float(run(features, rois)[op][place]) for run in (both, exported)]

    first_is_nan = torch.where(row == 0, NAN, row)
    assert_same(compared(first_is_nan, 0, 0, 0, 0, 0), [NAN, 8.0])
    assert compared(row - INF, 0, 0, 0, 0, 0) == [-INF, torch.finfo().min]
    ours, theirs = compared(first_is_nan, 1, 1, 0, 0, 0)  # samples off the map read cell (0, 0)
    assert ours > 0 and theirs != theirs
    assert_same(exported(row, rois + torch.tensor([0.9, 0, 0, 0, 0])), exported(row, rois))
    with pytest.raises(Exception, match="batch"):
        exported(row, rois + torch.tensor([1, 0, 0, 0, 0]))
