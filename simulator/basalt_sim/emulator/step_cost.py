"""What a whole CAME step would cost on Ascend, counted by running its kernel without data."""

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from basalt_sim.contract import DTYPES
from basalt_sim.emulator import step
from basalt_sim.emulator._stats import Stats

# The rates at which the vendor's published examples read from HBM, in bytes a second.
BANDWIDTH = {"950": 1.63e12, "a2": 1.49e12}
# The planner lists work by ranges, but the kernel's loops really run.
_MAX_WEIGHTS = 2**40
_PAGE_BYTES = 4096


class StepCost(NamedTuple):
    """The cost of one step.

    Attributes:
        stats: The counts of all launches, and their estimated time.
        cores: The vector cores of the modelled chip.
        workspace_bytes: The device memory that the step needs beside parameters and state.
        floor_bytes: What three sweeps must move: the gradient and the weights twice, and the
            momentum three times. That is 28 bytes a weight in float32.
        floor_seconds: The time for ``floor_bytes`` at the chip's memory bandwidth.
        declined: The shapes that the kernel leaves to the ``torch`` engine. No figure counts them.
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
    cores: int | None = None,
) -> StepCost:
    """Plan one CAME step for parameters of these shapes, and count what its launches do.

    Args:
        shapes: One for each parameter. The last two axes are factored.
        dtype: Of weights and gradients: float32, float16 or bfloat16.
        soc: ``"950"``, or ``"a2"`` for A2 and A3.
        momentum_dtype: float32 or bfloat16.
        stochastic_rounding: Whether 16-bit weights are rounded at random.
        cores: Vector cores, 1 to 1024. By default 64 on the 950 and 48 on A2/A3.

    Example:
        >>> cost = plan_step(200 * [(16, 768), (768, 16)], soc="a2")
        >>> cost.stats.launches, cost.floor_bytes
        (1, 137625600)
    """
    cores = step.core_count(soc, cores)
    name = _dtype_name("dtype", dtype, tuple(DTYPES))
    momentum = _dtype_name("momentum_dtype", momentum_dtype, ("float32", "bfloat16"))
    options = step.Options(lr=1e-3, stochastic_rounding=stochastic_rounding)
    size, momentum_size = DTYPES[name].itemsize, DTYPES[momentum].itemsize

    tensors, declined, read, written, weights = [], [], [], [], 0
    memory = _AddressSpace()
    for sizes in _checked(shapes):
        shape = _factor(sizes, name, momentum)
        if shape.factored and not step.takes_matrices(shape.batch, shape.rows, shape.cols):
            declined.append(sizes)
        elif shape.global_size:
            count, rows, cols = (
                shape.global_size,
                shape.batch * shape.rows,
                shape.batch * shape.cols,
            )
            lengths = (count * size, count * size, count * momentum_size, *2 * (4 * rows, 4 * cols))
            param, grad, *state = spans = [memory.take(length) for length in lengths]
            tensors.append(step.StepTensor(shape, options, step.Addresses(*(s[0] for s in spans))))
            read.append(grad)
            written += [param, *state]
            weights += count
    if weights > _MAX_WEIGHTS:
        raise ValueError(f"plan_step: shapes must have at most 2^40 weights in all, got {weights}")

    plan = step.Plan(tensors, cores)
    workspace = memory.take(plan.workspace_bytes)
    device = step.Device(
        soc, cores, plan.table(workspace[0]), read, written, workspace, computes=False
    )
    device.launch(plan.launches)
    floor = weights * (4 * size + 3 * momentum_size)
    return StepCost(
        device.stats, cores, plan.workspace_bytes, floor, floor / BANDWIDTH[soc], declined
    )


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


def _factor(sizes: tuple[int, ...], dtype: str, momentum: str) -> step.Shape:
    count, factored = math.prod(sizes), len(sizes) >= 2
    batch, rows, cols = (math.prod(sizes[:-2]), *sizes[-2:]) if factored else (1, 1, count)
    return step.Shape(factored, batch, rows, cols, rows, cols, count, dtype, dtype, momentum)
