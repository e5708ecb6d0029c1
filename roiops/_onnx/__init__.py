"""Each op as a graph of standard ONNX nodes, by family. The export of an op that has no form here fails."""

from roiops._onnx import boxes, deformable, nms, pooling  # noqa: F401 (importing them registers their forms)
