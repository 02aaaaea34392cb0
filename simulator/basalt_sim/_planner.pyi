import numpy as np

from basalt_sim.contract import Array

TENSOR: np.dtype[np.void]
DTYPE_CODES: dict[str, int]
CACHED_BYTES: int
MAX_COLS: int
MAX_POSITIONS: int

class StepPlan:
    def __init__(self, tensors: Array, cores: int, cached_bytes: int) -> None: ...
    def workspace_bytes(self) -> int: ...
    def launches(self) -> Array: ...
    def items(self) -> Array: ...
    def table(
        self, workspace: int, gradients: int, numbers: int, steps: int, skips: int
    ) -> Array: ...
