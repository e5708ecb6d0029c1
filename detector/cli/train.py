"""`rcnn train`."""

import math
import os
import shlex
from argparse import Namespace
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from detector.data import Dataset, read_training_data
from detector.data.fingerprints import file_fingerprint, fingerprints, unseen
from detector.errors import DetectorError
from detector.evaluate.validator import Validator
from detector.migrations.runs import decode_as_begun, plan_as_begun, read_as_begun, run_version
from detector.model.config import ModelConfig
from detector.model.file import MODEL_NAME, load_model, model_path, save_model
from detector.model.rcnn import RCNN, build_model
from detector.notes import say, say_notes
from detector.text import counted
from detector.training.batches import Batches
from detector.training.config import TrainConfig
from detector.training.loop import train
from detector.training.loss_log import plot_log
from detector.training.probing import fit_probe
from detector.training.processes import joined, place
from detector.training.recipe import MODEL_OPTIONS, TRAINING_OPTIONS, contradictions, make_recipe
from detector.training.run_folder import (
    CHECKPOINT_NAME,
    LOG_NAME,
    PLOT_NAME,
    SCORES_NAME,
    Run,
    claimed,
    data_digest,
    load_run,
)
from detector.training.transfer import continued_model, same_anchors
from detector.training.validation import Plan, affordable_part, hold_out, plan_scoring

RUN_OPTIONS = ("probe", "split", "no_hold_out", "preset", "min_size", "from_scratch", "init")
OPTIONS = (*MODEL_OPTIONS, *TRAINING_OPTIONS, *RUN_OPTIONS)
FILES = (MODEL_NAME, CHECKPOINT_NAME, LOG_NAME, SCORES_NAME, PLOT_NAME)

Setup = tuple[Run, RCNN, TrainConfig, Dataset, Dataset | None]


def run(args: Namespace) -> None:
    """Train, fit the thresholds on held-out images, write the model file, and score it on those images."""
    options = {name: value for name in OPTIONS if (value := getattr(args, name)) is not None}
    if args.init:
        options["init"] = str(model_path(args.init).resolve())
    with joined(args.device) as device, ExitStack() as locks:
        first = place()[0] == 0
        if args.resume and (args.out / CHECKPOINT_NAME).exists():
            if first:
                locks.enter_context(claimed(args.out))
            record, model, schedule, dataset, validation = _resume(args, options)
        else:
            init = _load_init(args.out, options) if args.init else None
            _check_start(args)
            record, model, schedule, dataset, validation = _start(args, options, init)
            if first:
                locks.enter_context(claimed(args.out))
                _check_start(args)  # another run may have come and gone while the data was read
        try:
            closing = _train(record, model.to(device), schedule, dataset, validation)
        except KeyboardInterrupt:
            if record.step:
                say(f"step {record.step} is saved; to go on: {_resume_command(args)}")
            raise
        if first:
            save_model(model, args.out / MODEL_NAME)
            plot_log(args.out / LOG_NAME, args.out / SCORES_NAME, args.out / PLOT_NAME)
            print(f"wrote {args.out / MODEL_NAME}", *closing, sep="\n")


def _train(record: Run, model: RCNN, schedule: TrainConfig, whole: Dataset, val: Dataset | None) -> list[str]:
    """Train the model and fit its thresholds. Returns the lines of its score, if any image was held out."""
    current, validator = run_version(record.settings) == 3, Validator()
    marks = set(record.settings.get("held_out", ()))
    held = {each.path: each for each in whole.samples if marks and file_fingerprint(each.path) in marks}
    dataset = replace(whole, samples=[sample for sample in whole.samples if sample.path not in held])
    if held:
        say(f"there is no val to fit the thresholds on, so the run holds out {counted(len(held), 'image')}")
    _describe(dataset, model, schedule)
    model.trained_on |= fingerprints(dataset.samples)
    given = Dataset([*held.values()], split="held out") if held else val or Dataset([])
    held_out = replace(given, samples=unseen(given.samples, model.trained_on))
    if copies := len(given.samples) - len(held_out.samples):
        say(f"'{given.split}' repeats {counted(copies, 'training image')}; those are not scored")

    plan = Plan()
    if held_out.has_objects and not held:
        planner = plan_scoring if current else plan_as_begun
        plan = planner(held_out, Batches(dataset, model.config, schedule), place()[1])
    train(model, dataset, schedule, record, (plan, validator.figures))
    if named := fit_probe(model, dataset, held_out, schedule):
        say(
            "the head names {:.0%} of the held-out objects right, and {:.0%} with the linear probe".format(
                *named
            )
        )

    scored = affordable_part(held_out if held_out.has_objects else dataset, model.config, place()[1])
    if current:
        validator.calibrate(model, scored, dataset.samples)
    else:
        say("an older release began this run, so its model has no thresholds; `rcnn calibrate` fits them")
    if not held_out.has_objects:
        return []
    count, total = len(scored.samples), len(given.samples)
    part = "" if count == total else f", {count} of its {total} images"
    return [f"AP on '{scored.split}'{part}:", validator.table(model, scored)]


def _resume_command(args: Namespace) -> str:
    """What to paste into a shell to go on."""
    out = f"./{args.out}" if str(args.out).startswith("-") else str(args.out)
    words = shlex.join(
        ["train", "--out", out, "--resume", *(["--device", args.device] if args.device else [])]
    )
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
    for name in FILES:
        if (out / name).exists() and not args.overwrite:
            resume = ", --resume to go on with that run" if name == CHECKPOINT_NAME else ""
            raise DetectorError(
                f"{out / name}: already exists; choose another --out folder, or pass --overwrite{resume}"
            )


