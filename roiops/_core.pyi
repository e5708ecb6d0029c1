# csrc/bindings names the arguments of each op, and says what it needs of its tensors.
from typing import Protocol

from torch import Tensor

class _Cpu(Protocol):
    def instruction_sets(self) -> list[str]: ...
    def instruction_set(self) -> str: ...
    def select_instruction_set(self, name: str) -> None: ...

class _Cuda(Protocol):
    version: str
    architectures: str
    def probe(self) -> tuple[int, str, int]: ...
    def select_pooling_path(self, name: str) -> None: ...

cpu: _Cpu
cuda: _Cuda | None
max_levels: int
max_attention_levels: int
max_focal_classes: int

def have_readable_data(tensors: list[Tensor]) -> bool: ...

class _Op(Protocol):
    def __call__(self, **arguments: object) -> None: ...

# Every other name is an op, which takes keywords alone and writes into the tensors that it is given.
def __getattr__(name: str) -> _Op: ...
