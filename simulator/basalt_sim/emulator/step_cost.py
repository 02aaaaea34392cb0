"""What a whole CAME step would cost on Ascend, counted by running its kernel without data."""

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from basalt_sim import planner
from basalt_sim.common.scalars import choice
from basalt_sim.contract import DTYPES
from basalt_sim.emulator import step
from basalt_sim.emulator._stats import Stats

# The rates at which the vendor's published examples read from HBM, in bytes a second.
BANDWIDTH = {"950": 1.63e12, "a2": 1.49e12}
# The planner lists work by ranges, but the kernel's loops really run.
_MAX_WEIGHTS = 2**40
_PAGE_BYTES = 4096
_SIZES = {"float32": 4, "float16": 2, "bfloat16": 2, "int8": 1}
# CAME's default numbers with a weight decay, as `Numbers` in op_kernel/came_step_table.h.
_NUMBERS = np.array(
    [1e-3, 1e-2, 1, 0.9, 0.999, 0.9999, 0.1, 1e-3, 1e-4, 1e-30, 1e-16, 0, 0, 0, 1, 0], np.float32
)


class StepCost(NamedTuple):
    """The cost of one step.

    Attributes:
        stats: The counts of all launches, and their estimated time.
        cores: The vector cores of the modelled chip.
        workspace_bytes: The device memory that the step needs beside parameters and state.
        floor_bytes: What three sweeps must move: the gradient and the weights twice, and the
            momentum three times. That is 28 bytes a weight in float32.
        floor_seconds: The time for ``floor_bytes`` at the chip's memory bandwidth.
        declined: The shapes that the kernel leaves to the ``torch`` engine, which are matrices of
            2^30 columns or more. No figure counts them.
    """

    stats: Stats
    cores: int
    workspace_bytes: int
    floor_bytes: int
    floor_seconds: float
    declined: list[tuple[int, ...]]


def plan_step(
    shapes: Iterable[Sequence[int]],
    dtype: npt.DTypeLike = np.float32,
    soc: str = "950",
    *,
    momentum_dtype: npt.DTypeLike = np.float32,
    stochastic_rounding: bool = False,
    factoring: str = "last_two",
    cores: int | None = None,
) -> StepCost:
    """Plan one CAME step for parameters of these shapes, and count what its launches do.

    Args:
        shapes: One for each parameter.
        dtype: Of weights and gradients: float32, float16 or bfloat16.
        soc: ``"950"``, or ``"a2"`` for A2 and A3.
        momentum_dtype: float32, bfloat16 or int8. As in ``CAME``, vectors and small or narrow
            matrices keep float32 in place of int8.
        stochastic_rounding: Whether 16-bit weights are rounded at random.
        factoring: ``"last_two"``, ``"matrix"`` or ``"auto"``, as in ``CAME``.
        cores: Vector cores, 1 to 1024. By default 64 on the 950 and 48 on A2/A3.

    Example:
        >>> cost = plan_step(200 * [(16, 768), (768, 16)], soc="a2")
        >>> cost.stats.launches, cost.floor_bytes
        (1, 137625600)
    """
    cores = step.core_count(soc, cores)
    name = _dtype_name("dtype", dtype, tuple(DTYPES))
    momentum = _dtype_name("momentum_dtype", momentum_dtype, ("float32", "bfloat16", "int8"))
    choice("plan_step: factoring", factoring, ("last_two", "matrix", "auto"))
    options = {"stochastic_rounding": bool(stochastic_rounding), "skips_nonfinite": True}

    tensors, declined, gradients, floor = [], [], [], 0
    written: list[step.Span] = []
    memory = _AddressSpace()
    for sizes in _checked(shapes):
        matrices = _factor(sizes, factoring)
        if matrices.factored and matrices.cols > planner.MAX_COLS:
            declined.append(sizes)
        elif size := math.prod(sizes):
            stored = matrices.momentum_dtype(momentum)
            lengths = {"param": size * _SIZES[name], **matrices.state_bytes(stored)}
            spans = {key: memory.take(length) for key, length in lengths.items()}
            addresses = {key: address for key, (address, _) in spans.items()}
            tensors.append(matrices.fields(name, stored) | options | addresses)
            gradients.append(memory.take(lengths["param"]))
            written += spans.values()
            floor += 4 * lengths["param"] + 3 * lengths["exp_avg"]
    if (weights := sum(tensor["global_size"] for tensor in tensors)) > _MAX_WEIGHTS:
        raise ValueError(f"plan_step: shapes must have at most 2^40 weights in all, got {weights}")

    plan = planner.Plan(tensors, cores)
    starts = np.array([address for address, _ in gradients], np.int64)
    workspace, steps, skips = map(memory.take, (plan.workspace_bytes, *2 * [8 * len(tensors)]))
    arrays = planner.Arrays(starts.ctypes.data, _NUMBERS.ctypes.data, steps[0], skips[0])
    table = plan.table(workspace[0], arrays)
    table_span, *inputs = [(each.ctypes.data, each.nbytes) for each in (table, starts, _NUMBERS)]
    reach = step.Memory(table_span, workspace, inputs, gradients, [*written, steps, skips])
    device = step.Device(soc, cores, reach, computes=False)
    device.launch(plan.launches)
    return StepCost(
        device.stats, cores, plan.workspace_bytes, floor, floor / BANDWIDTH[soc], declined
    )


