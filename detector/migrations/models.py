"""What the model files and pickled models of format versions 1 and 2 do not say."""

from typing import Any

import msgspec
from torch import nn

PRETRAINING_BATCHES = 50_000  # ImageNet weights have counted more batches than this, or none


def was_pretrained(header: dict[str, str], trunk: nn.Module) -> bool:
    """Whether the backbone started from ImageNet weights.

    A checkpoint's settings say so. For a model it is a guess: frozen batch norm keeps the count of batches
    that it came with.
    """
    scratch = msgspec.json.decode(header.get("settings", "{}"), type=dict).get("from_scratch")
    if scratch is not None:
        return not scratch
    counts = [norm.num_batches_tracked for norm in trunk.modules() if isinstance(norm, nn.BatchNorm2d)]
    return not any(count is not None and 0 < count < PRETRAINING_BATCHES for count in counts)


def complete_module(model: Any) -> None:
    """Give an unpickled detector the attributes that its release lacked. Its pooling was a module then."""
    if model._modules.pop("pool", None) is not None:
        model.probe = model.head.mirrored = None
        model.head.channels, model.head.stride = model.trunk.channels, model.trunk.stride
