"""A Faster R-CNN as one ONNX graph of standard nodes, from a decoded image to its detections."""

import json
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from detector.errors import DetectorError
from detector.extras import install_command
from detector.model.rcnn import RCNN, FasterRCNN
from detector.predict.counting import chosen, merged, reaching, reported, within_limit
from detector.predict.crowds import Search
from detector.predict.export_input import Preprocessing
from detector.predict.inference import Scale

if TYPE_CHECKING:
    from onnx import ModelProto

OPSET = 18  # the first whose Resize can antialias
OUTPUTS = {
    "boxes": "float32 [N, 4], as x1, y1, x2, y2 in the input's pixels",
    "labels": "int64 [N], from 1: label i is classes[i - 1]",
    "scores": "float32 [N], best first: count those that reach thresholds[label - 1]",
}
NOT_DONE = (
    "It runs each image whole and at one scale: unlike `rcnn detect`, it cuts no tiles and tries no other "
    "scale. It does not decode, rotate by EXIF or fill in transparency."
)


class Graph(nn.Module):
    """`detect` for an image that needs no tiles.

    Two tensors have a shape that depends on values, which the network's code cannot be traced with. So each
    is an output, and comes in again as an input of any shape. `to_onnx` joins the ends.
    """

    def __init__(self, model: FasterRCNN, factor: float | None, max_proposals: int) -> None:
        super().__init__()
        self.model, self.max_proposals = model, max_proposals
        self.preprocessing = Preprocessing(model.config, factor)

    def forward(self, image: Tensor, batch: Tensor, further: Tensor) -> tuple[Tensor, ...]:
        """`OUTPUTS`, then the values for `batch` `[1, 3, h, w]` and the `further` proposals `[1, R, 4]`."""
        config = self.model.config
        resized, old, new = self.preprocessing(image, batch)
        search = Search(self.model, batch, new[None])
        found, rest = search.start(self.max_proposals)
        limits = {"max_detections": self.max_proposals, "score_threshold": search.just_unconfident}
        more = search.classify(further, new.new_full((1,), further.shape[1] - 1), **limits)
        found = merged([found, search.new(more, found)], config.detection_nms)
        found = within_limit(found, config, config.min_scores)
        # What is left and reaches its class's threshold is then just what `rcnn detect` counts.
        counted = reported(found, config.min_scores, config.cross_class_nms)
        found = chosen(found, counted | ~reaching(found, config.min_scores))
        boxes = found["boxes"] / new.flip(0).repeat(2) * old.flip(0).repeat(2)
        rest = torch.cat([rest, rest.new_zeros(1, 4)])[None]  # some nodes refuse an empty list
        return boxes, found["labels"], found["scores"], resized, rest


def to_onnx(model: RCNN, scale: Scale, max_proposals: int) -> "ModelProto":
    """Export a model that is on the CPU and in eval mode. Its metadata says how to use it.

    Args:
        scale: as `detect` takes it, but None stands for the way that training resized its images.
        max_proposals: the most regions of a crowded image that the head looks at.
    """
    if not isinstance(model, FasterRCNN):
        raise DetectorError(
            "a Fast R-CNN cannot be exported: its proposals come from selective search, which has no ONNX "
            "nodes; train a Faster R-CNN, without --method fast"
        )
    try:
        import onnxscript
    except ModuleNotFoundError as error:
        raise DetectorError(f"{error}; export needs it: {install_command('onnx')}") from error

    inputs = model.config.inputs
    scale = scale or (1.0 if inputs.fixed_scale else "fit")
    factor = None if isinstance(scale, str) else scale * (inputs.scale or 1.0)
    max_proposals = max(max_proposals, model.config.test_proposals[1])
    module, free = Graph(model, factor, max_proposals).eval(), torch.export.Dim.DYNAMIC
    image = torch.zeros(301, 403, 3, dtype=module.preprocessing.dtype)
    try:
        program: Any = torch.onnx.export(
            module,
            (image, torch.zeros(1, 3, 201, 299), torch.zeros(1, 50, 4)),
            dynamic_shapes=({0: free, 1: free, 2: free}, {2: free, 3: free}, {1: free}),
            output_names=[*OUTPUTS, "resized", "rest"],
            opset_version=OPSET,
            optimize=False,  # until the ends are joined
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise DetectorError(
            f"torch cannot export this {model.config.trunk} for any size: {reason}"
        ) from error

    graph = program.model.graph
    onnxscript.optimizer.remove_unused_nodes(program.model)
    for _ in range(2):
        graph.inputs.pop().replace_all_uses_with(graph.outputs.pop())
    graph.sort()
    onnxscript.optimizer.optimize(program.model)
    graph.inputs[0].shape = onnxscript.ir.Shape(["height", "width", "channels"])
    for output in graph.outputs:
        output.shape, output.doc_string = onnxscript.ir.Shape(["N", *output.shape[1:]]), OUTPUTS[output.name]
    for part in (graph, *graph.all_nodes(), *graph.inputs, *graph.outputs):
        part.metadata_props.clear()  # stack traces, with this machine's paths
    program.model.metadata_props.update(_metadata(module))
    return program.model_proto


def _metadata(module: Graph) -> dict[str, str]:
    config, factor = module.model.config, module.preprocessing.factor
    inputs, trunk = config.inputs, module.model.trunk
    dtype = "float32" if inputs.only_deep else "uint8"
    values = "the values that the file stores" if inputs.only_deep else "from 0 to 255"
    steps = {
        "levels": (inputs.levels or "each image's own") if inputs.only_deep else (0, 255),
        "resize": {"factor": factor}
        if factor
        else {"min_size": config.min_size, "max_size": config.max_size},
        "interpolation": "bilinear, antialiased",
        "mean": trunk.mean.flatten().tolist(),
        "std": trunk.std.flatten().tolist(),
    }
    limits = f"{NOT_DONE} It looks at up to {module.max_proposals} proposals in an image."
    if inputs.levels and not inputs.only_deep:
        limits += " Bring a deep image to 8 bits first, with {:g} as 0 and {:g} as 255.".format(
            *inputs.levels
        )
    return {
        "classes": json.dumps(config.classes),
        "thresholds": json.dumps(config.min_scores),
        "category_ids": json.dumps(config.category_ids),
        "input_dtype": dtype,
        "image": f"{dtype} [height, width, channels], upright, RGB or one grey channel, {values}",
        **OUTPUTS,
        "preprocessing": json.dumps(steps),
        "limits": limits,
    }
