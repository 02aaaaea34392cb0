"""The planner of the whole CAME step on Ascend. It serves a device and the emulator alike.

Nothing in this module is public. op_host/came_step_tensor.h explains the fields of ``TENSOR``.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from basalt_sim._planner import (
    CACHED_BYTES,
    DTYPE_CODES,
    MAX_COLS,
    MAX_POSITIONS,
    TENSOR,
    StepPlan,
)
from basalt_sim.common.scalars import integer
from basalt_sim.contract import Array

__all__ = [
    "CACHED_BYTES",
    "DTYPE_CODES",
    "MAX_COLS",
    "MAX_CORES",
    "MAX_POSITIONS",
    "TENSOR",
    "Arrays",
    "Launch",
    "Plan",
]

MAX_CORES = 1024


class Arrays(NamedTuple):
    """The addresses of what changes from step to step: ``StepArrays`` in came_step_table.h."""

    gradients: int
    numbers: int
    steps: int
    skips: int


class Launch(NamedTuple):
    """``came_step(table, work, lists)`` on at most ``lists`` cores, in phase number ``phase``."""

    work: int
    lists: int
    phase: int


class Plan:
    """The launches of any number of steps on a chip with ``cores`` vector cores.

    Args:
        tensors: For each, its fields of ``TENSOR`` by name. Those that it leaves out are 0.
        cached_bytes: What the L2 cache is taken to keep from one sweep to the next. Neither this
            nor ``cores`` changes a bit of the results.

    Attributes:
        launches: In the order in which they must run.
        workspace_bytes: The device memory that a step needs, with no initial values.
    """

    def __init__(
        self, tensors: Sequence[Mapping[str, int]], cores: int, cached_bytes: int = CACHED_BYTES
    ) -> None:
        records = np.zeros(len(tensors), TENSOR)
        for name in {name for tensor in tensors for name in tensor}:
            records[name] = [tensor.get(name, 0) for tensor in tensors]
        self._plan = plan = StepPlan(records, integer("cores", cores, 1, MAX_CORES), cached_bytes)
        fields = (plan.launches()[name].tolist() for name in Launch._fields)
        self.launches = list(map(Launch, *fields))
        self.workspace_bytes = plan.workspace_bytes()

    def items(self) -> Array:
        """Return the work of all launches, as records with the fields of ``WorkItem``."""
        return self._plan.items()

    def table(self, workspace: int, arrays: Arrays) -> Array:
        """Return the kernel's table as int64 words, for a workspace at this address."""
        return self._plan.table(workspace, **arrays._asdict())
