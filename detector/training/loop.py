"""The training loop, which is the same for every method."""

import math
import time
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

from detector import selective_search
from detector.data import Dataset
from detector.data.fingerprints import fingerprints
from detector.errors import DetectorError
from detector.model.rcnn import RCNN
from detector.notes import say
from detector.text import counted
from detector.training.batches import Batch, Batches, sampling_seed
from detector.training.config import TrainConfig
from detector.training.loss_log import LOG_NAME, SCORES_NAME, append_row, rewind_logs
from detector.training.optimizer import Optimizer, rate_factor
from detector.training.processes import loading, place, share_buffers, stop_requests
from detector.training.run_folder import Run
from detector.training.stages import StagedModel, plan_stages
from detector.training.validation import Best, Plan, Scorer

SPARE = "spare."
TIMED_STEPS, TIMED_SECONDS = 20, 10  # the run's length is estimated after either

Step = tuple[int, dict[str, float], Optimizer, bool]


def train(
    model: RCNN,
    dataset: Dataset,
    config: TrainConfig,
    run: Run | None = None,
    validation: tuple[Plan, Scorer] | None = None,
) -> None:
    """Train `model` in place, on its device. It ends in eval mode.

    Given a `run`, this starts at its step, and leaves checkpoints and the logs in its folder.
    Given a plan and a scorer, it scores held-out images along the way, and may end with the best weights.
    In a process group, each process takes its own batches and the first one writes.
    """
    rank, world = place()
    model.trained_on |= fingerprints(dataset.samples)
    # These were fitted to other weights.
    model.config = replace(model.config, thresholds=(), cross_class_nms=None, probe_zoom=0)
    (scored, due, chooses), scorer = validation or (Plan(), lambda *_: {})
    if not model.config.has_rpn:
        paths = [sample.path for sample in dataset.samples[rank::world]]
        selective_search.search_all(paths, model.config.inputs)
    staged = StagedModel(model, config.method)
    start, state = (run.step, run.state) if run else (0, {})
    if state and staged.spare is not None:
        staged.spare.load_state_dict({name: state[SPARE + name] for name in staged.spare.state_dict()})
    best, writer = Best(state), run if rank == 0 else None

    def check_weights(step: int) -> None:
        if not all(value.isfinite().all() for value in model.state_dict().values()):
            raise _diverged("a weight", step, config, run)

    def save(step: int, optimizer: Optimizer | None) -> None:
        check_weights(step)
        if writer:
            spare = staged.spare.state_dict(prefix=SPARE) if staged.spare is not None else {}
            writer.save(model, config, step, spare | best.state | (optimizer.state() if optimizer else {}))

    def score(step: int, candidate: RCNN) -> None:
        check_weights(step)
        share_buffers(candidate)
        figures = scorer(candidate, scored)
        if chooses:
            best.offer(candidate, step, figures["score"])
        if writer:
            append_row(writer.folder / SCORES_NAME, {"step": step} | figures)
        say(f"step {step}: '{scored.split}' scores {figures['score']:.3f}, mAP50 {figures['map50']:.3f}")

    if start == 0:
        save(0, None)
    if writer:
        rewind_logs(writer.folder, start, has_scores=bool(due))
    if due:
        part = f"{counted(len(scored.samples), 'image')} of '{scored.split}'"
        purpose = ", to keep the best weights" if chooses else "; the last weights will be kept"
        say(f"{part} will be scored {counted(len(due), 'time')}{purpose}")
    recent: deque[float] = deque(maxlen=50)
    progress = tqdm(
        desc="training", total=config.steps, initial=start, unit="step", mininterval=0.5, disable=rank > 0
    )
    with (
        progress,
        stop_requests() as requests,
        closing(_steps(staged, dataset, config, start, state, requests)) as steps,
    ):
        for step, row, optimizer, stop in _timed(steps, config.steps - start, config.scoring if due else 0):
            recent.append(sum(value for name, value in row.items() if name.startswith("loss")))
            if not math.isfinite(recent[-1]):
                raise _diverged("the loss or its gradient", step, config, run)
            if writer:
                append_row(writer.folder / LOG_NAME, row | {"step": step, "stage": staged.stage.number})
            if step in due:
                score(step, optimizer.snapshot())
            if step == config.steps and config.averaging and not chooses:
                best.offer(optimizer.snapshot(), step, math.inf)
            stage_over = step == staged.stage.steps.stop
            if stop or stage_over or step % config.checkpoint_every == 0:
                save(step, None if stage_over else optimizer)
            progress.set_postfix(loss=f"{sum(recent) / len(recent):.3f}", refresh=False)
            progress.update()
            if stop:
                raise KeyboardInterrupt
    staged.leave()
    best.restore(model)
    share_buffers(model)
    if chooses:
        model.chosen_on |= fingerprints(scored.samples)
        say(f"'{scored.split}' chose the weights of step {best.step}, which scored {best.score:.3f}")


