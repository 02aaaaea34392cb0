from collections.abc import Sequence
from typing import Any, TypeAlias

from basalt_sim.contract import Array

_Spec: TypeAlias = tuple[str, Sequence[int]]

class KernelError(RuntimeError): ...

def definition() -> dict[str, Any]: ...
def infer(inputs: Sequence[_Spec | None]) -> list[tuple[str, list[int]]]: ...
def tile(
    inputs: Sequence[_Spec | None],
    outputs: Sequence[_Spec],
    cores: int,
    ub_bytes: int,
    ascend950: bool = True,
) -> dict[str, int]: ...
def count(
    inputs: Sequence[_Spec | None], cores: int, ub_bytes: int, trace: bool = False
) -> dict[str, Any]: ...
def run(
    inputs: Sequence[Array | None], outputs: Sequence[Array], cores: int, ub_bytes: int
) -> dict[str, Any]: ...
