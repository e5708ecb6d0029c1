"""What a model file of format version 1 does not say."""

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
