"""Where the model runs."""

import torch

from detector.errors import DetectorError
from roiops import nms


def pick_device(name: str | None = None) -> torch.device:
    """The named device or, with no name, a GPU if there is one."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, index = name.partition(":")
    if name == "cpu":
        return torch.device(name)
    if kind != "cuda" or not (index or "0").isdecimal():
        raise DetectorError(f"--device must be cpu, cuda or cuda:N, got {name!r}")
    if int(index or 0) >= torch.cuda.device_count():
        raise DetectorError(f"cannot use {name}: torch sees {torch.cuda.device_count()} GPUs")
    device = torch.device(kind, int(index or 0))
    try:
        # A CPU-only build of roiops, or an old driver, shows here and not in the middle of the work.
        nms(torch.tensor([[0.0, 0.0, 1.0, 1.0]], device=device), torch.ones(1, device=device), 0.5)
    except RuntimeError as error:
        raise DetectorError(
            f"cannot use {name}: {error}\nTo run without the GPU, pass --device cpu."
        ) from error
    return device
