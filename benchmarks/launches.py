"""Counts what a torchvision detector does outside its network, as it would on a GPU. It runs on any device.

An *op* is any call of torch's or ours but a view or a bare allocation, even one that works on the host.
A *read* is an op whose result the host waits for: `item`, `tolist`, `nonzero`, indexing by a mask, and `nms`.
An *upload* is a blocking copy from the host, such as `torch.tensor(..., device=)` or indexing by a list.
Reads and uploads are the *syncs*: each waits until the GPU has run out of work.

The network is the backbone and the layers of the heads. Everything else counts, the transform's normalising,
resizing and padding too. Only the forward pass is counted, and keypoint decoding is left out.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakTensorKeyDictionary
from torchvision.models.detection import roi_heads

_HEADS = [
    f"roi_heads.{kind}_{part}" for kind in ("box", "mask", "keypoint") for part in ("head", "predictor")
]
_NETWORK = {"backbone", "head", "rpn.head", *_HEADS}
_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "sym_size", "is_pinned"}
_FREE |= {"unsafe_split_with_sizes"}  # views that autograd does not track
_FREE |= {"pin_memory", "_pin_memory"}  # part of an upload, which is counted
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_WAITING = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


@dataclass
class Counts:
    ops: int = 0
    reads: int = 0
    uploads: int = 0
    paused: bool = False

    @property
    def syncs(self) -> int:
        return self.reads + self.uploads

    def add(self, read: bool = False, upload: bool = False) -> None:
        if not self.paused:
            self.ops, self.reads, self.uploads = self.ops + 1, self.reads + read, self.uploads + upload


def _is_read(op: Any, name: str, arguments: tuple[Any, ...]) -> bool:
    if name not in _INDEXING:
        return name == "nms" or not _WAITING.isdisjoint(op.tags)
    indices = [index for index in arguments[1] if index is not None]
    fills = name != "index" and len(indices) == 1 and arguments[2].dim() == 0  # it becomes masked_fill
    return not fills and any(index.dtype in (torch.bool, torch.uint8) for index in indices)


class _Ops(TorchDispatchMode):
    def __init__(self, counts: Counts) -> None:
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__
        if not op.is_view and name not in _FREE:
            self.counts.add(read=_is_read(op, name, args))
        return op(*args, **kwargs or {})


def _flat(values: Any) -> list[Any]:
    return [each for value in values for each in (value if isinstance(value, (list, tuple)) else [value])]


class _Copies(TorchFunctionMode):
    """On a CPU, a copy to or from the model's device is no op, so this follows which tensors are the host's.

    Those are the ones made without a `torch.device`, and whatever is computed from them alone.
    """

    def __init__(self, counts: Counts) -> None:
        super().__init__()
        self.counts, self.host = counts, WeakTensorKeyDictionary()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        values = [*args, *kwargs.values()]
        placed = any(isinstance(value, torch.device) for value in values)
        from_host = all(value in self.host for value in _flat(values) if isinstance(value, Tensor))
        listed = name in ("__getitem__", "__setitem__") and list in map(type, [args[1], *_flat(args[1:2])])
        sent = name in ("tensor", "as_tensor", "to") and placed and from_host
        fetched = name in ("tolist", "numpy", "cpu") and not from_host
        if not (sent or fetched):
            if listed or name == "new_tensor":
                self.counts.add(upload=True)
            out = function(*args, **kwargs)
        else:
            self.counts.add(read=fetched, upload=sent and not kwargs.get("non_blocking"))
            with _paused(self.counts):  # a real GPU's copy is an op as well
                out = function(*args, **kwargs)
                out = out.view_as(out) if sent else out
        if from_host and not placed:
            self.host.update({each: True for each in _flat([out]) if isinstance(each, Tensor)})
        return out


@contextmanager
def _paused(counts: Counts) -> Iterator[None]:
    before, counts.paused = counts.paused, True
    try:
        yield
    finally:
        counts.paused = before


def network(model: nn.Module) -> list[nn.Module]:
    return [module for name, module in model.named_modules() if name in _NETWORK]


def count(model: nn.Module, step: Callable[[], Any]) -> Counts:
    """What `step`, a forward pass of `model`, does outside the network."""
    counts = Counts()
    parts = [(part, "forward") for part in network(model)]
    with ExitStack() as stack:
        for owner, name in [*parts, (roi_heads, "heatmaps_to_keypoints")]:
            stack.enter_context(mock.patch.object(owner, name, _paused(counts)(getattr(owner, name))))
        with _Copies(counts), _Ops(counts):
            step()
    return counts
