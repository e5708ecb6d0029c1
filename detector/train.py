"""The training loop."""

import math

import torch
from torch.utils.data import DataLoader
from tqdm import tqdm

from detector.batches import Batches, sampling_seed
from detector.config import TrainConfig
from detector.data import Dataset
from detector.errors import DetectorError
from detector.model import FasterRCNN


def rate_factor(step: int, steps: int, warmup: float) -> float:
    """The share of the full learning rate at `step`: a linear warm-up, times a half cosine."""
    return min((step + 1) / max(warmup * steps, 1), 1) * (1 + math.cos(math.pi * step / steps)) / 2


def make_optimizer(model: FasterRCNN, config: TrainConfig) -> torch.optim.Optimizer:
    """AdamW over the weights that are not fixed. Each group keeps its peak rate as `full_lr`."""
    trunk = set(model.trunk.parameters())
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [
        {"params": [w for w in weights if w in trunk], "full_lr": config.learning_rate * config.trunk_rate},
        {"params": [w for w in weights if w not in trunk], "full_lr": config.learning_rate},
    ]
    return torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=config.weight_decay, fused=True)


def train(model: FasterRCNN, dataset: Dataset, config: TrainConfig) -> list[dict[str, float]]:
    """Train `model` in place, on its device, and return each step's losses. It ends in eval mode."""
    device = next(model.parameters()).device
    optimizer = make_optimizer(model, config)
    # On a CPU, workers would only take cores from the convolutions.
    workers = 0 if device.type == "cpu" else min(torch.get_num_threads(), 4)
    loader = DataLoader(Batches(dataset, model.config, config), batch_size=None, num_workers=workers)
    history: list[dict[str, float]] = []
    model.train()
    with tqdm(loader, desc="training", unit="step", mininterval=0.5) as progress:
        for step, (images, targets) in enumerate(progress):
            torch.manual_seed(sampling_seed(config.seed, step))
            images = [image.to(device) for image in images]
            targets = [{key: value.to(device) for key, value in target.items()} for target in targets]
            losses = model(images, targets, resize=False)
            optimizer.zero_grad()
            torch.stack(list(losses.values())).sum().backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), config.max_gradient_norm)
            history.append({name: loss.item() for name, loss in losses.items()})
            if not math.isfinite(sum(history[-1].values()) + norm.item()):
                raise DetectorError(
                    f"training diverged: the loss or its gradient is not finite at step {step + 1}; "
                    f"try a learning rate below {config.learning_rate:g}"
                )
            for group in optimizer.param_groups:
                group["lr"] = group["full_lr"] * rate_factor(step, config.steps, config.warmup)
            optimizer.step()
            recent = [sum(entry.values()) for entry in history[-50:]]
            progress.set_postfix(loss=f"{sum(recent) / len(recent):.3f}", refresh=False)
    model.eval()
    return history
