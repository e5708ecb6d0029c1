"""`rcnn compress`."""

import timeit
from argparse import Namespace
from pathlib import Path

import torch

from detector.cli.calibrate import calibrate
from detector.cli.outputs import check_not_input, model_output
from detector.devices import pick_device
from detector.errors import DetectorError
from detector.model.compress import compress
from detector.model.file import load_model, model_path, save_model
from detector.model.rcnn import RCNN
from detector.notes import say
from detector.text import table
from detector.training.run_folder import load_run


def run(args: Namespace) -> None:
    """Write the factored model, and print its size and its head's time beside the original's."""
    source = model_path(args.model)
    model = load_model(source, pick_device(args.device))
    check_not_input(model_path(args.out), source, "compress")
    out = model_output(args.out, args.overwrite)
    smaller = compress(model, args.ranks)
    if args.data:
        calibrate(smaller, args.data, args.encoding)
    elif model.config.thresholds:  # factoring shifts the scores
        try:
            settings = load_run(source.parent)[0].settings
            calibrate(smaller, Path(settings["data"]), settings.get("encoding", args.encoding))
        except DetectorError:
            say("with no held-out images at hand, the thresholds are kept; --data fits them anew")
    save_model(smaller, out)

    rois = model.config.test_proposals[1]
    print("wrote {} with ranks {} and {}".format(out, *smaller.config.head_ranks))
    rows = [["", "file size", "fc6 and fc7 parameters", f"head time, {rois} RoIs"]]
    for name, each, path in (("before", model, source), ("after", smaller, out)):
        count = sum(weight.numel() for weight in [*each.head.fc6.parameters(), *each.head.fc7.parameters()])
        size, seconds = path.stat().st_size, _head_seconds(each, rois)
        rows.append([name, f"{size / 1e6:.1f} MB", f"{count:,}", f"{seconds * 1e3:.1f} ms"])
    print(table(rows))


@torch.no_grad()
def _head_seconds(model: RCNN, rois: int) -> float:
    size = model.config.pool_size
    pooled = torch.rand(rois, model.trunk.channels, size, size, device=next(model.parameters()).device)
    # Reading a value back makes a GPU finish its work.
    return min(timeit.repeat(lambda: model.head(pooled)[0].sum().item(), number=1, repeat=7))
