"""What ApplyCamePart4 would cost on an Ascend 950, counted by running its kernel without data."""

import math
from typing import NamedTuple

from basalt_sim import _emulator
from basalt_sim.common.scalars import integer
from basalt_sim.contract import DTYPES, Operands
from basalt_sim.emulator._kernel import MAX_UB_BYTES
from basalt_sim.emulator._stats import Stats
from basalt_sim.emulator.step import core_count


class OperatorCost(NamedTuple):
    """The counts of one call, its tiling, and the chip that was modelled.

    ``floor_bytes`` is the traffic if each input were read and each output written once.
    """

    stats: Stats
    tiling: dict[str, int]
    cores: int
    ub_bytes: int
    floor_bytes: int


def plan_operator(
    rows: int,
    cols: int,
    dtypes: tuple[str, str, str],
    has_sum_r: bool,
    cores: int | None = None,
    ub_bytes: int | None = None,
) -> OperatorCost:
    """Tile a matrix and count the kernel's work. ``dtypes`` are of param_in, m and the factors."""
    cores = core_count("950", cores)
    buffer: int = _emulator.chip("950")["ub_bytes"] if ub_bytes is None else ub_bytes
    integer("ub_bytes", buffer, 1, MAX_UB_BYTES)
    param, m, factor = dtypes
    scalar = ("float32", [1])
    inputs = Operands(
        (param, [rows, cols]), (m, [rows, cols]), (factor, [rows]), (factor, [cols]),
        scalar, scalar, scalar, ("float32", [rows]), ("float32", [cols]), scalar,
        scalar if has_sum_r else None,
    )  # fmt: skip
    outputs = _emulator.infer(inputs)
    tiling = _emulator.tile(inputs, outputs, cores, buffer)
    floor = sum(
        DTYPES[dtype].itemsize * math.prod(shape)
        for dtype, shape in filter(None, [*inputs, *outputs])
    )
    return OperatorCost(
        Stats(**_emulator.count(inputs, cores, buffer)), tiling, cores, buffer, floor
    )
