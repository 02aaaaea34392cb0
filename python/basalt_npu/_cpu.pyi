from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from torch import Tensor

_Dense = npt.NDArray[Any] | Tensor
_Integers = npt.NDArray[np.int64]

HAS_OPENMP: bool
NO_MEMORY: int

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
def keeping_c_handler(number: int, install: Callable[..., object], handler: object, /) -> None: ...

class Step:
    def __init__(self, slots: Sequence[object], steps: Sequence[int], /) -> None: ...
    def load(
        self, gradients: Sequence[Tensor | None], numbers: Sequence[object], threads: int, /
    ) -> None: ...
    def run(self, first: int, last: int, /) -> None: ...
    def counts(self) -> tuple[_Integers, _Integers]: ...

class ShardedStep(Step): ...

class Signature:
    def __init__(
        self, describers: dict[type | None, Callable[[Any], Any]], state_keys: list[str], /
    ) -> None: ...
    def add(
        self,
        param: Tensor,
        state: dict[str, Any] | None,
        gradient: Tensor | None,
        dtype_of: Tensor | None,
        /,
    ) -> None: ...
    def read(
        self, params: list[Tensor], states: dict[Tensor, Any], /
    ) -> tuple[list[Tensor | None], _Integers, list[Tensor]] | None: ...
    def set_steps(
        self, states: dict[Tensor, Any], indices: _Integers, steps: _Integers, /
    ) -> None: ...
