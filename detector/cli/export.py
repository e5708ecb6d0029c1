"""`rcnn export`."""

import logging
import warnings
from argparse import Namespace

from detector.cli.outputs import Output
from detector.model.file import load_model
from detector.notes import say
from detector.predict.export import OUTPUTS, to_onnx
from detector.text import printable


def run(args: Namespace) -> None:
    """Write the ONNX file, and print what it takes, gives and leaves undone."""
    model, output = load_model(args.model), Output(args.out, "export", "--out")
    say("exporting")
    # The exporter talks of its own workings, which a user can do nothing about.
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            exported = to_onnx(model, args.scale, args.max_proposals)
    finally:
        logging.disable(logging.NOTSET)
    exported.doc_string = f"A Faster R-CNN, {output.mark} Its metadata says how to use it."
    output.write(exported.SerializeToString())

    notes = {entry.key: entry.value for entry in exported.metadata_props}
    print(printable(f"wrote {args.out}, {args.out.stat().st_size / 1e6:.1f} MB"))
    print(f"input   image: {notes['image']}")
    print(*(f"output  {name}: {text}" for name, text in OUTPUTS.items()), notes["limits"], sep="\n")
