"""The planner of the whole CAME step on Ascend, and the emulated device that runs its plans.

The named tuples mirror op_host/came_step_job.h, and the planner reads their fields by position.
"""

import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from basalt_sim import _emulator
from basalt_sim.contract import Array
from basalt_sim.emulator._kernel import check_size
from basalt_sim.emulator._stats import Stats

# An address and a size in bytes.
Span = tuple[int, int]

_MAX_FILTER_SIDE = 8
_MAX_COLS = 2**30 - 1
_MAX_CORES = 1024


class Shape(NamedTuple):
    """A shard's sizes, those of its whole parameter, and the names of three dtypes."""

    factored: bool
    batch: int
    rows: int
    cols: int
    global_rows: int
    global_cols: int
    global_size: int
    param: str
    grad: str
    momentum: str


class Options(NamedTuple):
    """The options of the parameter's group. The defaults are CAME's."""

    lr: float
    weight_decay: float = 0.0
    clip_threshold: float = 1.0
    beta1: float = 0.9
    beta2: float = 0.999
    beta3: float = 0.9999
    grad_eps: float = 1e-30
    residual_eps: float = 1e-16
    maximize: bool = False
    stochastic_rounding: bool = False
    skip_nonfinite: bool = False


class Addresses(NamedTuple):
    """Where the parameter and its state are. A vector has its ``exp_avg_sq`` in ``sq_col``."""

    param: int
    grad: int
    momentum: int
    sq_row: int
    sq_col: int
    res_row: int
    res_col: int


class Sums(NamedTuple):
    """Where a shard keeps the sums that shards add up; 0 for one that this device alone needs."""

    norm: int = 0
    grad_rows: int = 0
    grad_cols: int = 0
    grad_mean: int = 0
    res_rows: int = 0
    res_cols: int = 0
    res_total: int = 0
    res_row_total: int = 0


class StepTensor(NamedTuple):
    """All that the planner knows of one parameter."""

    shape: Shape
    options: Options
    addresses: Addresses
    sums: Sums = Sums()
    noise_key: int = 0
    steps_taken: int = 0


class Launch(NamedTuple):
    """``came_step<<<cores>>>(table, stage, work)``, which belongs to phase number ``phase``."""

    stage: int
    cores: int
    work: int
    phase: int


def core_count(soc: str, cores: int | None = None) -> int:
    """Check a chip's name and a number of cores for it. None stands for the chip's own number."""
    own: int = _emulator.chip(soc)["cores"]
    if cores is None:
        return own
    check_size("cores", cores, _MAX_CORES)
    return int(cores)


def takes_matrices(batch: int, rows: int, cols: int) -> bool:
    """Whether the kernel should take a batch of matrices of this size.

    It would give each filter of a convolution a tile of its own, which is far too slow.
    """
    return cols <= _MAX_COLS and (batch <= 1 or max(rows, cols) > _MAX_FILTER_SIDE)


class Plan:
    """The launches of one step on a chip with ``cores`` vector cores.

    Attributes:
        launches: In the order in which they must run.
        workspace_bytes: The device memory that the step needs. It starts with two 32-bit words for
            each tensor, of which the second is left non-zero if the tensor was skipped.
    """

    def __init__(self, tensors: list[StepTensor], cores: int) -> None:
        self._plan = _emulator.StepPlan(tensors, cores)
        self.launches = [Launch(*launch) for launch in self._plan.launches()]
        self.workspace_bytes = self._plan.workspace_bytes

    def table(self, workspace: int) -> Array:
        """Return the kernel's table as int64 words, for a workspace at this address."""
        return self._plan.table(workspace)


class Device:
    """An emulated chip that holds one table, and may touch only the host memory that it is given.

    Unless it ``computes``, it touches none of that memory, and only counts.
    """

    def __init__(
        self,
        soc: str,
        cores: int,
        table: Array,
        read: Sequence[Span],
        written: Sequence[Span],
        workspace: Span,
        *,
        computes: bool = True,
    ) -> None:
        self._table, self._entry = table, _emulator.step_entry(soc)
        self._device = _emulator.Device(soc, cores, _emulator.chip(soc)["ub_bytes"], computes)
        self._device.add("the table", table.ctypes.data, table.nbytes, "table")
        self._device.add("the workspace", *workspace, "workspace")
        for span in read:
            self._device.add("a gradient", *span, "input")
        for span in written:
            self._device.add("a parameter or its state", *span, "in place")

    def launch(self, launches: Iterable[Launch]) -> None:
        """Run the launches in order. A fault of the kernel raises ``KernelError``."""
        for launch in launches:
            arguments = struct.pack("3q", self._table.ctypes.data, launch.stage, launch.work)
            self._device.launch(launch.cores, self._entry, arguments)

    @property
    def stats(self) -> Stats:
        """The totals of all launches so far."""
        return Stats(**self._device.stats())
