"""`python -m tests.tooling.store NAME` adds a folder to `stored/`. Run it with the release's own roiops."""

import io
import sys
from functools import partial
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import torch
from torch.fx import symbolic_trace
from torch.utils._pytree import tree_leaves

import roiops
from roiops._samples import samples
from tests.tooling.models import WithVariants, inputs

STORED = Path(__file__).parent / "stored"


def save_small(save, program, file):
    """Compressed, and without TorchScript's copy of the sources, which holds this machine's paths."""
    save(program, whole := io.BytesIO())
    with ZipFile(whole) as source, ZipFile(file, "w", ZIP_DEFLATED) as target:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):
                target.writestr(name, source.read(name))


def store(folder):
    model, arguments = WithVariants(), inputs(height=8, width=10, boxes=12)
    folder.mkdir()
    torch.save((arguments, [leaf.detach() for leaf in tree_leaves(model(*arguments))]), folder / "values.pt")
    torch.save(model, folder / "module.pickle")
    torch.save(symbolic_trace(model), folder / "fx.pickle")
    save_small(torch.jit.save, torch.jit.script(model), folder / "scripted.jit")
    save_small(torch.jit.save, torch.jit.trace(model, arguments), folder / "traced.jit")
    program = torch.export.export(model, arguments)
    program.example_inputs = None
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    save_small(torch.export.save, program, folder / "exported.pt2")

    # Functions are pickled by name too, as in a `partial`, and so is what FX calls when `fmt` is an input.
    table = samples(count=8, channels=1)
    calls = [(partial(op), forms[0]) for op, forms in table.values()]
    calls += [(symbolic_trace(roiops.box_iou), table["box_iou"][1][1]), (roiops.base_anchors, ([32], [1, 2]))]
    torch.save([(op, given, op(*given)) for op, given in calls], folder / "calls.pt")


if __name__ == "__main__":
    store(STORED / sys.argv[1])
