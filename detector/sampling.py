"""Which anchors or RoIs of an image enter the loss."""

import torch
from torch import Tensor


def sample_labels(labels: Tensor, count: int, foreground_share: float) -> Tensor:
    """Draw up to `count` indices into `labels` `[N]`: foreground (> 0) first, the rest background (0).

    When there is more foreground than its share, each class is as likely to be drawn as any other,
    so that a rare class is not crowded out by a common one in the same image.
    """
    foreground = torch.nonzero(labels > 0)[:, 0]
    background = torch.nonzero(labels == 0)[:, 0]
    quota = int(count * foreground_share)
    if len(foreground) > quota:
        classes = labels[foreground]
        foreground = foreground[torch.multinomial(1 / torch.bincount(classes)[classes], quota)]
    order = torch.randperm(len(background), device=labels.device)
    return torch.cat([foreground, background[order[: count - len(foreground)]]])
