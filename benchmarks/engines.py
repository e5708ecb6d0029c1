"""OpenVINO and onnxruntime as optional CPU peers.

Each op is a graph of one node, or one that torch exports. It is compiled once for fixed shapes, float32 and
torch's thread count. Inputs are read in place, and a result is a view of the engine's own buffer, which the
next call overwrites.

Both report usage and keep an identifier in the home folder by default, starting on import. `_load` is
therefore the only place that imports them.
"""

import functools
import importlib
import io
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.timing import Side
from benchmarks.work import ONNXRUNTIME, OPENVINO

_PACKAGES = {OPENVINO: ("openvino",), ONNXRUNTIME: ("onnxruntime", "onnx")}
_TELEMETRY_OFF = {"OPENVINO_TELEMETRY_OPTOUT": "1", "ORT_DISABLE_TELEMETRY": "1"}


@dataclass(frozen=True)
class Graph:
    """One op, as each engine spells it."""

    inputs: Sequence[Tensor]
    openvino: Callable[..., Any]  # given the operator set and a node for each input
    onnx_op: str | None  # None if ONNX has no such op
    onnx_attributes: dict[str, Any]
    constants: Sequence[np.ndarray] = ()  # further inputs of the ONNX node
    shape: Sequence[int] | None = None  # of a float32 result; None for NMS, whose result has no fixed shape
    opset: int = 16
    order: Sequence[str] = ()  # of the ONNX node's inputs, unless the constants come last


def versions() -> dict[str, str | None]:
    """None for an engine that is not installed."""
    return {
        name: metadata.version(packages[0]) if all(map(find_spec, packages)) else None
        for name, packages in _PACKAGES.items()
    }


def _load(module: str) -> Any:
    os.environ.update(_TELEMETRY_OFF)
    return importlib.import_module(module)


@functools.cache
def _openvino_core() -> Any:
    """Each core swaps in a signal stack of its own. If two are freed out of order, Ctrl-C crashes."""
    return _load("openvino").Core()


def _openvino(graph: Graph) -> Callable[[], np.ndarray]:
    ov = _load("openvino")
    arrays = [tensor.numpy() for tensor in graph.inputs]
    parameters = [ov.opset13.parameter(list(array.shape), array.dtype) for array in arrays]
    return _run_openvino(ov.Model([graph.openvino(ov.opset13, *parameters).output(0)], parameters), arrays)


def _run_openvino(model: Any, arrays: Sequence[np.ndarray]) -> Callable[[], np.ndarray]:
    ov = _load("openvino")
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,  # or it would pin the thread that the other sides run on
    }
    request = _openvino_core().compile_model(model, "CPU", settings).create_infer_request()
    for index, array in enumerate(arrays):
        request.set_input_tensor(index, ov.Tensor(array, shared_memory=True))

    def call(_keep_alive: Any = arrays) -> np.ndarray:
        return request.infer(share_outputs=True)[0]

    return call


def _onnxruntime(graph: Graph) -> Callable[[], np.ndarray]:
    onnx = _load("onnx")
    helper = onnx.helper
    arrays = {f"input{i}": tensor.numpy() for i, tensor in enumerate(graph.inputs)}
    constants = [
        onnx.numpy_helper.from_array(array, f"constant{i}") for i, array in enumerate(graph.constants)
    ]
    names = graph.order or [*arrays, *(constant.name for constant in constants)]
    node = helper.make_node(graph.onnx_op, names, ["out"], **graph.onnx_attributes)
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in arrays.items()
    ]
    body = helper.make_graph(
        [node], graph.onnx_op, inputs, [helper.make_empty_tensor_value_info("out")], constants
    )
    model = helper.make_model(body, opset_imports=[helper.make_opsetid("", graph.opset)], ir_version=9)
    return _run_onnxruntime(model.SerializeToString(), arrays, graph.shape)


def _run_onnxruntime(
    model: bytes, arrays: dict[str, np.ndarray], shape: Sequence[int] | None
) -> Callable[[], np.ndarray]:
    ort = _load("onnxruntime")
    options = ort.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    if shape is None:
        return lambda: session.run(None, arrays)[0]
    out, binding = np.empty(shape, np.float32), session.io_binding()
    for name, array in arrays.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("out", "cpu", 0, out.dtype, out.shape, out.ctypes.data)

    def call(_keep_alive: Any = arrays) -> np.ndarray:
        session.run_with_iobinding(binding)
        return out

    return call


def _side(call: Callable[[], np.ndarray], finish: Callable[[np.ndarray], Tensor] = torch.from_numpy) -> Side:
    return Side(lambda: finish(call()))


