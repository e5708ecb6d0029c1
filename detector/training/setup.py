"""Setting a run up: anew from the options of `rcnn train`, or from its checkpoint."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from detector.data import Dataset, read_training_data
from detector.data.fingerprints import file_fingerprint, fingerprints, unseen
from detector.errors import DetectorError
from detector.migrations.runs import (
    decode_as_begun,
    may_be_read_anew,
    plan_as_begun,
    read_as_begun,
    run_version,
)
from detector.model.file import load_model
from detector.model.rcnn import RCNN, build_model
from detector.notes import say, say_notes
from detector.text import counted
from detector.training.batches import Batches
from detector.training.config import TrainConfig
from detector.training.processes import place
from detector.training.recipe import MODEL_OPTIONS, TRAINING_OPTIONS, Options, contradictions, make_recipe
from detector.training.run_folder import Run, data_digest, load_run
from detector.training.transfer import continued_model, describe_changes
from detector.training.validation import Plan, hold_out, plan_scoring

# The options that neither the model nor the schedule records, with their defaults.
RECORDED = {
    "split": None,
    "encoding": "utf-8",
    "preset": "default",
    "init": None,
    "from_scratch": False,
    "no_hold_out": False,
}
OPTIONS = (*MODEL_OPTIONS, *TRAINING_OPTIONS, *RECORDED, "probe", "min_size")


class Setup(NamedTuple):
    """All that a run needs."""

    run: Run
    model: RCNN
    schedule: TrainConfig
    dataset: Dataset  # to train on
    val: Dataset  # the data's own, or the images that the run holds out; it may be empty
    held_out: Dataset  # those of `val` that repeat no training image
    plan: Plan


def start_run(folder: Path, root: Path, options: Options) -> Setup:
    """Read the data in `root`, and make the model and the schedule that suit it. Nothing is written."""
    init = load_model(options["init"]) if "init" in options else None
    if init and (found := contradictions(init.config, options)):
        raise DetectorError(f"cannot continue from {options['init']}: {'; '.join(found)}")
    if init and not init.pretrained:
        options = {"probe": init.config.probe, **options}  # as with --from-scratch, none is downloaded
    settings = {name: options.get(name, default) for name, default in RECORDED.items()}
    dataset, val = read_training_data(root, settings["split"], settings["encoding"])
    say_notes(dataset, val)
    config, schedule = make_recipe(dataset, options, place()[1], init.config if init else None)
    torch.manual_seed(schedule.seed)
    if init:
        model = continued_model(init, config)
        say(f"continuing from {options['init']}: {describe_changes(init.config, config)}")
    else:
        model = build_model(config, pretrained=not settings["from_scratch"])
    has_val = (
        val and Dataset(unseen(val.samples, model.trained_on | fingerprints(dataset.samples))).has_objects
    )
    held = [] if has_val or settings["no_hold_out"] else hold_out(dataset, model.trained_on)
    settings |= {
        "held_out": [file_fingerprint(sample.path) for sample in held],
        "data": str(root.resolve()),
        "digest": data_digest(dataset),
        "val_digest": data_digest(val) if val and schedule.scoring else None,
        "processes": place()[1],
        "threads": torch.get_num_threads(),
    }
    return _divided(Run(folder, settings), model, schedule, dataset, val)


def resume_run(folder: Path, root: Path | None, options: Options) -> Setup:
    """Open the checkpoint. The data may have moved to `root`, but neither it nor an option may differ."""
    run, model, schedule = load_run(folder)
    settings, refusal = run.settings, f"cannot resume {folder}"
    schedule = replace(schedule, checkpoint_every=options.get("checkpoint_every", schedule.checkpoint_every))
    settings |= {
        name: options[name] for name in ("split", "encoding") if name in options
    }  # the digest checks
    used = vars(model.config) | vars(schedule) | {"init": None, "no_hold_out": True} | settings
    changes = [_difference(name, used[name], value) for name, value in options.items() if value != used[name]]
    if settings["processes"] != place()[1]:
        changes.append(f"with {settings['processes']} processes, not {place()[1]}")
    if changes:
        raise DetectorError(f"{refusal}: it was started {'; '.join(changes)}")
    root, split = root or Path(settings["data"]), settings["split"]
    encoding = settings.get("encoding", decode_as_begun)
    if run_version(settings) == 1:
        dataset, val = read_as_begun(root, split, model.trained_on, model.config.classes, encoding)
    else:
        dataset, val = read_training_data(root, split, encoding)
    say_notes(dataset, val)
    changed = None
    if run_version(settings) > 1 and data_digest(dataset) != settings["digest"]:
        changed = f"the training images or boxes in {root} have changed"
    elif schedule.scoring and settings["val_digest"] != (val and data_digest(val)):
        changed = f"the held-out images or boxes in {root}, which choose its weights, have changed"
    if changed:
        if not may_be_read_anew(settings, model, dataset):
            raise DetectorError(f"{refusal}: {changed}")
        say(f"{changed}, or an older release misread them; the run goes on with them as they are read now")
    settings["data"] = str(root.resolve())
    torch.set_num_threads(settings["threads"])  # they decide the order in which torch sums
    say(f"resuming after step {run.step} of {schedule.steps}")
    return _divided(run, model, schedule, dataset, val)


def _difference(name: str, used: object, given: object) -> str:
    """How a run was started, in the options' own spelling."""
    option = "--no-flips" if name == "flips" else f"--{name.replace('_', '-')}"
    if used is None or isinstance(given, bool):
        return f"without {option}"
    used, given = ("none" if value == "" else value for value in (used, given))
    return f"with {option} {used}, not {given}"


def _divided(run: Run, model: RCNN, schedule: TrainConfig, whole: Dataset, val: Dataset | None) -> Setup:
    """Set aside the images that the run holds out, and plan the scoring of the data's own `val`."""
    marks = set(run.settings.get("held_out", ()))
    held = {each.path: each for each in whole.samples if marks and file_fingerprint(each.path) in marks}
    dataset = replace(whole, samples=[sample for sample in whole.samples if sample.path not in held])
    if held:
        say(f"there is no val to fit the thresholds on, so the run holds out {counted(len(held), 'image')}")
    val = Dataset([*held.values()], split="held out") if held else val or Dataset([])
    held_out = replace(val, samples=unseen(val.samples, model.trained_on | fingerprints(dataset.samples)))
    if copies := len(val.samples) - len(held_out.samples):
        say(f"'{val.split}' repeats {counted(copies, 'training image')}; those are not scored")
    plan = Plan()
    if held_out.has_objects and not held:
        planner = plan_scoring if run_version(run.settings) == 3 else plan_as_begun
        plan = planner(held_out, Batches(dataset, model.config, schedule), place()[1])
    return Setup(run, model, schedule, dataset, val, held_out, plan)
