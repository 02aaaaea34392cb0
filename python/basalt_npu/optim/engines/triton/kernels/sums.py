"""The small kernels between the sweeps of matrices, which work on sums of rows and columns."""

import triton.language as tl

from basalt_npu.optim.engines.triton import _table
from basalt_npu.optim.engines.triton.kernels.decorators import kernel
from basalt_npu.optim.engines.triton.kernels.formula import blend, instability, second_moment
from basalt_npu.optim.engines.triton.kernels.table import (
    field,
    floats,
    gradient_address,
    item,
)

# The side of each sum, two bits for each.
SIDES = tl.constexpr(sum(side << 2 * at for at, side in enumerate(_table.SUMS.values())))
CHUNK = tl.constexpr(_table.CHUNK)
PARTS_AT_ONCE = tl.constexpr(16)


@kernel
def add_parts(table: tl.tensor, items: tl.tensor) -> None:
    """Add up the blocks' parts for one chunk of one of ``SUMS``, in a fixed order."""
    row, which, chunk = item(table, items)
    if gradient_address(row) != 0:
        side = (SIDES >> 2 * which) & 3
        values, count = field(row + side, "all_rows"), field(row + side, "col_blocks").to(tl.int32)
        at = chunk.to(tl.int64) * CHUNK + tl.arange(0, CHUNK)
        parts = floats(row + which, "grad_rows_parts") + at
        total = tl.zeros([PARTS_AT_ONCE, CHUNK], tl.float32)
        for start in range(0, count, PARTS_AT_ONCE):
            part = start + tl.arange(0, PARTS_AT_ONCE)
            mask = (part < count)[:, None] & (at < values)[None, :]
            total += tl.load(parts[None, :] + (part * values)[:, None], mask, 0.0)
        sums = tl.sum(total, 0)
        tl.debug_barrier()  # The sums may overwrite the first part.
        tl.store(floats(row + which, "grad_rows") + at, sums, at < values)


@kernel
def store_factors(table: tl.tensor, items: tl.tensor) -> None:
    """Blend the complete sums into one chunk of the row factors, or of the column factors."""
    row, side, chunk = item(table, items)
    if field(row, "is_stepping") != 0:
        at = chunk.to(tl.int64) * CHUNK + tl.arange(0, CHUNK)
        exists, terms = at < field(row + side, "all_rows"), field(row + side, "global_cols")
        moments = floats(row + side, "exp_avg_sq_row") + at
        instabilities = floats(row + side, "exp_avg_res_row") + at
        old_moments, old_instabilities = tl.load(moments, exists), tl.load(instabilities, exists)
        grad_sums = tl.load(floats(row + side, "grad_rows") + at, exists)
        res_sums = tl.load(floats(row + side, "res_rows") + at, exists)
        tl.debug_barrier()
        tl.store(moments, blend(second_moment(row, terms), old_moments, grad_sums), exists)
        tl.store(instabilities, blend(instability(row, terms), old_instabilities, res_sums), exists)