def _steps(
    staged: StagedModel,
    dataset: Dataset,
    config: TrainConfig,
    start: int,
    state: dict[str, Tensor],
    requests: list[int],
) -> Generator[Step, None, None]:
    """Take each step after `start`; yield its number, rate and losses, the optimiser, and whether to stop."""
    model, (rank, world) = staged.model, place()
    device = next(model.parameters()).device
    old_gpu = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    half = torch.float16 if old_gpu else torch.bfloat16
    batches = Batches(dataset, model.config, config)
    for stage in plan_stages(config):
        if not (steps := range(max(start, stage.steps.start), stage.steps.stop)):
            continue
        staged.enter(stage, steps.start)
        optimizer = Optimizer(model, config, scale_loss=config.amp and old_gpu)
        optimizer.load(state)
        state.clear()
        network: nn.Module = (
            DistributedDataParallel(staged, find_unused_parameters=True) if world > 1 else staged
        )
        numbers = range(steps.start * world + rank, steps.stop * world, world)
        with loading(batches, numbers, _loader_workers(device)) as loader:
            for step, number, batch in zip(steps, numbers, loader, strict=True):
                torch.manual_seed(sampling_seed(config.seed, number))
                with torch.autocast(device.type, half, enabled=config.amp):
                    losses = network(*_moved(batch, device))
                values = torch.stack(list(losses.values()))
                rate = config.learning_rate * rate_factor(step - stage.steps.start, len(stage.steps), config)
                if not optimizer.step(values.sum(), rate):
                    values = values * math.nan
                optimizer.average(step - stage.steps.start)
                # Every process must come to one verdict on the losses, and on a request to stop.
                shared = torch.cat([values.detach(), values.new_tensor([len(requests)])]) / world
                if world > 1:
                    dist.all_reduce(shared)
                *means, stop = shared.tolist()
                row = {"learning_rate": rate, **dict(zip(losses, means, strict=True))}
                yield step + 1, row, optimizer, stop > 0
        del network  # its hooks on the weights must go before the next stage sets its own


def _timed(steps: Iterator[Step], count: int, scoring: float) -> Iterator[Step]:
    """Pass `count` steps on, and say after the first few how long the rest will take."""
    ends: list[float] = []
    for step in steps:
        ends.append(time.monotonic())
        yield step
        if len(ends) >= min(TIMED_STEPS, count - 1) or ends[-1] - ends[0] > TIMED_SECONDS:
            break
    if len(ends) > 1:
        later = ends[(len(ends) - 1) // 2 :]  # the first steps also set libraries up
        seconds = (later[-1] - later[0]) / (len(later) - 1) * (count - len(ends)) * (1 + scoring)
        say(f"training is expected to take about {_duration(seconds)} more")
    yield from steps


def _duration(seconds: float) -> str:
    unit, length = ("hour", 3600) if seconds > 3 * 3600 else ("minute", 60) if seconds > 90 else ("second", 1)
    return counted(max(round(seconds / length), 1), unit)


def _loader_workers(device: torch.device) -> int:
    """On a CPU, workers would only take cores from the convolutions."""
    return 0 if device.type == "cpu" else min(torch.get_num_threads(), 4)


def _moved(batch: Batch, device: torch.device) -> Batch:
    images, targets = batch
    return [image.to(device) for image in images], [{k: v.to(device) for k, v in t.items()} for t in targets]


def _diverged(what: str, step: int, config: TrainConfig, run: Run | None) -> DetectorError:
    kept = f" The checkpoint in {run.folder} is the last good one." if run else ""
    return DetectorError(
        f"training diverged: {what} is not finite at step {step}.{kept} "
        f"Try a learning rate below {config.learning_rate:g}."
    )
