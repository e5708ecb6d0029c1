"""`rcnn train`."""

import os
import shlex
from argparse import Namespace
from collections import Counter
from contextlib import ExitStack, nullcontext

from detector.cli.outputs import check_free, check_not_input
from detector.data import Dataset
from detector.errors import DetectorError
from detector.evaluate.validator import Validator
from detector.migrations.runs import run_version
from detector.model.file import MODEL_NAME, model_path, save_model
from detector.model.rcnn import RCNN
from detector.notes import say
from detector.training.config import TrainConfig
from detector.training.loop import train
from detector.training.loss_log import LOG_NAME, PLOT_NAME, SCORES_NAME, plot_logs
from detector.training.probing import fit_probe
from detector.training.processes import joined, place
from detector.training.run_folder import CHECKPOINT_NAME, claimed
from detector.training.setup import OPTIONS, Setup, resume_run, start_run
from detector.training.validation import affordable_part

FILES = (MODEL_NAME, CHECKPOINT_NAME, LOG_NAME, SCORES_NAME, PLOT_NAME)


def run(args: Namespace) -> None:
    """Claim the run's folder, and start or resume the run. After Ctrl-C, say how to go on."""
    options = {name: value for name in OPTIONS if (value := getattr(args, name)) is not None}
    if args.init:
        options["init"] = str(model_path(args.init).resolve())
    with joined(args.device) as device, ExitStack() as locks:
        lock = claimed(args.out) if place()[0] == 0 else nullcontext()
        if args.resume and (args.out / CHECKPOINT_NAME).exists():
            locks.enter_context(lock)
            setup = resume_run(args.out, args.data, options)
        else:
            _check_start(args)
            if args.resume:
                say(f"{args.out} has no checkpoint yet, so the run starts from its first step")
            setup = start_run(args.out, args.data, options)
            locks.enter_context(lock)
            _check_start(args)  # another run may have come and gone while the data was read
        try:
            _describe(setup.dataset, setup.model.to(device), setup.schedule)
            _complete(setup)
        except KeyboardInterrupt:
            if setup.run.step:
                say(f"step {setup.run.step} is saved; to go on: {_resume_command(args)}")
            raise


def _complete(setup: Setup) -> None:
    """Train, fit the probe and the thresholds, write the model, and print its figures on held-out images."""
    run, model, schedule, dataset, val, held_out, plan = setup
    (rank, processes), validator = place(), Validator()
    train(model, dataset, schedule, run, (plan, validator.figures))
    if accuracies := fit_probe(model, dataset, held_out, schedule):
        text = "the head names {:.0%} of the held-out objects right, and {:.0%} with the linear probe"
        say(text.format(*accuracies))
    scored = affordable_part(held_out if held_out.has_objects else dataset, model.config, processes)
    if run_version(run.settings) == 3:
        validator.calibrate(model, scored, dataset.samples)
    else:
        say("an older release began this run, so its model has no thresholds; `rcnn calibrate` fits them")
    figures = held_out.has_objects and validator.table(model, scored)
    if rank == 0:
        save_model(model, run.folder / MODEL_NAME)
        plot_logs(run.folder)
        print(f"wrote {run.folder / MODEL_NAME}")
        if figures:
            count, total = len(scored.samples), len(val.samples)
            part = "" if count == total else f", {count} of its {total} images"
            print(f"AP on '{scored.split}'{part}:\n{figures}")


def _resume_command(args: Namespace) -> str:
    """What to paste into a shell to go on."""
    out = f"./{args.out}" if str(args.out).startswith("-") else str(args.out)
    words = shlex.join(["train", "--out", out, "--resume"] + ["--device", args.device] * bool(args.device))
    if (processes := place()[1]) == 1:
        return f"rcnn {words}"
    if int(os.environ.get("LOCAL_WORLD_SIZE", processes)) == processes:
        return f"torchrun --nproc-per-node {processes} -m detector {words}"
    return f"start the same {processes} processes with -m detector {words}"


def _check_start(args: Namespace) -> None:
    out = args.out
    if place()[0] > 0 and args.data:
        return  # the first process owns the folder, and may have written to it by now
    if args.resume and (args.data is None or not out.is_dir() or (out / MODEL_NAME).exists()):
        raise DetectorError(f"{out / CHECKPOINT_NAME}: no such file, so there is nothing to resume")
    if args.data is None:
        raise DetectorError("DATA is needed, except with --resume")
    for path in (out / name for name in FILES) if args.init else ():
        check_not_input(path, model_path(args.init), "continue from")
    for name in FILES:
        check_free(out / name, args.overwrite, resumable=name == CHECKPOINT_NAME)


def _describe(dataset: Dataset, model: RCNN, schedule: TrainConfig) -> None:
    config, device = model.config, next(model.parameters()).device
    counts = Counter(name for sample in dataset.samples for name in sample.names)
    boxes = ", ".join(f"{counts[name]} {name}" for name in config.classes)
    say(f"{len(dataset.samples)} images in '{dataset.split}': {boxes}")
    anchors = ", ".join(f"{size:g}" for size in config.anchor_sizes)
    proposals = f"anchors {anchors}" if config.has_rpn else "selective search"
    say(f"{config.trunk} on {device}, short side {config.min_size}, {proposals}, {schedule.steps} steps")
