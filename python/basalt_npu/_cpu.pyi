from collections.abc import Sequence
from typing import Any

import numpy.typing as npt
from torch import Tensor

_Dense = npt.NDArray[Any] | Tensor

HAS_OPENMP: bool

def instruction_sets() -> list[str]: ...
def instruction_set() -> str: ...
def use_instruction_set(name: str, /) -> bool: ...
def apply_came_part4(
    param_in: _Dense,
    m: _Dense,
    r_in: _Dense,
    c_in: _Dense,
    weight_decay: float,
    lr: float,
    beta3: float,
    sum_u_r: _Dense,
    sum_u_c: _Dense,
    sum_u_rc: float,
    sum_r: float | None,
    global_shape: tuple[int, int] | None,
    param_out: _Dense,
    r_out: _Dense,
    c_out: _Dense,
    threads: int,
    /,
) -> None: ...
def ask_for_huge_pages(tensor: Tensor, /) -> None: ...

class Step:
    def __init__(self, tasks: Sequence[tuple[Any, ...]], threads: int, /) -> None: ...
    @property
    def declined(self) -> list[int]: ...
    def run(self) -> None: ...
    def skipped(self) -> list[int]: ...

class ShardedStep:
    def __init__(self, tasks: Sequence[tuple[Any, ...]], threads: int, /) -> None: ...
    @property
    def declined(self) -> list[int]: ...
    @property
    def shared(self) -> list[int]: ...
    def run(self) -> None: ...
    def skipped(self) -> list[int]: ...