def _load_init(out: Path, options: dict[str, Any]) -> RCNN:
    path = Path(options["init"])
    model = load_model(path)
    if any((out / name).exists() and path.samefile(out / name) for name in FILES):
        raise DetectorError(
            f"{path}: is the model to continue from, and would be replaced; choose another --out folder"
        )
    if found := contradictions(model.config, options):
        raise DetectorError(f"cannot continue from {path}: {'; '.join(found)}")
    return model


def _start(args: Namespace, options: dict[str, Any], init: RCNN | None) -> Setup:
    if args.resume:
        say(f"{args.out} has no checkpoint yet, so the run starts from its first step")
    encoding = args.encoding or "utf-8"
    dataset, validation = read_training_data(args.data, args.split, encoding)
    say_notes(dataset, validation)
    if init and not init.pretrained:
        options = {"probe": init.config.probe} | options  # as with --from-scratch, none is downloaded
    config, schedule = make_recipe(dataset, options, place()[1], init.config if init else None)
    torch.manual_seed(schedule.seed)
    model = continued_model(init, config) if init else build_model(config, pretrained=not args.from_scratch)
    if init:
        say(f"continuing from {args.init}: {_changes(init.config, config)}")
    seen = model.trained_on | fingerprints(dataset.samples)
    has_val = validation and Dataset(unseen(validation.samples, seen)).has_objects
    held_out = [] if has_val or args.no_hold_out else hold_out(dataset, model.trained_on)
    settings = {
        "held_out": [file_fingerprint(sample.path) for sample in held_out],
        "no_hold_out": bool(args.no_hold_out),
        "split": args.split,
        "encoding": encoding,
        "preset": args.preset or "default",
        "from_scratch": bool(args.from_scratch),
        "init": options.get("init"),
        "data": str(args.data.resolve()),
        "digest": data_digest(dataset),
        "val_digest": data_digest(validation) if validation and schedule.scoring else None,
        "processes": place()[1],
        "threads": torch.get_num_threads(),
    }
    return Run(args.out, settings), model, schedule, dataset, validation


def _resume(args: Namespace, options: dict[str, Any]) -> Setup:
    record, model, schedule = load_run(args.out)
    settings = record.settings
    schedule = replace(schedule, checkpoint_every=options.get("checkpoint_every", schedule.checkpoint_every))
    used = vars(model.config) | vars(schedule) | {"init": None, "no_hold_out": True} | settings
    changes = [
        f"--{name.replace('_', '-')} {used[name]}, not {value}"
        for name, value in options.items()
        if name != "split" and value != used[name]  # the digest tells whether the split is the same
    ]
    if settings["processes"] != place()[1]:
        changes.append(f"{settings['processes']} processes, not {place()[1]}")
    if changes:
        raise DetectorError(f"cannot resume {args.out}: it was started with {'; '.join(changes)}")
    root = args.data or Path(settings["data"])
    split = args.split or settings["split"]
    if args.encoding:  # the digest tells whether it gives the same names
        settings["encoding"] = args.encoding
    encoding = settings.get("encoding", decode_as_begun)
    if run_version(settings) == 1:
        dataset, validation = read_as_begun(root, split, model.trained_on, model.config.classes, encoding)
    else:
        dataset, validation = read_training_data(root, split, encoding)
        if data_digest(dataset) != settings["digest"]:
            raise DetectorError(
                f"cannot resume {args.out}: the training images or boxes in {root} have changed"
            )
    say_notes(dataset, validation)
    if schedule.scoring and settings["val_digest"] != (validation and data_digest(validation)):
        raise DetectorError(
            f"cannot resume {args.out}: the held-out images or boxes in {root}, which choose its weights, "
            "have changed"
        )
    settings["data"] = str(root.resolve())
    torch.set_num_threads(settings["threads"])  # they decide the order in which torch sums
    say(f"resuming after step {record.step} of {schedule.steps}")
    return record, model, schedule, dataset, validation


def _changes(old: ModelConfig, new: ModelConfig) -> str:
    groups = {
        "classes kept": [name for name in new.classes if name in old.classes],
        "classes added": [name for name in new.classes if name not in old.classes],
        "classes dropped, as the data has none": [name for name in old.classes if name not in new.classes],
    }
    parts = [f"{title}: {', '.join(names)}" for title, names in groups.items() if names]
    factor_kept = math.isclose(old.inputs.scale or 0, new.inputs.scale or 0, rel_tol=0.01)
    parts.append("its scale is kept" if new.min_size == old.min_size or factor_kept else "the scale is new")
    if new.has_rpn:
        parts.append("its anchors are kept" if same_anchors(old, new) else "the anchors are new")
    return "; ".join(parts)


def _describe(dataset: Dataset, model: RCNN, schedule: TrainConfig) -> None:
    config, device = model.config, next(model.parameters()).device
    counts = Counter(name for sample in dataset.samples for name in sample.names)
    boxes = ", ".join(f"{counts[name]} {name}" for name in config.classes)
    say(f"{len(dataset.samples)} images in '{dataset.split}': {boxes}")
    anchors = ", ".join(f"{size:g}" for size in config.anchor_sizes)
    proposals = f"anchors {anchors}" if config.has_rpn else "selective search"
    say(f"{config.trunk} on {device}, short side {config.min_size}, {proposals}, {schedule.steps} steps")
