"""Reading a slot's row of the table. Fields are read where they are used, to spare registers."""

import triton
import triton.language as tl

from basalt_npu.optim.engines import _step_arrays
from basalt_npu.optim.engines.triton import _table
from basalt_npu.optim.engines.triton.kernels.decorators import inlined

# As constexpr, these are part of the key under which Triton caches a kernel.
FIELDS = tl.constexpr(" ".join(_table.FIELDS))
COLUMNS = tl.constexpr(" ".join(_step_arrays.COLUMNS))
ROW_LENGTH = tl.constexpr(len(_table.FIELDS))


@triton.constexpr_function  # type: ignore[untyped-decorator]
def _place(names: str, name: str) -> int:
    return names.split().index(name)


@inlined
def item(table: tl.tensor, items: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's row of the table, and the item's two numbers."""
    mine = items + 3 * tl.program_id(0).to(tl.int64)
    return table + tl.load(mine).to(tl.int64) * ROW_LENGTH, tl.load(mine + 1), tl.load(mine + 2)


@inlined
def field(row: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    return tl.load(row + _place(FIELDS, NAME))


@inlined
def set_field(row: tl.tensor, NAME: tl.constexpr, value: tl.tensor) -> None:
    tl.store(row + _place(FIELDS, NAME), value.to(tl.int64))


@inlined
def floats(row: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """The float32 array at the address in a field."""
    return tl.load(row + _place(FIELDS, NAME)).to(tl.pointer_type(tl.float32))


@inlined
def number(row: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """One of this step's numbers for the slot's group."""
    return tl.load(floats(row, "numbers") + _place(COLUMNS, NAME))


@inlined
def decided(row: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """One of the float32 values that ``decide`` has left."""
    return tl.load(row + _place(FIELDS, NAME)).to(tl.int32).to(tl.float32, bitcast=True)


@inlined
def gradient_address(row: tl.tensor) -> tl.tensor:
    """It is 0 if the slot has no gradient."""
    return tl.load(tl.load(row + _place(FIELDS, "gradient")).to(tl.pointer_type(tl.int64)))


@inlined
def store_part_of_norm(row: tl.tensor, block: tl.tensor, squares: tl.tensor) -> None:
    parts = tl.load(row + _place(FIELDS, "norm_parts")).to(tl.pointer_type(tl.float64))
    tl.store(parts + block, squares.to(tl.float64))