def _sides(graph: Graph, finish: Callable[[np.ndarray], Tensor] = torch.from_numpy) -> dict[str, Side]:
    compilers = {OPENVINO: _openvino, ONNXRUNTIME: _onnxruntime}
    names = [name for name, version in versions().items() if version and (graph.onnx_op or name == OPENVINO)]
    return {name: _side(compilers[name](graph), finish) for name in names}


def exported(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], shape: Sequence[int]
) -> dict[str, Side]:
    """Each engine on the ONNX graph of `function`, whose one result has `shape`."""
    if not find_spec("onnx"):
        return {}
    module, file = torch.nn.Module(), io.BytesIO()
    module.forward = function
    arrays = {f"input{i}": tensor.numpy() for i, tensor in enumerate(inputs)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the tracing exporter is deprecated, but far quicker
        names: dict[str, Any] = {"input_names": [*arrays], "output_names": ["out"]}
        torch.onnx.export(module, tuple(inputs), file, dynamo=False, **names)  # type: ignore[arg-type]
    compilers = {
        OPENVINO: lambda: _run_openvino(_openvino_core().read_model(file.getvalue()), [*arrays.values()]),
        ONNXRUNTIME: lambda: _run_onnxruntime(file.getvalue(), arrays, shape),
    }
    return {name: _side(compilers[name]()) for name, version in versions().items() if version}


def deform_conv2d(features: Tensor, weight: Tensor, offset: Tensor, mask: Tensor) -> dict[str, Side]:
    """With one group, keeping the map's size. The weight is a constant, as in a model."""
    pads, ones = [weight.shape[2] // 2] * 2, [1, 1]

    def openvino(ops: Any, features: Any, offset: Any, mask: Any) -> Any:
        filters = ops.constant(weight.numpy())
        return ops.deformable_convolution(
            features, offset, filters, ones, pads, pads, ones, mask, bilinear_interpolation_pad=True
        )

    shape = (len(features), len(weight), *features.shape[2:])
    order = ["input0", "constant0", "input1", "", "input2"]
    attributes = {"pads": pads * 2}
    return _sides(
        Graph(
            [features, offset, mask], openvino, "DeformConv", attributes, [weight.numpy()], shape, 19, order
        )
    )


def roi_pool(features: Tensor, rois: Tensor, bins: int, scale: float) -> dict[str, Side]:
    return _sides(
        Graph(
            [features, rois],
            lambda ops, *nodes: ops.roi_pooling(*nodes, [bins, bins], scale, "max"),
            "MaxRoiPool",
            {"pooled_shape": [bins, bins], "spatial_scale": scale},
            shape=(len(rois), features.shape[1], bins, bins),
        )
    )


def roi_align(features: Tensor, rois: Tensor, bins: int, scale: float, ratio: int) -> dict[str, Side]:
    return _sides(
        Graph(
            [features, rois[:, 1:].contiguous(), rois[:, 0].long()],
            lambda ops, *nodes: ops.roi_align(*nodes, bins, bins, ratio, scale, "avg", "asymmetric"),
            "RoiAlign",
            {
                "output_height": bins,
                "output_width": bins,
                "sampling_ratio": ratio,
                "spatial_scale": scale,
                "coordinate_transformation_mode": "output_half_pixel",
            },
            shape=(len(rois), features.shape[1], bins, bins),
        )
    )


def nms(boxes: Tensor, scores: Tensor, threshold: float) -> dict[str, Side]:
    """The engines take corners as (y, x), which gives the same overlaps."""
    constants = [np.array(len(boxes), np.int64), *np.array([threshold, np.finfo(np.float32).min], np.float32)]
    graph = Graph(
        [boxes[None], scores[None, None]],
        lambda ops, *nodes: ops.non_max_suppression(
            *nodes, *map(ops.constant, constants), sort_result_descending=False
        ),
        "NonMaxSuppression",
        {},
        [np.atleast_1d(constant) for constant in constants],
    )
    return _sides(graph, lambda rows: torch.from_numpy(rows[:, 2]))


def nms_rotated(boxes: Tensor, scores: Tensor, threshold: float) -> dict[str, Side]:
    """`boxes` are as OpenVINO takes them, in clockwise radians."""
    constants = [np.array(len(boxes), np.int64), *np.array([threshold, np.finfo(np.float32).min], np.float32)]
    graph = Graph(
        [boxes[None], scores[None, None]],
        lambda ops, *nodes: ops.nms_rotated(*nodes, *map(ops.constant, constants)),
        None,
        {},
    )
    return _sides(graph, lambda rows: torch.from_numpy(rows[:, 2]))