class _Matrices(NamedTuple):
    """A parameter as ``basalt_npu`` lays out its state, which this package must do without."""

    factored: bool
    batch: int
    rows: int
    cols: int

    @property
    def size(self) -> int:
        return self.batch * self.rows * self.cols

    def momentum_dtype(self, wanted: str) -> str:
        takes_codes = self.factored and self.size >= 4096 and self.cols >= 8
        return "float32" if wanted == "int8" and not takes_codes else wanted

    def state_bytes(self, momentum: str) -> dict[str, int]:
        row, col = 4 * self.batch * self.rows, 4 * self.batch * self.cols
        return {
            "exp_avg": self.size * _SIZES[momentum],
            "exp_avg_scale": row * -(-self.cols // 256),
            **dict.fromkeys(("exp_avg_sq_row", "exp_avg_res_row"), row),
            **dict.fromkeys(("exp_avg_sq_col", "exp_avg_res_col"), col),
        }

    def fields(self, dtype: str, momentum: str) -> dict[str, int]:
        codes = planner.DTYPE_CODES
        whole = {"global_rows": self.rows, "global_cols": self.cols, "global_size": self.size}
        dtypes = dict.fromkeys(("param_dtype", "grad_dtype"), codes[dtype])
        return self._asdict() | whole | dtypes | {"momentum_dtype": codes[momentum]}


class _AddressSpace:
    """Hands out addresses that no real memory has, since the table is real and must lie apart."""

    def __init__(self) -> None:
        self._next = 2**60

    def take(self, length: int) -> step.Span:
        start = self._next
        self._next += -(-length // _PAGE_BYTES) * _PAGE_BYTES
        return start, length


def _dtype_name(argument: str, dtype: npt.DTypeLike, allowed: tuple[str, ...]) -> str:
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    if name not in allowed:
        raise ValueError(f"plan_step: {argument} must be one of {allowed}, got {dtype!r}")
    return name


def _checked(shapes: Iterable[Sequence[int]]) -> Iterator[tuple[int, ...]]:
    for index, shape in enumerate(shapes):
        try:
            sizes = tuple(map(operator.index, shape))
        except TypeError:
            raise TypeError(
                f"plan_step: shapes[{index}] must be a sequence of integers, got {shape!r}"
            ) from None
        if min(sizes, default=0) < 0:
            raise ValueError(f"plan_step: shapes[{index}] has a negative size: {sizes}")
        yield sizes


def _factor(sizes: tuple[int, ...], factoring: str) -> _Matrices:
    if len(sizes) < 2:
        return _Matrices(False, 1, 1, math.prod(sizes))
    choices = {
        "last_two": _Matrices(True, math.prod(sizes[:-2]), sizes[-2], sizes[-1]),
        "matrix": _Matrices(True, 1, sizes[0], math.prod(sizes[1:])),
    }
    smallest = min(choices.values(), key=lambda each: each.batch * (each.rows + each.cols))
    return choices.get(factoring, smallest)
